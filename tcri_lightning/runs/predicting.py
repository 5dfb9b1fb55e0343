"""Predictions in the user's own labels and units."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.backbones.ensemble import Ensemble
from tcri_lightning.core.coverage import Coverage
from tcri_lightning.core.spec import reads_features
from tcri_lightning.data.inputs import NewData, Request, Source, inputs_of
from tcri_lightning.data.tables.screening import brief
from tcri_lightning.errors import listing, require
from tcri_lightning.models.fitted import Fitted
from tcri_lightning.models.network import evaluating
from tcri_lightning.progress import slow_progress
from tcri_lightning.runs.checkpoints import find_checkpoint, read_checkpoint
from tcri_lightning.runs.guarding import FAR, Guard

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from tcri_lightning.algorithms import Algorithm


def predict(
    model: "Algorithm | str | Path",
    source: Source,
    carry: Sequence[str] = (),
    trainer: "Trainer | None" = None,
    allow_unseen: bool = False,
    image_root: str | Path | None = None,
    coverage: float | None = None,
    allow_units: bool = False,
    allow_empty: bool = False,
    **form: Any,
) -> pd.DataFrame:
    """One row per input row, in order: `prediction`, `p_<class>`, and `path` for images.

    Several targets each have `prediction_<target>` and, for labels, `p_<target>_<class>`.

    A DataFrame's index is kept. A row without a usable input has no prediction. If some values lie
    far outside training's, a last column, `far_inputs`, names them. `attrs["notes"]` tells of these
    rows, and of every cell that counted as missing.

    Args:
        model: A trained model. Or a run's folder, which spares a short script Lightning's import.
        source: A table or DataFrame with the model's columns, in any order. For images, a file,
            a folder or a manifest. For a model of arrays, a .npy file.
        carry: Columns to copy into the output, such as an identifier.
        trainer: Runs the model, on its one device. By default the model runs where it is.
        allow_unseen: Predict even if much of a column holds categories that training never saw.
        image_root: The folder that a manifest's paths are relative to. By default its own.
        coverage: Adds `lower` and `upper`, or `prediction_set`, which are meant to hold the truth
            for this share of a new site's rows.
        allow_units: Predict even if a column is plainly in other units than in training.
            `attrs["other_units"]` then names it.
        allow_empty: Give a row without a usable input an average row's prediction.
        form: encoding, decimal, date_order, sheet and missing, as in `Table`.
    """
    fitted = open_fitted(model, bool(trainer)) if isinstance(model, str | Path) else model.fitted()
    request = Request.of(source, carry, allow_unseen, image_root, **form)
    made = Predictions(fitted, request, trainer, coverage, allow_units, allow_empty)
    frame = pd.concat(made, ignore_index=True)
    if FAR in frame and FAR not in carry:
        frame[FAR] = frame[FAR].fillna("")
    if isinstance(source, pd.DataFrame):
        frame.index = source.index
    frame.attrs = {"notes": made.notes, "other_units": made.other_units, "empty_rows": made.empty}
    return frame


def open_fitted(run: str | Path, for_trainer: bool = False) -> Fitted:
    """A run's predicting side. Lightning is imported only if the model or a Trainer needs it."""
    path = find_checkpoint(run)
    try:
        fitted = None if for_trainer else Fitted.restore(read_checkpoint(path))
    except (KeyError, TypeError, RuntimeError):
        fitted = None  # Loading says what is wrong with it.
    if fitted is None:
        from tcri_lightning.runs.loading import load

        return load(path).fitted()
    return fitted


def to_best_device(model: Fitted) -> None:
    """Move a model of images to an accelerator. Starting one takes longer than a table does."""
    if not reads_features(model.spec) or model.frozen:
        model.module.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")


