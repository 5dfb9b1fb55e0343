"""What makes two configurations the same run, and a run's saved configuration."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.backbones.base import DEFAULT_STEPS
from tcri_lightning.errors import require
from tcri_lightning.files import write_text
from tcri_lightning.runs.folder import RunFolder

Config = dict[str, Any]
PATHS = ("path", "root", "cache", "frozen_weights", "image_root")
HEADER = "# Written by tcri fit.\n"
UNSET = (("trainer.check_val_every_n_epoch", 1), ("trainer.max_steps", -1))
_TRAINING = (
    "accumulate_grad_batches",
    "callbacks",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "max_epochs",
    "max_steps",
    "max_time",
    "precision",
    "val_check_interval",
)


def flatten(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each option that is set, by the name that the command line gives it."""
    for key, value in config.items():
        name = prefix.rstrip(".") if key in ("init_args", "class_path") else f"{prefix}{key}"
        if isinstance(value, dict):
            yield from flatten(value, f"{name}.")
        elif value is not None:
            yield name, value


def identity(config: Config) -> Config:
    """The options that decide a run's result: not hardware, logging or where files lie."""
    incidental = {f"data.{key}" for key in (*PATHS, "num_workers", "allow_unseen")}
    return {
        name: value
        for name, value in flatten(config)
        if name not in incidental
        and (name, value) not in UNSET
        and (not name.startswith("trainer.") or name.removeprefix("trainer.") in _TRAINING)
    }


def as_format_1(options: Config) -> Config:
    """An `identity` as format 1 stored it, with the default number of steps written out."""
    if "trainer.max_epochs" in options:
        return options
    return {"trainer.max_steps": DEFAULT_STEPS} | options


def differences(old: Config, new: Config) -> list[str]:
    """The changes between two flat configurations, in words."""
    return [
        f"{name} was {old.get(name, 'unset')} and is now {new.get(name, 'unset')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def model_options(model: Algorithm, checkpoint: Config) -> Config:
    """A model's class, under `class`, and those of its arguments that a checkpoint has."""
    saved = checkpoint["tcri"]["arguments"]
    return {"class": model.class_path()} | {k: v for k, v in model.hparams.items() if k in saved}


def check_model(options: Config, checkpoint: Config, path: Path) -> None:
    """Refuse model options that differ from those that a checkpoint was trained with."""
    was = dict(flatten(checkpoint["tcri"]["arguments"]))
    was["class"] = checkpoint["tcri"]["class"]
    for name, value in flatten(options):
        if name == "class" and value.rpartition(".")[0] in ("", "tcri_lightning"):
            value = f"tcri_lightning.algorithms.{value.rpartition('.')[2]}"
        require(
            value == was.get(name),
            f"{path} was trained with the model's {name} = {was.get(name, 'unset')}, not {value}. "
            "Leave the option out, or train a new run.",
        )


def write_config(folder: RunFolder, config: Config) -> None:
    """Save the configuration that repeats a run."""
    write_text(folder.config, HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
