"""Keeping formulas out of half precision."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def widen(value: Any) -> Any:
    """A half-precision tensor as float32; anything else as it is."""
    half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value


def full_precision(formula: Callable[P, R]) -> Callable[P, R]:
    """Run a formula in at least float32. Casting alone is not enough: autocast casts back."""

    @functools.wraps(formula)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        call: Callable[..., R] = formula
        with torch.autocast(first.device.type, enabled=False):
            return call(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})

    return wrapped


def compact_dtype(mean: float, scale: float) -> torch.dtype:
    """float32, unless values lie so far from zero that it would blur their differences."""
    return torch.float64 if abs(mean) > 100 * scale else torch.float32