@contextmanager
def _one_batch_a_thread() -> Iterator[ThreadPoolExecutor]:
    """Threads that share each of many small products would mostly wait for each other."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


class Predictions:
    """Gives a frame for each part of the input. Only a large Parquet table has several.

    `predict` describes the arguments. The attributes are complete once all parts were taken.

    Attributes:
        rows: The input's rows.
        empty: Those without a prediction.
        other_units: By column that is plainly in other units, a message that says so.
    """

    def __init__(
        self,
        model: Fitted,
        request: Request,
        trainer: "Trainer | None" = None,
        coverage: float | None = None,
        allow_units: bool = False,
        allow_empty: bool = False,
    ) -> None:
        alone = trainer is None or trainer.world_size == 1
        require(alone, "predict keeps rows in order, so it takes one device.")
        self.model, self.request, self.trainer = model, request, trainer
        self.cover: Coverage | None = None if coverage is None else model.coverage(coverage)
        self.allow_units, self.allow_empty = allow_units, allow_empty
        self.inputs = inputs_of(model.spec)
        self.rows = self.empty = 0
        self.other_units: dict[str, str] = {}
        self._notes: list[list[str]] = []
        self._spans: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What the user should know. A note on only some of the parts names their rows."""
        common = [note for note in self._notes[0] if all(note in own for own in self._notes)]
        parts = zip(self._spans, self._notes, strict=True)
        some = [f"{span}: {note}" for span, own in parts for note in own if note not in common]
        adapted = self.model.adapted
        last = [f"This model was {adapted.record.label}."] if adapted else []
        return [*brief(some), *common, *last]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        total, requests = self.inputs.split(self.request)
        each = map(self.inputs.read, requests)
        new = next(each)
        with slow_progress("Predicting", total=total or new.rows, unit=" rows") as bar:
            yield self._frame(new, bar.update)
            del new  # A part is large.
            yield from (self._frame(later, bar.update) for later in each)

    def _run(
        self, new: NewData, guard: Guard, done: Callable[[int], None]
    ) -> tuple[Tensor, Tensor | None]:
        """Decoded outputs, and the rows' novelty if intervals or sets need it."""
        model, trainer = self.model, self.trainer
        device = trainer.strategy.root_device if trainer else model.device
        prepare = self.inputs.preparing(model.frozen, device)
        placed: list[Tensor | None] = []

        def prepared(batch: Tensor) -> tuple[Tensor, Tensor | None]:
            x = prepare(batch)
            return x, model.novelty_of(x) if self.cover else None

        def taken(pair: tuple[Tensor, Tensor | None]) -> Tensor:
            placed.append(pair[1])
            done(len(pair[0]))
            return pair[0]

        @torch.no_grad()
        def predicted(batch: Tensor) -> tuple[Tensor, Tensor | None]:
            x, novelty = prepared(batch)
            return model.step(x), novelty

        parts: Any
        if trainer is None and self._shares_threads():
            with evaluating(model.module), _one_batch_a_thread() as pool:
                parts = list(map(taken, pool.map(predicted, new.batches)))
        else:
            with guard.watching(map(taken, map(prepared, new.batches))) as batches:
                if trainer is None:
                    with evaluating(model.module):
                        parts = [model.step(batch) for batch in batches]
                else:
                    module: Any = model.module
                    parts = trainer.predict(module, batches)
        known = [each for each in placed if each is not None]
        return torch.cat(parts), torch.cat(known) if known else None

    def _shares_threads(self) -> bool:
        """Whether the model is small, on the CPU, and known to keep nothing between batches."""
        model, home = self.model, type(self.model.module).__module__
        ours = isinstance(model.network.backbone, Ensemble) and home.startswith("tcri_lightning.")
        return ours and model.device.type == "cpu" and "features" not in model.profile

    def _frame(self, new: NewData, done: Callable[[int], None]) -> pd.DataFrame:
        guard, cover = Guard(self.model, new), self.cover
        guard.refuse_units(self.allow_units)
        values, novelty = self._run(new, guard, done)
        broken = ((~values.isfinite()).nonzero()[:, 0].unique() + self.rows + 1).tolist()
        require(not broken, f"Extreme inputs overflow the model in rows {listing(broken)}.")
        made = self.model.task.columns(values) | (cover.columns(values, novelty) if cover else {})
        shown = values.clone()
        if not self.allow_empty:
            shown[guard.empty.nonzero()] = torch.nan
            made = guard.without_empty_rows(made)
        made |= guard.flags()
        clash = made.keys() & new.carried.keys()
        require(
            not clash, f"The output has its own column {listing(clash)}, so it cannot be carried."
        )
        covered = cover.notes(shown, novelty) if cover else []
        self._notes.append([*new.notes, *guard.notes, *covered])
        self._spans.append(f"Rows {self.rows + 1:,} to {self.rows + len(values):,}")
        self.rows, self.empty = self.rows + len(values), self.empty + guard.empty_rows
        self.other_units = guard.other_units | self.other_units
        return pd.DataFrame(new.carried | made)
