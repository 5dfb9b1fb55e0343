"""Importing every file of a package, so that adding a kind of thing is adding one file."""

import importlib
import pkgutil


def import_all(package: str) -> None:
    """Import a package's modules. Their classes register themselves."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
