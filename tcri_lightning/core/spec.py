"""What algorithms and data know of each other."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NotRequired, Protocol, TypedDict

from torch import Tensor
from torch.utils.data import DataLoader

from tcri_lightning.core.batches import EnvBatch, FoldBatch

FORMAT = 2
"""The version of checkpoints, results and summaries."""
MISSING = ("?", "NA", "N/A", "n/a", "#N/A", "#NA", "NaN", "nan", "NULL", "null", "<NA>")
"""The words that stand for no value, in any case, unless the user lists others."""
FORMULA_ERRORS = ("#REF!", "#DIV/0!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")

SAMPLE_VALUES = 2**24
FEATURES = "features"

Label = str | int | float | bool
Split = Literal["train", "val", "test"]


class TargetSpec(TypedDict):
    """What the training rows say of the target. `Task` gives it behaviour."""

    task: str
    classes: list[Label]
    target_mean: float
    target_scale: float
    counts: NotRequired[list[int]]
    """Each class's rows in the training environments. Format 1 did not count them."""
    targets: NotRequired[dict[str, "TargetSpec"]]
    """For several targets, each one by its name."""


class Discovered(TypedDict):
    """The environments that were pooled, and each of their rows' new one as bits in base 64."""

    given: list[str]
    rows: str


class Attributes(NamedTuple):
    """Each row's place in `names`, or -1 if its attribute is unknown."""

    codes: Tensor
    names: list[str]


class Appearance(NamedTuple):
    """How images look, with their classes, sites and groups.

    Attributes:
        views: Kinds of statistics by name, each (rows, blocks, values). A frozen network's
            features are the single block of `FEATURES`.
    """

    views: dict[str, Tensor]
    y: Tensor
    env: Tensor
    cluster: Tensor | None


class Spec(TargetSpec):
    """The training data as plain values: what sizes a model, and what predicts without the data."""

    input_shape: list[int]
    """Empty if an input is not one tensor of a fixed shape."""
    screened: bool
    """Whether stray values are kept from training and scoring."""
    target_limits: list[list[float]]
    """For each regression target, the interval outside which it is a stray."""
    train_envs: list[str]
    columns: list[str]
    """For flat inputs, the user's column behind each input. Empty when inputs have no names."""
    numbers: NotRequired[list[int]]
    """The flat inputs that are quantities, if some are indicators or codes."""
    embedded: NotRequired[dict[str, int]]
    """By position, the inputs that are a category's code, and the highest code. Unknown is 0."""
    inputs: dict[str, Any]
    """The state of an `Inputs`: its `kind`, and that kind's fitted preprocessing."""
    attributes: NotRequired[list[str]]
    """If training is balanced over an attribute, its values in the training environments."""
    discovered: NotRequired[Discovered]
    """Set if `train_envs` were discovered."""
    migrated: NotRequired[bool]
    """Set if an earlier release described the data, which today's might describe otherwise."""
    digest: str
    """Identifies the rows of the training environments."""


def reads_features(spec: Spec) -> bool:
    """Whether the inputs are features already, so that no network need make any."""
    return len(spec["input_shape"]) == 1 and not spec["inputs"].get("integers")


def code_inputs(spec: Spec) -> list[int]:
    """The positions of the inputs that are a category's code."""
    return [int(at) for at in spec.get("embedded", {})]


def sample_rows(spec: Spec, values: int = SAMPLE_VALUES) -> int:
    """How many training rows a search looks at, if they may hold so many input values."""
    return min(20_000, values // math.prod(spec["input_shape"] or [2**16]))


class Serving(NamedTuple):
    """How a model wants its rows, where the user has set no `batch_size`.

    Attributes:
        rows: About so many in a step, from all environments together.
        envs: The most environments in a step.
        folds: The most folds in which a small table may be cross-fitted.
        beliefs: Whether steps say what each row's attribute is.
        offsets: Whether it takes offsets for its logits, in place of group-balanced draws.
        by_row: Fields of `FoldBatch` that it has found for all training rows, end to end.
        reserve: The share of the training rows that steps leave for `reserved_pages`.
    """

    rows: int = 512
    envs: int = 16
    folds: int = 0
    beliefs: bool = False
    offsets: bool = False
    by_row: dict[str, Tensor] | None = None
    reserve: float = 0.0


class EnvData(Protocol):
    """The part of `MultiEnvDataModule` that an algorithm may use."""

    frozen: dict[str, Tensor]

    @property
    def spec(self) -> Spec: ...

    @property
    def steps(self) -> int: ...

    @property
    def epoch_steps(self) -> int: ...

    @property
    def train_rows(self) -> int: ...

    @property
    def folds(self) -> int: ...

    def serve(self, serving: Serving) -> None: ...

    def expect_backbone(self, name: str | None) -> None: ...

    def use_spec(self, spec: Spec | None, frozen: dict[str, Tensor]) -> None: ...

    def same_training_rows(self) -> bool: ...

    def env_names(self, split: Split) -> list[str]: ...

    def pages(self, split: Split) -> DataLoader[Any]: ...

    def train_sample(self, rows: int) -> EnvBatch: ...

    def raw_sample(self, rows: int) -> tuple[Tensor, Tensor]: ...

    def sample_pages(self, split: Split, rows: int) -> Iterator[EnvBatch]: ...

    def reserved_pages(self, rows: int) -> Iterator[FoldBatch]: ...

    def fold_sample(self, rows: int) -> FoldBatch: ...

    def sample_groups(self, rows: int) -> Tensor | None: ...

    def groups(self, split: Split) -> Tensor | None: ...

    def appearance(self) -> Appearance | None: ...

    def gathered(self, values: Tensor | None) -> Tensor | None: ...

    def attributes(self, split: Split) -> Attributes | None: ...
