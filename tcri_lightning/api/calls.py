"""`audit`, `fit`, `compare` and `adapt` for notebooks and scripts."""

import inspect
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Trainer, seed_everything

from tcri_lightning import algorithms, datamodules
from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api.adapting import run_adaptation
from tcri_lightning.api.auditing import Audit, run_audit
from tcri_lightning.api.comparing import Contest, run_comparison
from tcri_lightning.api.config.identity import Config
from tcri_lightning.api.config.lightning_cli import TcriCLI
from tcri_lightning.api.options import (
    data_options,
    defaults,
    described,
    known_options,
    named_class,
    take,
)
from tcri_lightning.api.trainers import fitting_trainer, new_trainer
from tcri_lightning.api.training import Job, find_folder, record_test, silent, train
from tcri_lightning.core.coverage import LEVEL
from tcri_lightning.core.results import Expected, Scores, Selection, Verdict
from tcri_lightning.core.spec import Split
from tcri_lightning.data.inputs import Request, Source
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import require, unknown
from tcri_lightning.experiments import tables
from tcri_lightning.models.adapted import Adaptation
from tcri_lightning.runs import BoardLogger, load, predict
from tcri_lightning.runs.adapting import Wishes
from tcri_lightning.runs.assessing import assess
from tcri_lightning.runs.baseline import baseline
from tcri_lightning.runs.folder import RunFolder, locked
from tcri_lightning.shift.search import GUARD


@dataclass(frozen=True)
class Run:
    """A trained model, and what was found on the way.

    Attributes:
        model: The LightningModule, holding the chosen weights.
        notes: What reading the data inferred or left out.
        path: The run folder, if there is one.
        constant: Like `scores`, for a prediction that ignores the inputs.
        class_counts: By split, the rows of each class.
    """

    model: Algorithm
    notes: list[str]
    path: Path | None
    constant: dict[str, Scores]
    class_counts: dict[str, Any]

    @property
    def threshold(self) -> float | dict[str, float] | None:
        """What turns probabilities into classes, as the option of that name takes it."""
        return self.model.task.describe_threshold()

    @property
    def scores(self) -> dict[Split, Scores]:
        """By split, then by metric. There is `test` if environments were held out."""
        return self.model.scores

    @property
    def selection(self) -> Selection | None:
        """Which step was kept."""
        return self.model.selection

    @property
    def verdict(self) -> Verdict | None:
        """TCRI's verdict. Other methods have none."""
        return getattr(self.model, "verdict", None)

    @property
    def expected(self) -> Expected | None:
        """The scores to expect at a new site, given three or more training sites."""
        return self.model.expected

    def uncertainty(self, coverage: float = LEVEL) -> dict[str, Any]:
        """Coverage, calibration error and confidence intervals in the held-out environments."""
        return assess(self.model, coverage)

    @property
    def adaptation(self) -> Adaptation | None:
        """What `adapt` did, if this run came from it."""
        return self.model.adaptation

    def predict(self, source: Source, **options: Any) -> pd.DataFrame:
        """As `tcri_lightning.predict`."""
        return predict(self.model, source, **options)


@dataclass(frozen=True)
class Comparison:
    """A finished comparison.

    Attributes:
        best: The trial that the rule picked.
        summary: What `summary.json` holds.
        path: The folder with the report and the trials, if there is one.
    """

    best: Run
    summary: dict[str, Any]
    path: Path | None

    @property
    def table(self) -> pd.DataFrame:
        """Each method's and reference's score in each environment, the mean and the worst."""
        rows = {
            name: found["envs"] | {"mean": found["mean"], "worst": found["worst"]}
            for name, found in tables.entries(self.summary).items()
        }
        return pd.DataFrame(rows).T.map(lambda estimate: estimate["value"], na_action="ignore")


