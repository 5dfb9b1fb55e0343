"""`tcri fit`."""

import sys
from contextlib import nullcontext
from pathlib import Path

from lightning.pytorch import Trainer

from tcri_lightning.cli.console import show_training
from tcri_lightning.cli.identity import (
    HEADER,
    check_model,
    differences,
    identity,
    read_config,
    write_config,
)
from tcri_lightning.cli.lightning_cli import Config, TcriCLI
from tcri_lightning.cli.parser import Parser
from tcri_lightning.cli.threads import OneThreadIfSmall
from tcri_lightning.errors import listing, require
from tcri_lightning.runs import Board, SaveRun, load
from tcri_lightning.runs.checkpoints import read_checkpoint
from tcri_lightning.runs.folder import RunFolder, locked, read_record
from tcri_lightning.seeds import derive


def add_options(parser: Parser) -> None:
    """The options that only `fit` has."""
    parser.add_argument(
        "--run", type=str | None, help="The run folder. By default runs/<model>-<checksum>."
    )
    parser.add_argument(
        "--ckpt_path", type=str | None, help="A last.ckpt to go on from. By default the run's own."
    )
    parser.add_argument(
        "--save_every", type=float, default=30.0, help="Seconds between saves of last.ckpt."
    )


def main(arguments: list[str]) -> None:
    """Train, then print what was found."""
    cli = TcriCLI("fit", arguments, add_options)
    require(cli.model, "Name a method, as in --model TCRI, or a preset, as in --config chain_tcri.")
    require(
        cli.datamodule, "Name the data, as in --data Table --data.path FILE --data.target NAME."
    )
    _adopt_migrated(cli, RunFolder(cli.config["run"]) if cli.config["run"] else None)
    spec = cli.datamodule.spec
    checksum = derive(str(identity(cli.plain())), spec["digest"]) % 16**8
    folder = RunFolder(cli.config["run"] or f"runs/{type(cli.model).__name__}-{checksum:08x}")
    if train(cli, folder, verbose=True).is_global_zero:
        show_training(read_record(folder.results))
        print(f"\nThe run is in {folder.path}.")
        if folder.roles.exists():
            print(f"Every column's role is in {folder.roles}.")
        if cli.datamodule.rows("test"):
            print(f"To score the held-out environments: tcri test --run {folder.path}")


def _adopt_migrated(cli: TcriCLI, folder: RunFolder | None) -> None:
    """Read the data as an earlier release did, if this goes on from one of its checkpoints."""
    paths = [folder.model, folder.last] if folder else []
    paths += [Path(cli.config["ckpt_path"])] if cli.config["ckpt_path"] else []
    if path := next(filter(Path.exists, paths), None):
        saved = read_checkpoint(path)["tcri"]
        same = not differences(
            *(_data_options(c) for c in (read_config(RunFolder(path.parent)), cli.plain()))
        )
        if saved["spec"].get("migrated") and same:
            cli.datamodule.use_spec(saved["spec"], saved["frozen"])


def _data_options(config: Config) -> Config:
    return identity({"data": config.get("data")})


def _same_rows(cli: TcriCLI, checkpoint: Config) -> bool:
    data = cli.datamodule
    same: bool = checkpoint["tcri"]["spec"]["digest"] == data.spec["digest"]
    return same and (data.trained is None or data.same_training_rows())


def train(cli: TcriCLI, folder: RunFolder, verbose: bool = False, lock: bool = True) -> Trainer:
    """Bring a run to its end from wherever it is."""
    model, data = cli.model, cli.datamodule
    callbacks = [SaveRun(folder.path, cli.config["save_every"]), Board(), OneThreadIfSmall(data)]
    trainer = cli.new_trainer(folder.path, callbacks)
    require(
        not cli.config["trainer.fast_dev_run"],
        "fast_dev_run would save a useless model. Lower max_steps.",
    )
    leads = trainer.is_global_zero
    say = print if verbose and leads else lambda *_, **__: None
    with locked(folder.path) if leads and lock else nullcontext():
        _check_folder(cli, folder)
        if folder.model.exists():
            require(
                not cli.config["ckpt_path"], f"{folder.path} is finished. Choose another --run."
            )
            say(f"{folder.path} already holds this run, finished.")
            if leads and not folder.results.exists():
                folder.update_results(load(folder.model))
            return trainer
        start = folder.last if folder.last.exists() else cli.config["ckpt_path"]
        # Setting up ahead of the Trainer puts every refusal before the first write.
        model.trainer = data.trainer = trainer
        vars(trainer)["datamodule"] = data
        model.setup("fit")
        if start and start != folder.last:
            _check_start(cli, Path(start))
        say(*data.describe(), *[f"Resuming from {start}."] * bool(start), sep="\n", flush=True)
        if leads:
            # Events of an attempt that saved nothing would mix with this one's.
            for stale in [] if start else folder.path.glob("events.out.tfevents.*"):
                stale.unlink()
            write_config(folder, cli.plain())
        try:
            trainer.fit(model, data, ckpt_path=start, weights_only=True)
        except SystemExit:
            say(
                f"Stopped at step {trainer.global_step}. The same command resumes.", file=sys.stderr
            )
            raise
    return trainer


def _check_folder(cli: TcriCLI, folder: RunFolder) -> None:
    """Refuse a folder that holds anything that this run would overwrite, other than itself."""
    remedy = "Choose another --run, or delete that one."
    saved = next((path for path in (folder.model, folder.last) if path.exists()), None)
    if saved is None:
        ours = folder.config.exists() and folder.config.read_bytes().startswith(HEADER.encode())
        names = ["results.json", "search.json"]
        names += [] if ours else ["config.yaml", "hparams.yaml", "events.out.tfevents.*"]
        found = [path.name for name in names for path in folder.path.glob(name)]
        require(
            not found, f"{folder.path} already holds {listing(found, 3)}. Choose another --run."
        )
        return
    changes = differences(identity(read_config(folder)), identity(cli.plain()))
    require(
        not changes, f"{folder.path} holds a different run: {listing(changes, 3, 200)}. {remedy}"
    )
    require(
        _same_rows(cli, read_checkpoint(saved)),
        f"{folder.path} holds a different run: the training rows have changed. {remedy}",
    )


def _check_start(cli: TcriCLI, path: Path) -> None:
    """Refuse to go on from another run's checkpoint unless it is this model, on these rows."""
    checkpoint = read_checkpoint(path)
    require("optimizer_states" in checkpoint, f"{path} holds only weights. Resume from last.ckpt.")
    require(
        _same_rows(cli, checkpoint),
        f"{path} was trained on other rows, or with another seed.",
    )
    check_model(cli.model_options(checkpoint), checkpoint, path)
    require(
        checkpoint["global_step"] < cli.model.steps,
        f"{path} is at step {checkpoint['global_step']} already. Raise max_steps to train on.",
    )
