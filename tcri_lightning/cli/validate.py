"""`tcri validate`."""

from tcri_lightning.cli.console import show_split
from tcri_lightning.cli.trained import Trained
from tcri_lightning.errors import require


def main(arguments: list[str]) -> None:
    """Score the validation rows again."""
    run = Trained("validate", arguments)
    model, data = run.model, run.cli.datamodule
    require(data, f"{run.folder.path} has no config.yaml, so name the data with --data.")
    data.use_spec(model.spec, model.frozen)
    require(
        data.same_training_rows(),
        "The data have changed since training, so the validation rows could include rows that "
        "the model learned from. Restore the data, or use tcri test on new environments.",
    )
    trainer = run.cli.new_trainer(None, [])
    trainer.validate(model, data, verbose=False)
    if trainer.is_global_zero:
        show_split("val", model, data)
        if model.adaptation:
            print("These are the stable predictor's scores: the training sites need no adapting.")
