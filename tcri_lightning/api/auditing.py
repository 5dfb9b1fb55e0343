"""What differs between the training environments, found without training a network."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from tcri_lightning.core.spec import FORMAT, code_inputs, sample_rows
from tcri_lightning.core.tasks import task_of
from tcri_lightning.datamodules import MultiEnvDataModule
from tcri_lightning.errors import listing, require
from tcri_lightning.experiments.audit_page import write_audit_page
from tcri_lightning.files import write_json
from tcri_lightning.runs.folder import locked, read_record
from tcri_lightning.shift.codes import with_codes_read
from tcri_lightning.shift.columns import ColumnShift, describe_columns
from tcri_lightning.shift.search import Finding, find_shift
from tcri_lightning.shift.subsets import Evidence

Advice = Literal["tcri", "erm", "unknown"]
WEAK_CHECK = 0.05
"""With more than this share of the error hidden in noise, silence is no all-clear."""
MAX_RATES = 10


@dataclass(frozen=True)
class Audit:
    """What `audit.json` holds.

    Attributes:
        unstable: The columns that TCRI would drop.
        stable: The rest.
        advice: tcri if it should help, erm if that will do, or unknown if the data cannot tell.
        summary: The same in words.
        sites: By training environment, its `rows` and its `base_rate`: the mean target, or each
            class's share.
        columns: How each column differs between those.
        search: The search's figures, if there are several sites.
    """

    unstable: list[str]
    stable: list[str]
    advice: Advice
    summary: list[str]
    sites: dict[str, dict[str, Any]]
    columns: dict[str, ColumnShift]
    search: dict[str, Any] | None


def run_audit(data: MultiEnvDataModule, guard: float, folder: Path | None) -> Audit:
    """Audit the training environments, and write the report into `folder` if there is one."""
    spec, task, size = data.spec, task_of(data.spec), sample_rows(data.spec)
    # A shortcut is spread over all of a backbone's features, so judging each would miss it.
    require(
        len(spec["input_shape"]) == 1 and not spec["inputs"].get("frozen_backbone"),
        "audit takes tables and other flat inputs. For images, fit TCRI and read its verdict.",
    )
    require(guard >= 0, f"guard cannot be negative, as {guard} is.")
    x, y, env = data.train_sample(size)
    rows = Evidence(
        x.double(), task.encode(y), env, data.sample_groups(size), task, spec["columns"]
    )
    rows = with_codes_read(rows, code_inputs(spec))
    scaled = (rows.x - rows.x.mean(0)) / rows.x.std(0).clamp_min(1e-12)
    found = (
        find_shift(rows._replace(x=scaled), guard=guard) if len(spec["train_envs"]) > 1 else None
    )
    kinds = {c["name"]: c["kind"] for c in spec["inputs"].get("columns", [])}
    categories = {name for name, kind in kinds.items() if kind in ("category", "boolean")}
    columns = describe_columns(rows, found, data.sample_cells(size), categories)
    unstable = list(found.dropped) if found else []
    stable = [name for name in columns if name not in unstable]
    figures = found.figures() if found else None
    audit = Audit(unstable, stable, *_advise(found), _sites(data), columns, figures)
    if folder:
        _write(audit, folder)
    return audit


def _sites(data: MultiEnvDataModule) -> dict[str, dict[str, Any]]:
    spec, val, described = data.spec, data.rows("val"), {}
    for name, rows in data.rows("train").items():
        y = torch.cat([rows.y, val[name].y]) if name in val else rows.y
        if classes := spec["classes"]:
            names, rates = classes, y.bincount(minlength=len(classes)) / len(y)
        else:
            names, rates = list(spec.get("targets", ["mean"])), y.double().mean(0).flatten()
        shown = list(zip(map(str, names), rates.tolist(), strict=True))[:MAX_RATES]
        described[name] = {"rows": len(y), "base_rate": dict(shown)}
    return described


def _advise(found: Finding | None) -> tuple[Advice, list[str]]:
    if found is None:
        return "unknown", ["The data cannot tell: there is only one training environment."]
    figures = found.figures()
    if found.divides:
        dropped = listing(found.dropped, 20) or "a mixture of columns"
        return "tcri", [
            f"TCRI should help. The sites differ in how the target relates to {dropped}, which "
            "TCRI would leave out.",
            f"On known sites, that adds about {figures['cost']:.0%} to the squared error.",
        ]
    seen = (
        f"A shift that adds less than {figures['smallest_shift']:.1%} to the error is not visible."
    )
    if figures["smallest_shift"] > WEAK_CHECK:
        return "unknown", ["The data cannot tell: there are too few rows to judge columns.", seen]
    if found.differ:
        return "erm", [
            "Plain ERM will do. The sites differ, but leaving out columns would not end that, or "
            "would cost more than it saves. Expect the error to change in a new site."
        ]
    return "erm", ["Plain ERM will do: the columns relate to the target alike in all sites.", seen]


def _write(audit: Audit, folder: Path) -> None:
    record, page = folder / "audit.json", folder / "report.html"
    with locked(folder):
        require(
            "unstable" in read_record(record) if record.exists() else not page.exists(),
            f"{folder} holds a report that is not an audit's. Choose another --run.",
        )
        plain = {"format": FORMAT, **asdict(audit)}
        write_json(record, plain)
        write_audit_page(plain, page)
