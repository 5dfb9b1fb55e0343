"""The time of default TCRI's fit of a table in release 0.1.0, over its time now."""

import argparse
import json
from pathlib import Path

from benchmarks.audit_speed import TIMED, race

NOW = "fit(sys.argv[1], **{options})"
RELEASE = (
    "lightning.Trainer(max_steps=1500, accelerator='cpu', logger=False, "
    "enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)"
    ".fit(TCRI(), Table(sys.argv[1], **{options}))"
)


def main() -> None:
    """Print the median ratio of some rounds, in which the two take turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="A JSON file of Table's options, by task.")
    parser.add_argument("name")
    parser.add_argument("--release", type=Path, required=True, help="A checkout of release 0.1.0.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    task = json.loads(options.tasks.read_text(encoding="utf-8"))[options.name]
    table = (options.tasks.parent / task.pop("path")).resolve()
    jobs = [
        (
            TIMED.format(
                imports=f"from tcri_lightning import {name}", work=work.format(options=task)
            ),
            at,
        )
        for name, work, at in (
            ("TCRI", RELEASE, options.release.resolve()),
            ("fit", NOW, Path(__file__).resolve().parents[1]),
        )
    ]
    found = race(jobs, table, options.rounds)
    print("release {:.1f} s, now {:.1f} s, {:.1f} times faster".format(*found))


if __name__ == "__main__":
    main()