def open_run(run: str | Path | Run | Algorithm) -> tuple[Algorithm, RunFolder | None]:
    """The model of a run folder, a checkpoint or what `fit` returned, and its folder if any."""
    if isinstance(run, Run):
        return run.model, RunFolder(run.path) if run.path else None
    if isinstance(run, Algorithm):
        return run, None
    path = Path(run).expanduser()
    return load(path), RunFolder(path.parent if path.is_file() else path)


def audit(
    data: Source | MultiEnvDataModule,
    target: str | list[str] | None = None,
    env: str | None = None,
    *,
    source: str | type[MultiEnvDataModule] = "Table",
    run: str | Path | None = None,
    seed: int = 0,
    guard: float = GUARD,
    **options: Any,
) -> Audit:
    """Say what differs between the training environments, as `tcri audit` does.

    Args:
        data: A DataFrame, a path, or a DataModule that is ready.
        target: The column to predict.
        env: The column of environments.
        source: What reads `data`.
        run: A folder for `audit.json` and `report.html`. Without one, nothing is written.
        seed: The seed of the validation split, whose rows are left out as in `fit`.
        guard: As for `TCRI`.
        options: Options of the data.
    """
    if not isinstance(data, MultiEnvDataModule):
        kind = named_class(source, datamodules, "data source")
        data = kind(**data_options(data, target, env, kind, options), seed=seed)
    assert isinstance(data, MultiEnvDataModule)
    for name in options:
        raise unknown("option", name, known_options(type(data)))
    return run_audit(data, guard, Path(run).expanduser() if run else None)


def fit(
    data: Source | MultiEnvDataModule,
    target: str | list[str] | None = None,
    env: str | None = None,
    *,
    model: str | type[Algorithm] | Algorithm = "TCRI",
    source: str | type[MultiEnvDataModule] = "Table",
    run: str | Path | None = None,
    seed: int = 0,
    verbose: bool = False,
    **options: Any,
) -> Run:
    """Train a method as `tcri fit` does, and score any held-out environments.

    Args:
        data: A DataFrame, a path, or a DataModule that is ready.
        target: The column to predict.
        env: The column of environments.
        model: A method's name or class, or a method that is ready.
        source: What reads `data`: Table or ImageFolders.
        run: A run folder to fill or resume. Without one, nothing is written.
        seed: Seeds whatever is built here.
        verbose: Print what was read, and show a progress bar.
        options: Any options of the data, the method and the Trainer, such as test_envs, backbone
            and max_steps.

    Examples:
        >>> found = fit(frame, "disease", "hospital", test_envs=["west"])
        >>> found.scores["test"]["accuracy"]["worst"], found.verdict.summary
    """
    seed_everything(seed, verbose=False)
    config: Config = {"seed_everything": seed}
    if not isinstance(data, MultiEnvDataModule):
        kind = named_class(source, datamodules, "data source")
        given = data_options(data, target, env, kind, options)
        require(target or kind is not datamodules.Table, "Name the column to predict as target.")
        data, config["data"] = kind(**given), described(kind, defaults(kind) | given)
    assert isinstance(data, MultiEnvDataModule)
    if not isinstance(model, Algorithm):
        method = named_class(model, algorithms, "method")
        model = method(**take(options, method))
    assert isinstance(model, Algorithm)
    config["model"] = described(type(model), dict(model.hparams))
    own = {"enable_progress_bar": verbose} | take(options, Trainer)
    for name in options:
        raise unknown("option", name, known_options(type(data), type(model), Trainer))
    config["trainer"] = described(Trainer, own)["init_args"]
    job = Job(model, data, config, own)
    folder = find_folder(job, run) if run else None
    if data.rows("test"):
        data.check_test()
    say = print if verbose else silent
    board = None
    if folder:
        trainer = train(job, folder, say)
        if not trainer.global_step:
            model = load(folder.path, model.given_backbone)
        elif trainer.is_global_zero and isinstance(trainer.logger, BoardLogger):
            board = Path(trainer.logger.log_dir)
    else:
        say("\n".join(data.describe()))
        fitting_trainer(own, model, data).fit(model, data)
    notes = data.describe()
    if data.rows("test"):
        hardware = {key: own[key] for key in own.keys() & {"accelerator", "enable_progress_bar"}}
        if isinstance(devices := own.get("devices"), list):
            hardware["devices"] = devices[:1]
        new_trainer(hardware, board, []).test(model, data, verbose=False)
        if folder:
            with locked(folder.path):
                record_test(model, data, folder, {})
    beside = baseline(data, "train", "val", "test")
    return Run(model.eval(), notes, folder.path if folder else None, **beside)


