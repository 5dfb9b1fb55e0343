"""Search spaces, and seeded draws from them."""

import math
import random
from pathlib import Path
from typing import Any

import yaml

from tcri_lightning.errors import UserError
from tcri_lightning.seeds import derive

Space = dict[str, Any]
BUILT_IN = Path(__file__).with_name("spaces.yaml")
MAPPINGS = ("backbone_args", "class_weight", "threshold")
"""Options whose values can themselves be mappings."""


def read_spaces(path: Path) -> dict[str, Space]:
    """A file's sections, each mapping options to a range, a choice or a fixed value."""
    try:
        sections = yaml.safe_load(path.read_bytes())
        for section in sections.values():
            draw(section, seed=0, number=1)
    except OSError as error:
        raise UserError(f"Cannot read the spaces in {path}: {error.strerror}.") from error
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"{path} is not a file of search spaces: {error}\nUnder a method's name, give each "
            "option as {log: [low, high]}, {uniform: [low, high]}, {choice: [...]} or a value."
        ) from error
    return dict(sections)


def draw(space: Space, seed: int, number: int) -> dict[str, Any]:
    """The settings of one trial. Trial 0 takes only the fixed values, and so is the defaults.

    Each option has its own stream, so all methods try the same learning rates.
    """
    settings = {}
    for name, choices in space.items():
        if not isinstance(choices, dict) or (name in MAPPINGS and not _is_range(choices)):
            settings[name] = choices
        elif number:
            settings[name] = _value(choices, random.Random(derive(seed, number, name)))
    return settings


def _is_range(choices: dict[str, Any]) -> bool:
    return any(isinstance(choices.get(kind), list) for kind in ("choice", "log", "uniform"))


def _value(choices: dict[str, Any], rng: random.Random) -> Any:
    [(kind, values)] = choices.items()
    if kind == "choice":
        return rng.choice(values)
    low, high = map(float, values)
    if kind == "log":
        return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.3g}")
    if kind == "uniform":
        return float(f"{rng.uniform(low, high):.3g}")
    raise ValueError(f"there is no distribution {kind!r}.")
