"""A package's names that load on first use, because importing Lightning takes seconds."""

import gc
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tcri_lightning.collecting import uncollected


def import_quickly(name: str, own_process: bool = False) -> ModuleType:
    """Import without collecting garbage, which takes nearly as long as Lightning's import itself.

    In a process of our own, later collections leave what was imported alone too.
    """
    with uncollected():
        module = importlib.import_module(name)
        if own_process:
            gc.freeze()
    return module


def lazy_names(package: str, names: dict[str, str]) -> tuple[list[str], Callable[[str], Any]]:
    """A package's `__all__` and `__getattr__`, from the names that each of its modules holds.

    A module that lists its own name is given itself.
    """
    homes = {name: home for home, held in names.items() for name in held.split()}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_quickly(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return list(homes), find
