"""What the commands that use a trained model share.

A run may come from a stranger, and a parser imports whatever class a configuration names. So the
parser gets only the seed and the plain options of a data source that we or the user vouch for.
"""

import argparse
import importlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api.config.identity import (
    Config,
    check_model,
    flatten,
    model_options,
)
from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.api.config.stored import class_of, vouched
from tcri_lightning.api.methods import split_model_options
from tcri_lightning.backbones import import_backbone, is_import_path
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.rows import FILE_OPTIONS, add_run
from tcri_lightning.errors import UserError, listing, require
from tcri_lightning.runs import load
from tcri_lightning.runs.checkpoints import read_checkpoint
from tcri_lightning.runs.folder import RunFolder


class Trained:
    """A run's model, with its saved seed and data under the command line's options.

    Args:
        command: The command's name.
        arguments: Its command line.
        add_options: Adds its own options.
        forget: Saved data options that this command does not inherit.
        reads_data: Whether the command needs the run's data source.

    Attributes:
        changed: The seed and data options that the command line changed.
        deciding: The model's threshold, if the command line sets another.
    """

    model: Algorithm

    def __init__(
        self,
        command: str,
        arguments: list[str],
        add_options: Callable[[Parser], None] = lambda parser: None,
        forget: Collection[str] = (),
        reads_data: bool = True,
    ) -> None:
        def add_all(parser: Parser) -> None:
            add_run(parser)
            add_options(parser)

        early = argparse.ArgumentParser(f"tcri {command}", add_help=False, allow_abbrev=False)
        for option in ("--run", "--ckpt_path", "--data"):
            early.add_argument(option)
        early.add_argument("--config", "-c")
        given = early.parse_known_args(arguments)[0]
        self.folder = RunFolder(given.run or Path(given.ckpt_path or ".").parent)
        stored = self.folder.read_config() if given.run or given.ckpt_path else {}
        saved = vouched(stored, given.data, forget)
        if (
            reads_data
            and stored.get("data")
            and not ("data" in saved or given.data or given.config)
        ):
            raise UserError(
                f"{self.folder.config} names data that would run code from outside tcri-lightning. "
                f"If you trust that code, name its class with --data {class_of(stored['data'])}, "
                f"or vouch for the whole file with --config {self.folder.config}."
            )
        named: Config = {}
        if not (given.config or any(word.endswith("help") for word in arguments)):
            arguments, named = _take_model_options(arguments)
        self.cli = cli = TcriCLI(arguments, command, COMMANDS[command], add_all, saved)
        require(given.run or given.ckpt_path, f"Name the run, as in tcri {command} --run DIR.")
        self.path = Path(given.ckpt_path) if given.ckpt_path else self.folder.trained()
        backbone = None
        deciding = {"threshold": named.pop("threshold")} if "threshold" in named else {}
        if named or cli.model is not None:
            checkpoint = read_checkpoint(self.path)
            if cli.model is not None:
                named, backbone = model_options(cli.model, checkpoint), cli.model.given_backbone
            check_model(named, checkpoint, self.path)
            _import_named(named)
        self.model = load(self.path, backbone, **deciding)
        if cli.model is not None:
            self.model.own_metrics = cli.model.own_metrics
        self.deciding = {f"model.{name}": value for name, value in deciding.items()}
        before = dict(flatten(saved if "data" in saved else stored))
        self.changed = {
            name: value
            for name, value in flatten(cli.plain())
            if stored and name.startswith(("data", "seed")) and value != before.get(name)
        }
        require("seed_everything" not in self.changed, "A trained run keeps its own seed.")

    def reading_options(self, command: str) -> dict[str, Any]:
        """How the command line says that `--input` is to be read."""
        changed = {name.removeprefix("data."): value for name, value in self.changed.items()}
        unused = changed.keys() - {*FILE_OPTIONS, "image_root"}
        require(
            not unused, f"{command} reads --input, so the data option {listing(unused)} is unused."
        )
        # The run's own image root still holds for a manifest, unless another is named.
        changed.setdefault("image_root", getattr(self.cli.datamodule, "image_root", None))
        return changed


def _take_model_options(arguments: list[str]) -> tuple[list[str], Config]:
    """The command line without its model options, and those, with the class under `class`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model")
    given, rest = parser.parse_known_args(arguments)
    rest, named = split_model_options(rest)
    return rest, named | ({"class": given.model} if given.model else {})


def _import_named(named: Config) -> None:
    """Import the method and the backbone that the user has named."""
    if is_import_path(backbone := str(named.get("backbone"))):
        import_backbone(backbone)
    if module := named.get("class", "").rpartition(".")[0]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(f"Cannot import {named['class']}: {error}.") from error
