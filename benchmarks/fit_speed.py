"""The time of default TCRI's fit of a table in release 0.1.0, over its time now."""

from pathlib import Path

from benchmarks import harness
from benchmarks.audit_speed import TIMED, race

NOW = "fit(sys.argv[1], **{options})"
RELEASE = (
    "lightning.Trainer(max_steps=1500, accelerator='cpu', logger=False, "
    "enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)"
    ".fit(TCRI(), Table(sys.argv[1], **{options}))"
)


def main() -> None:
    """Print the median ratio of some rounds, in which the two take turns."""
    task, release, rounds = harness.race_on_table(__doc__, "--release", rounds=3)
    table = task.pop("path")
    jobs = [
        (
            TIMED.format(
                imports=f"from tcri_lightning import {name}", work=work.format(options=task)
            ),
            at,
        )
        for name, work, at in (
            ("TCRI", RELEASE, release),
            ("fit", NOW, Path(__file__).resolve().parents[1]),
        )
    ]
    found = race(jobs, table, rounds)
    print("release {:.1f} s, now {:.1f} s, {:.1f} times faster".format(*found))


if __name__ == "__main__":
    main()
