"""Adapting a run to a new site."""

from pathlib import Path

from tcri_lightning.algorithms import Algorithm
from tcri_lightning.api.config.identity import flatten
from tcri_lightning.data.inputs import Request
from tcri_lightning.runs.adapting import Wishes, adapt_model, require_empty, save_adapted
from tcri_lightning.runs.folder import RunFolder


def run_adaptation(
    model: Algorithm,
    origin: RunFolder | None,
    request: Request,
    wishes: Wishes,
    output: str | Path | None,
) -> tuple[Algorithm, list[str]]:
    """An adapted copy of a run's model, saved if there is an `output`, and notes on the rows."""
    folder = RunFolder(output) if output else None
    if folder:
        require_empty(folder)
    target = dict(flatten(origin.read_config())).get("data.target", []) if origin else []
    names = list(map(str, target if isinstance(target, list) else [target]))
    adapted, notes = adapt_model(model, request, wishes._replace(trained_on=names))
    if folder:
        save_adapted(adapted, folder, origin)
    return adapted, notes
