"""`tcri test`."""

from contextlib import nullcontext

from tcri_lightning.cli.console import show_scores
from tcri_lightning.cli.trained import Trained
from tcri_lightning.errors import require
from tcri_lightning.runs.folder import locked, read_record

INCIDENTAL = ("data.num_workers", "data.cache", "data.allow_unseen")


def main(arguments: list[str]) -> None:
    """Score the held-out environments, and add the scores to `results.json`."""
    run = Trained("test", arguments)
    model, data, folder = run.model, run.cli.datamodule, run.folder
    require(data, f"{folder.path} has no config.yaml, so name the data with --data.")
    data.use_spec(model.spec, model.frozen)
    require(data.rows("test"), "No environment is held out. Name some in --data.test_envs.")
    data.check_test()
    own = folder.model.exists() and run.path.samefile(folder.model)
    changed = {k: v for k, v in run.changed.items() if k not in INCIDENTAL}
    trainer = run.cli.new_trainer(folder.path if own and not changed else None, [])
    with locked(folder.path) if own and trainer.is_global_zero else nullcontext():
        trainer.test(model, data, verbose=False)
        if not trainer.is_global_zero:
            return
        scores = model.scores["test"]
        print(*data.notes, sep="\n", end="\n" if data.notes else "")
        show_scores("Held-out environments", scores)
        if own and changed:
            # Scores on other data must not replace the run's own.
            name = " ".join(f"--{key} {value}" for key, value in changed.items())
            earlier = read_record(folder.results) if folder.results.exists() else {}
            others = earlier.get("other_tests", {}) | {name: scores}
            folder.update_results(model, other_tests=others, test=earlier.get("test", scores))
            print(f"\nSaved under other_tests in {folder.results}.")
        elif own:
            folder.update_results(model, test=scores, test_notes=data.notes)
            print(f"\nSaved in {folder.results}.")
