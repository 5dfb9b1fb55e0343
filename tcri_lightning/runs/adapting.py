"""Adapting a trained model to a new site's rows, and saving it as a run of its own."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import pandas as pd
import torch
from torch import Tensor

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.core.coverage import spreads
from tcri_lightning.core.results import Calibration
from tcri_lightning.core.spec import code_inputs, sample_rows
from tcri_lightning.core.tasks import Task, task_of
from tcri_lightning.data.inputs import Request, inputs_of
from tcri_lightning.data.site_labels import Labels, find_labels, given_labels, target_columns
from tcri_lightning.errors import listing, require
from tcri_lightning.files import replacing
from tcri_lightning.models.adapted import Adaptation, Adapted
from tcri_lightning.models.network import apply_in_batches, evaluating
from tcri_lightning.runs.checkpoints import write_checkpoint
from tcri_lightning.runs.checksums import row_checksums
from tcri_lightning.runs.folder import RunFolder, locked
from tcri_lightning.runs.guarding import Guard
from tcri_lightning.seeds import derive
from tcri_lightning.shift.adapter import OUTPUTS, Adapter
from tcri_lightning.shift.adapting import Site, find_steps

MAX_ROWS = 20_000


class Wishes(NamedTuple):
    """How to adapt. `tcri_lightning.adapt` describes the fields.

    Attributes:
        trained_on: The target columns in the run's configuration.
    """

    prevalence: bool = False
    target: str | Sequence[str] | None = None
    labels: Any = True
    allow_units: bool = False
    trained_on: Sequence[str] = ()


def adapt_model(model: Algorithm, request: Request, wishes: Wishes) -> tuple[Algorithm, list[str]]:
    """An adapted copy of a model, and notes on reading the rows. It starts from the stable one."""
    require(model.built, "This model is untrained. Fit it, or load a run.")
    task, source = task_of(model.spec), request.source
    require(
        task.classes or not wishes.prevalence,
        f"prevalence applies to one class a row, and the task is {task.name}. Leave it out.",
    )
    new = inputs_of(model.spec).read(request)
    guard = Guard(model.fitted(), new)
    guard.refuse_units(wishes.allow_units)
    labels = _labels(model, request, wishes)
    site, y, seen = read_site(model, new.counted("Reading the site"), labels)
    signal = model.shifting_signal()
    steps = find_steps(site, task, model.home, signal, wishes.prevalence, code_inputs(model.spec))
    summary = [step.said for step in steps.values()]
    if not steps:
        summary.append(
            "This model leaves out no shifting signal that could be relearned, and no row has a "
            f"label. Label some rows{', or ask for prevalence' if task.classes else ''}."
        )
    record = Adaptation(
        site="a DataFrame" if isinstance(source, pd.DataFrame) else Path(source).absolute().name,
        rows=len(seen),
        labelled=len(labels.rows) if labels else 0,
        used=[name for name, step in steps.items() if step.bias is not None],
        summary=summary,
    )
    adapted = copy.deepcopy(model)
    errors = _calibrate(task, steps["labels"].held_out, y) if "labels" in steps else None
    adapted.adapted = Adapted(record, Adapter.of(list(steps.values())), seen.unique(), errors)
    adapted.adapted.to(model.device)
    adapted.scores.pop("test", None)
    return adapted.eval(), [*new.notes, *guard.notes, *(labels.notes if labels else [])]


def _calibrate(task: Task, held_out: Tensor | None, y: Tensor) -> Calibration | None:
    """What a site's labels say of the adapted model's errors there."""
    if held_out is None:
        return None
    rows = len(held_out)
    found = spreads(task, task.decode(held_out), y[:rows], torch.zeros(rows).long(), rows)
    return Calibration(1.0, "labels", sites=1, rows=rows, spreads=found, expected=None)


def _labels(model: Algorithm, request: Request, wishes: Wishes) -> Labels | None:
    spec, target = model.spec, wishes.target
    require(
        wishes.labels is True or not target,
        "target names the column of labels, so they cannot also be ignored or given as values.",
    )
    if wishes.labels is False:
        return None
    if wishes.labels is not True:
        require(
            hasattr(wishes.labels, "__len__") and not isinstance(wishes.labels, str),
            f"labels is True, False or a value for each row, not {wishes.labels!r}. Name a column "
            "as target.",
        )
        return given_labels(spec, wishes.labels)
    names = [target] if isinstance(target, str) else list(target or [])
    count = len(spec.get("targets", [""]))
    require(len(names) in (0, count), f"The model has {count} target(s), and not {len(names)}.")
    usual = target_columns(spec) or list(wishes.trained_on)
    if not usual and spec["inputs"]["kind"] == "images":
        usual = ["target"]
    return find_labels(spec, request, names or usual, needed=bool(names))


def read_site(
    model: Algorithm, batches: Iterable[Tensor], labels: Labels | None
) -> tuple[Site, Tensor, Tensor]:
    """Run a site's rows through the stable model, and checksum those that have any input.

    Of a large site, a random sample is kept, with the labelled rows first. Their targets are also
    returned as batches carry them.
    """
    prepare = inputs_of(model.spec).preparing(model.frozen, model.device)
    readers = {OUTPUTS: model.network} | model.readers()
    most = max(2000, sample_rows(model.spec)) if len(model.spec["input_shape"]) == 1 else MAX_ROWS
    generator = torch.Generator().manual_seed(derive(model.seed, "adapt"))
    labelled = labels.rows if labels else torch.zeros(0, dtype=torch.long)
    parts: list[dict[str, Tensor]] = []
    seen, total = [], 0
    for batch in batches:
        usable = ~batch.flatten(1).isnan().all(1)
        rows, total = total + usable.nonzero()[:, 0], total + len(batch)
        if not len(rows):
            continue
        with evaluating(model):
            x = prepare(batch[usable])
            read = {name: apply_in_batches(model, x, reader) for name, reader in readers.items()}
        broken = rows[~torch.cat(list(read.values()), 1).isfinite().all(1)] + 1
        require(
            not len(broken),
            f"Extreme inputs overflow the model in rows {listing(broken.tolist())}.",
        )
        seen.append(row_checksums(x))
        turn = torch.rand(len(rows), generator=generator) - torch.isin(rows, labelled).float()
        parts.append(read | {"row": rows, "turn": turn})
        if sum(len(part["row"]) for part in parts) > 2 * most:
            parts = [_first(parts, most)]
    require(parts, "No row has any input, so there is nothing to adapt to.")
    if labels:
        require(labels.total == total, f"There are {total:,} rows, and {labels.total:,} labels.")
    readings = _first(parts, most)
    rows, has_label = readings.pop("row"), readings.pop("turn") < 0
    y = labels.y[torch.searchsorted(labelled, rows[has_label])] if labels else labelled
    site = Site(readings, has_label.nonzero()[:, 0], model.task.encode(y) if len(y) else y)
    return site, y, torch.cat(seen)


def _first(parts: list[dict[str, Tensor]], count: int) -> dict[str, Tensor]:
    """The rows whose turn comes first."""
    order = torch.cat([part["turn"] for part in parts]).argsort(stable=True)[:count]
    return {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}


def require_empty(folder: RunFolder) -> None:
    """Refuse a place for a new run that holds anything."""
    path = folder.path
    free = not path.exists() or (path.is_dir() and {p.name for p in path.iterdir()} <= {".lock"})
    require(free, f"{path} already holds something. Choose a new or empty folder as the output.")


def save_adapted(model: Algorithm, folder: RunFolder, origin: RunFolder | None) -> None:
    """Write a run folder, with the configuration of the run that it came from."""
    checkpoint: dict[str, Any] = {
        "pytorch-lightning_version": lightning.__version__,
        "hyper_parameters": dict(model.hparams),
        "state_dict": model.state_dict(),
    }
    model.on_save_checkpoint(checkpoint)
    with locked(folder.path):
        require_empty(folder)
        try:
            write_checkpoint(checkpoint, folder.model)
            if origin and origin.config.is_file():
                with replacing(folder.config) as partial:
                    partial.write_bytes(origin.config.read_bytes())
            folder.update_results(model)
        except BaseException:
            # Half a run would keep the same command from trying again.
            for path in (folder.model, folder.config, folder.roles, folder.results):
                path.unlink(missing_ok=True)
            raise
