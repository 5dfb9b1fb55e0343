"""Our LightningCLI: it parses and instantiates, and leaves the running to each command."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.cli import COMMANDS
from tcri_lightning.cli.console import Progress, quiet_lightning
from tcri_lightning.cli.parser import Parser
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import UserError, require

Config = dict[str, Any]
DEFAULT_STEPS = 1500
TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
HINT = (
    "--model.help TCRI and --data.help Table show the options of a method and of a data source. "
    f"The Trainer's options come last. Training takes {DEFAULT_STEPS} steps by default."
)
PATHS = ("path", "root", "cache", "frozen_weights", "image_root")


class TcriCLI(LightningCLI):
    """The options of one command: its own first, then the model, the data and the Trainer.

    Args:
        command: The command's name.
        arguments: Its command line, or a whole configuration.
        add_options: Adds the command's own options to the parser.
        start: A configuration that the command line changes, such as a run's own.
    """

    parser: Parser
    model: Algorithm
    datamodule: MultiEnvDataModule

    def __init__(
        self,
        command: str,
        arguments: list[str] | Config,
        add_options: Callable[[Parser], None],
        start: Config | None = None,
    ) -> None:
        quiet_lightning()
        self.add_options, self.start = add_options, start or {}
        super().__init__(
            parser_class=Parser,
            parser_kwargs={
                "prog": f"tcri {command}",
                "usage": f"tcri {command} [--config PRESET_OR_FILE] --run DIR [options]",
                "description": f"{COMMANDS[command]} {HINT}",
            },
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=arguments,
            run=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        assert isinstance(parser, Parser)
        self.add_options(parser)
        parser.add_subclass_arguments(Algorithm, "model", required=False, fail_untyped=False)
        parser.add_subclass_arguments(
            MultiEnvDataModule, "data", required=False, fail_untyped=False
        )
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        assert isinstance(parser, Parser)
        self.config = parser.read(args, self.start)

    def before_instantiate_classes(self) -> None:
        seed, trainer = self.config["seed_everything"], self.config["trainer"]
        require(
            seed is not False, "Runs are always seeded. Give a number, or true for a random one."
        )
        require(
            trainer["default_root_dir"] is None,
            "A run's files go to --run, so --trainer.default_root_dir does not apply.",
        )
        if trainer["max_steps"] == -1 and trainer["max_epochs"] is None:
            trainer["max_steps"] = DEFAULT_STEPS
        # The saved configuration must work from any folder.
        for key in PATHS:
            if value := self.config.get(f"data.init_args.{key}"):
                self.config[f"data.init_args.{key}"] = str(Path(value).expanduser().absolute())

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.build(self.config)
        self.model, self.datamodule = (self.config_init.get(key) for key in ("model", "data"))
        # jsonargparse takes options without a class to be the base class's.
        require(type(self.model) is not Algorithm, "Name the method too, as in --model TCRI.")
        require(
            type(self.datamodule) is not MultiEnvDataModule,
            "Name the data too, as in --data Table.",
        )

    def plain(self) -> Config:
        """The seed, model, data and Trainer options as plain data, without what is unset."""
        everything = yaml.safe_load(self.parser.dump(self.config, skip_none=True))
        keys = ("seed_everything", "model", "data", "trainer")
        return {key: everything[key] for key in keys if key in everything}

    def model_options(self, checkpoint: Config) -> Config:
        """The model's class, under `class`, and those of its arguments that a checkpoint has."""
        saved = checkpoint.get("hyper_parameters", {})
        own = {key: value for key, value in self.model.hparams.items() if key in saved}
        return {"class": self.model.class_path(), **own}

    def new_trainer(self, run: Path | None, callbacks: list[Callback]) -> Trainer:
        """The user's Trainer with our callbacks, logging to TensorBoard in `run` if given."""
        options = dict(self.config_init["trainer"])
        own = options["callbacks"] or []
        options["callbacks"] = [*(own if isinstance(own, list) else [own]), *callbacks]
        if options["enable_progress_bar"] is not False and not Progress.among(options["callbacks"]):
            options["callbacks"].append(Progress())
        if options["logger"] in (None, True):
            options["logger"] = run is not None and TensorBoardLogger(
                run, name="", version="", default_hp_metric=False
            )
        if options["enable_checkpointing"] is None:
            options["enable_checkpointing"] = any(
                hasattr(callback, "best_model_path") for callback in options["callbacks"]
            )
        options["default_root_dir"] = run
        try:
            return Trainer(**options)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"The Trainer's options do not work here: {error}") from error
