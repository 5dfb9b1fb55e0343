"""Reading a user's tensors, arrays and Datasets as rows."""

import random
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset

from tcri_lightning.core.batches import unpack
from tcri_lightning.data.rows import LazyInputs, Rows
from tcri_lightning.errors import UserError, require

Collate = Callable[[list[Any]], Any]


class Source(NamedTuple):
    """A Dataset, with its loader's `collate_fn` and its sampler's weights."""

    dataset: Any
    collate: Collate | None = None
    weights: Tensor | None = None


class DatasetInputs(LazyInputs):
    """The inputs of a map-style Dataset's samples.

    Attributes:
        uneven: Whether they differ in shape.
    """

    def __init__(self, dataset: Dataset[Any], collate: Collate | None, uneven: bool) -> None:
        self.dataset, self.collate, self.uneven = dataset, collate, uneven

    def read(self, index: Tensor, seeds: Tensor | None) -> Any:
        items = []
        for place, row in enumerate(index.tolist()):
            if seeds is not None:
                seed = int(seeds[place]) % 2**32
                torch.default_generator.manual_seed(seed)
                random.seed(seed)
                np.random.seed(seed)
            items.append(self.dataset[row])
        if self.collate:
            return narrowed(unpack(self.collate(items), labelled=False)[0])
        return _stack([unpack(item)[0] for item in items])


def narrowed(x: Any) -> Any:
    """Inputs with float64 as float32, which networks have."""
    if isinstance(x, Mapping):
        return {key: narrowed(value) for key, value in x.items()}
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.float64 else x


def _stack(samples: list[Any]) -> Any:
    """A batch of inputs. Sequences of uneven length end in zeros, and text stays a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple) and any(getattr(part, "ndim", 0) for part in first):
        return tuple(_stack(list(parts)) for parts in zip(*samples, strict=True))
    if isinstance(first, str):
        return samples
    tensors = [torch.as_tensor(sample) for sample in samples]
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return narrowed(torch.stack(tensors))
    require(
        all(tensor.shape[1:] == tensors[0].shape[1:] for tensor in tensors),
        "Samples differ in more than their length. Resize them, or give a collate_fn.",
    )
    return narrowed(pad_sequence(tensors, batch_first=True))


def read_rows(name: str, source: Any, collate: Collate | None) -> Rows:
    """One environment, with targets of shape (rows,) or (rows, targets) in their own type."""
    x: Tensor | LazyInputs
    weights = None
    if isinstance(source, Source):
        source, collate, weights = source
    if isinstance(source, TensorDataset) and len(source.tensors) == 2 and not collate:
        source = source.tensors
    if isinstance(source, tuple | list) and len(source) == 2 and not collate:
        x, y = _pair(name, *source)
    elif (
        isinstance(source, Sized) and hasattr(source, "__getitem__") and not hasattr(source, "ndim")
    ):
        require(len(source), f"Environment {name!r} is empty. Remove it or give it rows.")
        x, y = _samples(source, collate)
    else:
        raise UserError(f"Environment {name!r} is neither an (x, y) pair nor a sized Dataset.")
    y = y.flatten() if y[0].numel() == 1 else y
    require(y.ndim <= 2, f"A target of {name!r} has the shape {list(y.shape[1:])}. Flatten it.")
    return Rows(x, y, weights=weights)


def _pair(name: str, inputs: Any, targets: Any) -> tuple[Tensor | LazyInputs, Tensor]:
    y = _tensor(targets)
    require(len(y), f"Environment {name!r} is empty. Remove it or give it rows.")
    named = isinstance(inputs, Mapping)
    parts = {key: _tensor(v) for key, v in (inputs if named else {"x": inputs}).items()}
    for x in parts.values():
        require(len(x) == len(y), f"Environment {name!r} has {len(x)} inputs and {len(y)} targets.")
        require(x.isfinite().all(), f"Inputs of {name!r} hold NaN or infinity. Table fills gaps.")
    if named:
        return _NamedInputs(narrowed(parts)), y
    x = parts["x"].float() if torch.is_floating_point(parts["x"]) else parts["x"]
    return x[:, None] if x.ndim == 1 else x, y


class _NamedInputs(LazyInputs):
    def __init__(self, parts: dict[str, Tensor]) -> None:
        self.parts = parts

    def read(self, index: Tensor, seeds: Tensor | None) -> dict[str, Tensor]:
        return {key: values.index_select(0, index) for key, values in self.parts.items()}


def _samples(dataset: Any, collate: Collate | None) -> tuple[DatasetInputs, Tensor]:
    """Read a Dataset through, for its targets and to see whether its inputs share a shape."""
    targets, shapes = [], set()
    for row in range(len(dataset)):
        item = dataset[row]
        x, y = unpack(collate([item]) if collate else item)
        targets.append(_tensor(y)[0] if collate else _tensor(y))
        shapes.add(tuple(getattr(x, "shape", [len(x)] if isinstance(x, Sized) else [])))
    return DatasetInputs(dataset, collate, len(shapes) > 1), torch.stack(targets)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        return torch.tensor(np.asarray(values))
    except (TypeError, ValueError) as error:
        raise UserError(
            "FromDatasets takes numbers, in arrays or in a Dataset. For a table with text, give a "
            "DataFrame to Table."
        ) from error
