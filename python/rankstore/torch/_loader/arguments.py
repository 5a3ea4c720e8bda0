"""Checks of the loader's arguments."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe

import rankstore
from rankstore import _native
from rankstore._errors import wrong_type

from .indices.sampling import sharding_parts
from .passes import has_length


def whole(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise wrong_type(f"{name} must be an int", value)


def switch(name: str, value: object) -> bool:
    # Any text would be true, even "False".
    if value not in (True, False, None):
        raise wrong_type(f"{name} must be True or False", value)
    return bool(value)


def place(rank: int | None, world_size: int | None, sampler: Any) -> tuple[int, int, bool]:
    """The rank, the world size, and whether the job has more processes than that."""
    if rank is None and world_size is None and (sharding := sharding_parts(sampler)):
        rank, world_size = sharding[0].rank, sharding[0].num_replicas
    if dist.is_available() and dist.is_initialized():
        processes = dist.get_world_size()
        rank = dist.get_rank() if rank is None else rank
        rank, size = _native.place(rank, processes if world_size is None else world_size)
        return rank, size, processes > size
    rank, size = _native.place(rank, world_size)
    try:
        return rank, size, _native.place(None, None)[1] > size
    except rankstore.InvalidArgumentError:
        return rank, size, False


def order_argument(
    dataset: Any, batch_size: int | None, shuffle: bool, samplers: dict[str, Any]
) -> str | None:
    """The name of the one argument from which the order comes."""
    given = ["shuffle"] * shuffle + [name for name in samplers if samplers[name] is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} both give the order; leave one out")
    argument = given[0] if given else None
    if isinstance(dataset, IterDataPipe):
        raise TypeError("dataset is a DataPipe, which cannot be resumed; use an IterableDataset")
    if isinstance(dataset, IterableDataset):
        if argument:
            raise ValueError(f"an iterable dataset gives its own order; leave {argument} out")
        return None
    if not (hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")):
        raise wrong_type("dataset must have __getitem__, or be an IterableDataset", dataset)
    if argument not in samplers:
        if not has_length(dataset):
            raise wrong_type("without a sampler, dataset must have __len__", dataset)
        return argument
    sampler = samplers[argument]
    if not isinstance(sampler, Iterable) or isinstance(sampler, str | bytes):
        raise wrong_type(f"{argument} must be an iterable", sampler)
    if isinstance(sampler, Iterator) and not has_length(sampler):
        raise wrong_type(f"{argument} must be iterable anew for each epoch, as a list is", sampler)
    if argument == "batch_sampler" and batch_size not in (1, None):
        raise ValueError("batch_sampler makes the batches; leave batch_size out")
    return argument
