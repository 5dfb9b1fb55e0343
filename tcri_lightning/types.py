"""What algorithms and data know of each other."""

from typing import Any, Literal, NamedTuple, NotRequired, Protocol, TypedDict

from torch import Tensor

FORMAT = 2
"""The version of checkpoints, results and summaries."""

MISSING = ("?", "NA", "N/A", "n/a", "#N/A", "#NA", "NaN", "nan", "NULL", "null", "<NA>")
"""The words that stand for no value, in any case, unless the user lists others."""
FORMULA_ERRORS = ("#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")

Label = str | int | float | bool
Split = Literal["train", "val", "test"]


class Batch(NamedTuple):
    """One environment's share of a training step. `y` is a class index or in the user's units."""

    x: Tensor
    y: Tensor


class EnvBatch(NamedTuple):
    """Rows from any mix of environments. `env` indexes the split's names; -1 marks padding."""

    x: Tensor
    y: Tensor
    env: Tensor


class Spec(TypedDict):
    """The training data as plain values: what sizes a model, and what predicts without the data."""

    task: Literal["regression", "classification"]
    input_shape: list[int]
    classes: list[Label]
    target_mean: float
    target_scale: float
    screened: bool
    """Whether stray values are kept from training and scoring."""
    target_limits: list[float]
    """Beyond these, a regression target is a stray. Empty if none is."""
    train_envs: list[str]
    columns: list[str]
    """For flat inputs, the user's column behind each input. Empty when inputs have no names."""
    inputs: dict[str, Any]
    """How a user's file becomes inputs: a `kind`, and that kind's fitted preprocessing."""
    migrated: NotRequired[bool]
    """Set if an earlier release described the data, which today's might describe otherwise."""
    digest: str
    """Identifies the rows of the training environments."""


class EnvData(Protocol):
    """The part of `MultiEnvDataModule` that an algorithm may use."""

    frozen: dict[str, Tensor]

    @property
    def spec(self) -> Spec: ...

    @property
    def steps(self) -> int: ...

    @property
    def train_rows(self) -> int: ...

    def use_spec(self, spec: Spec, frozen: dict[str, Tensor]) -> None: ...

    def env_names(self, split: Split) -> list[str]: ...

    def train_sample(self, rows: int) -> EnvBatch: ...
