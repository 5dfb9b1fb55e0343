"""The user's own network, and finding any backbone by its name, its class or an instance."""

import importlib
from typing import Any, ClassVar

from torch import nn

from tcri_lightning.backbones.base import FAMILIES, Backbone
from tcri_lightning.errors import UserError, unknown

CUSTOM = "custom"
"""Stands in the hyperparameters for an object that was given from Python."""


class OwnBackbone(Backbone):
    """Any module that returns features."""

    family = CUSTOM
    lr = 1e-3
    space: ClassVar = {"lr": {"log": [0.0001, 0.01]}, "weight_decay": {"log": [1e-06, 0.01]}}
    standardizes = True

    def __init__(self, name: str, args: dict[str, Any], network: type[nn.Module]) -> None:
        super().__init__(name, args)
        self.network = network

    @classmethod
    def answers_to(cls, name: str) -> bool:
        return False


def _family(name: str) -> type[Backbone] | None:
    return next((family for family in FAMILIES.values() if family.answers_to(name)), None)


def is_import_path(name: str) -> bool:
    """Whether a backbone's name is the path of a class."""
    return "." in name and _family(name) is None


def find_backbone(given: str | nn.Module, args: dict[str, Any], foreign: bool = False) -> Backbone:
    """The backbone of a name, an import path or a module. One of our classes is always itself.

    Args:
        given: What the user gave.
        args: The network's arguments.
        foreign: Treat even one of our classes as the user's own.
    """
    name = given if isinstance(given, str) else CUSTOM
    if family := _family(name):
        return family(name, args)
    network = import_backbone(given) if isinstance(given, str) else type(given)
    ours = [family for family in FAMILIES.values() if vars(family).get("network") is network]
    # A pretrained class is still itself, or loading it would download its weights.
    if ours and not (foreign and ours[0].standardizes):
        return ours[0](name, args)
    return OwnBackbone(name, args, network)


def import_backbone(path: str) -> type[nn.Module]:
    """The user's network class."""
    module, _, name = path.rpartition(".")
    if not module:
        names = [name for name in FAMILIES if _family(name)] + ["timm/<name>", "<module>.<class>"]
        raise unknown("backbone", path, names)
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        hint = f"For a timm model, write timm/{path}."
        raise UserError(f"Cannot import the backbone {path!r}: {error}. {hint}") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"The backbone {path!r} is not a subclass of torch.nn.Module.")
    return found