def compare(
    data: Source,
    target: str | list[str] | None = None,
    env: str | None = None,
    *,
    source: str | type[MultiEnvDataModule] = "Table",
    run: str | Path | None = None,
    seed: int = 0,
    verbose: bool = False,
    **options: Any,
) -> Comparison:
    """Search several methods as `tcri compare` does, and pick one without test data.

    Args:
        data: A DataFrame or a path.
        target: The column to predict.
        env: The column of environments.
        source: What reads `data`: Table or ImageFolders.
        run: A folder for the trials and the report. Without one, they are not kept.
        seed: The search's seed.
        verbose: Print what was read.
        options: Those of the command, such as models, trials, metric and rule, and plain options
            of the data, the Trainer and the methods.
    """
    names = {field.name for field in fields(Contest)}
    contest = Contest(**{key: options.pop(key) for key in names & options.keys()})
    kind = named_class(source, datamodules, "data source")
    source_config = described(kind, data_options(data, target, env, kind, options))
    config = {"seed_everything": seed, "data": source_config, "trainer": take(options, Trainer)}
    cli = TcriCLI(config, "compare", frame=data if isinstance(data, pd.DataFrame) else None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(run or scratch).expanduser().absolute()
        summary = run_comparison(cli, options, contest, folder, print if verbose else silent)
        beside, kept = baseline(cli.datamodule, "train", "val", "test"), folder / "best"
        best = Run(load(kept), cli.datamodule.describe(), kept if run else None, **beside)
    return Comparison(best, summary, folder if run else None)


def adapt(
    run: str | Path | Run | Algorithm,
    source: Source,
    output: str | Path | None = None,
    *,
    prevalence: bool = False,
    target: str | list[str] | None = None,
    labels: Any = True,
    allow_units: bool = False,
    allow_unseen: bool = False,
    image_root: str | Path | None = None,
    **form: Any,
) -> Run:
    """Adapt a copy of a trained model to one site's rows, as `tcri adapt` does.

    Args:
        run: A run folder, a checkpoint, what `fit` returned, or a trained model.
        source: The site's rows, as `predict` takes them.
        output: A new folder for the adapted run. Without one, nothing is written.
        prevalence: Correct for the classes' shares at the site, assuming that nothing else changed.
        target: The column of labels, if it is named otherwise than in training.
        labels: Whether to use the labels that the rows have. Or the labels themselves, in the rows'
            order, with None or NaN where a row has none.
        allow_units: As for `predict`.
        allow_unseen: As for `predict`.
        image_root: As for `predict`.
        form: encoding, decimal, date_order, sheet and missing, as in `Table`.

    Examples:
        >>> local = adapt("runs/patients", new_rows)
        >>> local.adaptation.summary, local.predict(later_rows)
    """
    known = {field.name for field in fields(Format)}
    for name in form.keys() - known:
        raise unknown("option", name, known | inspect.signature(adapt).parameters.keys())
    model, origin = open_run(run)
    request = Request(source, (), Format(**form), allow_unseen, image_root)
    model, notes = run_adaptation(
        model, origin, request, Wishes(prevalence, target, labels, allow_units), output
    )
    return Run(model, notes, Path(output).expanduser() if output else None, {}, {})
