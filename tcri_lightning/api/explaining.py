"""`explain` for notebooks and scripts."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api.calls import Run
from tcri_lightning.api.config.identity import Config, flatten
from tcri_lightning.api.config.lightning_cli import IN_MEMORY, TcriCLI
from tcri_lightning.api.config.stored import vouched
from tcri_lightning.data.inputs import Request, Source
from tcri_lightning.data.tables.sheet import Format
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import listing, require, unknown
from tcri_lightning.experiments.explain_page import explain_page, network_title, require_replaceable
from tcri_lightning.files import write_text
from tcri_lightning.runs import load
from tcri_lightning.runs.explaining.findings import Findings, examine
from tcri_lightning.runs.explaining.networks import on_device
from tcri_lightning.runs.folder import RunFolder
from tcri_lightning.training import internals


@dataclass(frozen=True)
class Explanation:
    """What a model's networks rely on. A notebook shows it as its page.

    Attributes:
        summary: What was looked at, any verdict, and the leading columns, in words.
        reliance: By network, each column's share of the change in its outputs when that column is
            shuffled. For images of more than three bands, the same of covering a band.
        galleries: By network and class, where its `highest` and its `lowest` images are from.
        maps: By network, how far covering each part of the images `mapped` lowers its score.
        mapped: Where those images are from.
        html: The page.
    """

    summary: list[str]
    reliance: dict[str, dict[str, float]]
    galleries: dict[str, dict[str, dict[str, list[str]]]] = field(repr=False)
    maps: dict[str, torch.Tensor] = field(repr=False)
    mapped: list[str] = field(repr=False)
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # In a frame, the page's style stays out of the notebook's.
        return f'<iframe srcdoc="{html.escape(self.html)}" width="100%" height="800"></iframe>'


def explain(
    run: str | Path | Run | Algorithm,
    source: Source | MultiEnvDataModule | None = None,
    output: str | Path | None = None,
    *,
    classes: Sequence[Any] = (),
    device: str | torch.device | None = None,
    allow_unseen: bool = False,
    image_root: str | Path | None = None,
    **form: Any,
) -> Explanation:
    """Show what each of a model's networks relies on, as `tcri explain` does.

    Args:
        run: A run folder, a checkpoint, what `fit` returned, or a trained model.
        source: Rows or images, as `predict` takes them, or a DataModule for its validation rows.
            By default, the run's own validation rows.
        output: An .html file for the page. Without one, nothing is written.
        classes: The classes or targets that get galleries. By default the ten largest.
        device: Where the networks run meanwhile. By default, where the model is.
        allow_unseen: As for `predict`.
        image_root: As for `predict`.
        form: encoding, decimal, date_order, sheet and missing, as in `Table`.

    Examples:
        >>> explain("runs/photos", output="photos.html")
        >>> explain("runs/patients").reliance["pooled"]
    """
    known = {each.name for each in fields(Format)}
    for name in form.keys() - known:
        raise unknown("option", name, known)
    require(not isinstance(classes, str), f"classes is a list: write [{classes!r}].")
    path = Path(output).expanduser() if output else None
    if path:
        require_replaceable(path)
    folder = None
    if isinstance(run, Run):
        model, folder = run.model, run.path
    elif isinstance(run, Algorithm):
        model = run
    else:
        model, folder = load(run), Path(run).expanduser()
    stored = (
        RunFolder(folder.parent if folder.is_file() else folder).read_config() if folder else {}
    )
    met = internals.datamodule(trainer) if (trainer := internals.attached(model)) else None
    target = dict(flatten(stored)).get("data.target") or getattr(met, "target", "target")
    rows: Request | MultiEnvDataModule
    if source is None or isinstance(source, MultiEnvDataModule):
        require(not form, f"{listing(form)} says how to read a file, so give one as the source.")
        rows, looked_at = source or _own_data(met, stored), "of the validation rows"
    else:
        rows = Request(source, (), Format(**form), allow_unseen, image_root)
        looked_at = f"row(s) of {'a DataFrame' if isinstance(source, pd.DataFrame) else source}"
    with on_device(model, device):
        found = examine(model, rows, classes, str(target))
    summary = _summary(model, found, looked_at)
    page = explain_page(found, summary, model.task.regression)
    if path:
        write_text(path, page)
    galleries = {
        name: {
            gallery.title: {
                end: [found.pictures[shown.number].where for shown in getattr(gallery, end)]
                for end in ("highest", "lowest")
            }
            for gallery in own
        }
        for name, own in found.galleries.items()
    }
    mapped = [found.pictures[subject.number].where for subject in found.subjects]
    return Explanation(
        [*summary, *_leading(found)], found.reliance, galleries, found.maps, mapped, page
    )


def _own_data(data: object, stored: Config) -> MultiEnvDataModule:
    """The data that a model last met in this process, or else those that its run names."""
    if not isinstance(data, MultiEnvDataModule):
        saved = vouched(stored)
        if "data" in saved and IN_MEMORY not in dict(flatten(saved)).values():
            data = TcriCLI(saved, "explain").datamodule
    require(
        isinstance(data, MultiEnvDataModule),
        "This run does not say where its validation rows are, or they need code of your own. Give "
        "rows or a DataModule as the source.",
    )
    assert isinstance(data, MultiEnvDataModule)
    return data


def _summary(model: Algorithm, found: Findings, looked_at: str) -> list[str]:
    lines = [f"{type(model).__name__}, on {found.rows:,} {looked_at}.", *found.notes]
    if not found.labelled:
        lines.append("They have no labels, so they are grouped by the model's predictions.")
    if verdict := getattr(model, "verdict", None):
        lines.append(" ".join(verdict.summary))
    return lines


def _leading(found: Findings) -> list[str]:
    lines = []
    for network, shares in found.reliance.items():
        ranked = sorted(shares.items(), key=lambda pair: -pair[1])
        leading = [f"{name} {share:.0%}" for name, share in ranked if share >= 0.01]
        lines.append(f"{network_title(network)} relies on: {listing(leading, 8) or 'nothing'}.")
    return lines
