"""Our LightningCLI: it parses and instantiates, and leaves the running to each command."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import (
    LightningArgumentParser,
    LightningCLI,
    LRSchedulerTypeTuple,
    instantiate_class,
)
from torch.optim import Optimizer

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api import trainers
from tcri_lightning.api.config.identity import PATHS, Config
from tcri_lightning.api.config.parser import Parser
from tcri_lightning.api.training import Job
from tcri_lightning.datamodules import MultiEnvDataModule, Table
from tcri_lightning.errors import require

HINT = (
    "--model.help TCRI and --data.help Table show the options of a method and of a data source. "
    "The Trainer's options come last. By default, the length of training follows the data."
)
IN_MEMORY = "<DataFrame>"
"""Stands in a configuration for the path of a table that was given from Python."""


class TcriCLI(LightningCLI):
    """The options of one command: its own first, then the model, the data and the Trainer.

    Args:
        arguments: A command line, or a whole configuration.
        command: The command's name.
        about: What it does.
        add_options: Adds the command's own options to the parser.
        start: A configuration that the command line changes, such as a run's own.
        frame: The table, if its path is `IN_MEMORY`.
    """

    parser: Parser
    model: Algorithm
    datamodule: MultiEnvDataModule

    def __init__(
        self,
        arguments: list[str] | Config,
        command: str = "fit",
        about: str = "",
        add_options: Callable[[Parser], None] = lambda parser: None,
        start: Config | None = None,
        frame: pd.DataFrame | None = None,
    ) -> None:
        trainers.quiet_lightning()
        self.add_options, self.start, self.frame = add_options, start or {}, frame
        super().__init__(
            parser_class=Parser,
            parser_kwargs={
                "prog": f"tcri {command}",
                "usage": f"tcri {command} [--config PRESET_OR_FILE] --run DIR [options]",
                "description": f"{about} {HINT}",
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
        late: Config = {"required": False, "instantiate": False, "fail_untyped": False}
        parser.add_subclass_arguments(Optimizer, "optimizer", skip={"params"}, **late)
        parser.add_subclass_arguments(
            LRSchedulerTypeTuple, "lr_scheduler", skip={"optimizer"}, **late
        )
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in trainers.DEFAULTS.items()})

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
        # The saved configuration must work from any folder.
        for key in PATHS:
            if (value := self.config.get(f"data.init_args.{key}")) and str(value) != IN_MEMORY:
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
        if isinstance(self.datamodule, Table) and self.frame is not None:
            self.datamodule.path = self.frame
        trainers.announce_hardware(dict(self.config_init["trainer"]), self.datamodule)
        if self.model is not None:
            self._give_optimizer()

    def _give_optimizer(self) -> None:
        """Let the model make the optimizer and the scheduler that the options name."""
        model, optimizer, scheduler = (
            self.model,
            *map(self.config.get, ("optimizer", "lr_scheduler")),
        )
        if optimizer:
            require(
                model.lr is None and model.weight_decay is None,
                "With --optimizer, set lr and weight_decay on it, and not on the model.",
            )
            model.make_optimizer = partial(instantiate_class, init=optimizer.as_dict())
        if scheduler:
            model.make_scheduler = partial(instantiate_class, init=scheduler.as_dict())

    def plain(self) -> Config:
        """The seed, model, data and Trainer options as plain data, without what is unset."""
        everything = yaml.safe_load(self.parser.dump(self.config, skip_none=True))
        keys = ("seed_everything", "model", "data", "optimizer", "lr_scheduler", "trainer")
        return {key: everything[key] for key in keys if key in everything}

    def job(self) -> Job:
        """What to train."""
        return Job(self.model, self.datamodule, self.plain(), dict(self.config_init["trainer"]))

    def new_trainer(self, run: Path | None, callbacks: list[Callback]) -> Trainer:
        """The Trainer that the options describe."""
        return trainers.new_trainer(dict(self.config_init["trainer"]), run, callbacks)
