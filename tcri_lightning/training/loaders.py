"""A user's own DataLoaders, by environment."""

from collections.abc import Mapping, Sized
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils import data
from torch.utils.data import DataLoader

from tcri_lightning.data.datasets import Source
from tcri_lightning.data.transfer import to_device
from tcri_lightning.datamodules import FromDatasets
from tcri_lightning.errors import require
from tcri_lightning.functional.devices import has_float64
from tcri_lightning.training import internals

_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_READ = (data.SubsetRandomSampler, data.WeightedRandomSampler)


def by_name(loaders: Any, lone: str) -> dict[str, Any]:
    """Loaders by environment. A list's are numbered, and a single one gets the name `lone`."""
    loaders = getattr(loaders, "iterables", loaders)
    if isinstance(loaders, Mapping):
        return {str(name): loader for name, loader in loaders.items()}
    if isinstance(loaders, list | tuple) and isinstance(loaders[0], DataLoader):
        return {str(at): loader for at, loader in enumerate(loaders)}
    return {lone: loaders}


def env_names(loaders: Any, lone: str) -> list[str]:
    """The environments that validation or test loaders stand for."""
    named = by_name(loaders, lone)
    dataset = getattr(next(iter(named.values())), "dataset", None)
    return list(getattr(dataset, "env_names", named))


def adopt(trainer: Trainer) -> FromDatasets:
    """Serve `fit` from its own loaders' datasets.

    Lightning would combine the loaders into uneven batches, which a penalty across environments
    cannot use, and could not resume them. So their rows are drawn as any other source's are.
    """
    train, val = internals.fit_loaders(trainer)
    require(train is not None, "Give fit a MultiEnvDataModule, or a dict of DataLoaders.")
    loaders = by_name(train, "train")
    envs = {name: _source(name, loader) for name, loader in loaders.items()}
    held = None
    if val is not None:
        held = {name: _source(name, loader) for name, loader in by_name(val, "val").items()}
    made = FromDatasets(
        envs,
        val_envs=held,
        batch_size=max(4, *(loader.batch_size for loader in loaders.values())) * trainer.world_size,
        num_workers=max(loader.num_workers for loader in loaders.values()),
    )
    internals.serve_from(trainer, made)
    return made


def move_own_batches(model: LightningModule) -> None:
    """On a device without float64, move a user's batches as ours are, unless a hook does.

    Were this a method, Lightning would warn of it whenever there is a DataModule.
    """
    hook, trainer = "transfer_batch_to_device", model.trainer
    if vars(model).get(hook) is to_device:
        del vars(model)[hook]
    hooked = any(is_overridden(hook, each) for each in (model, internals.datamodule(trainer)))
    if not hooked and not has_float64(trainer.strategy.root_device):
        vars(model)[hook] = to_device


def _source(name: str, loader: Any) -> Source:
    require(
        isinstance(loader, DataLoader)
        and isinstance(loader.dataset, Sized)
        and not isinstance(loader.dataset, data.IterableDataset)
        and loader.batch_size
        and type(loader.sampler) in (*_WHOLE, *_READ),
        f"Cannot draw equal batches from the loader {name!r}. It must be a DataLoader with a "
        "batch_size, over a Dataset that has a length, and with one of torch's own samplers. Or "
        "give fit a MultiEnvDataModule, such as FromDatasets(...).",
    )
    dataset, sampler = loader.dataset, loader.sampler
    if isinstance(sampler, data.SubsetRandomSampler):
        dataset = data.Subset(dataset, list(map(int, sampler.indices)))
    weights = torch.as_tensor(sampler.weights) if hasattr(sampler, "weights") else None
    collate = None if loader.collate_fn is data.default_collate else loader.collate_fn
    return Source(dataset, collate, weights)
