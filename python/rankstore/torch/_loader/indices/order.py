"""An epoch's order of samples for the whole job."""

import array
import contextlib
import copy
import functools
import random
import sys
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from ..passes import has_length
from ..randomness import OwnRandom, seed_of

# A sampler without a length is taken for endless at this many indices for each sample.
_MOST_REPEATS = 10
_LEAST_ENDLESS = 10_000_000


class Order:
    """Indices, or the batches of a batch sampler."""

    def __init__(self, items: Any, digest: str | None = None) -> None:
        self._items, self.digest, self.length = items, digest, len(items)
        self._is_packed = hasattr(items, "tolist")

    def at(self, runs: list[range]) -> list[Any]:
        found: list[Any] = []
        for run in runs:
            part = self._items[run.start : run.stop]
            found += part.tolist() if self._is_packed else part
        return found


def shuffled(length: int, seed: int | None, epoch: int) -> Order:
    if seed is None:
        return Order(range(length))
    generator = torch.Generator().manual_seed(seed + epoch)
    return Order(torch.randperm(length, generator=generator, device="cpu"))


class Sampling:
    """Draws from a user's sampler so that the order depends on the seed and the epoch alone."""

    def __init__(self, sampler: Any, dataset: Any, seed: int, has_batches: bool) -> None:
        self.sampler, self._dataset, self._seed = sampler, dataset, seed
        self._has_batches = has_batches

    @property
    def knows_epochs(self) -> bool:
        return hasattr(self.sampler, "set_epoch")

    @functools.cached_property
    def has_length(self) -> bool:
        return has_length(self.sampler)

    def length(self) -> int:
        with self._unsharded():
            return len(self.sampler)

    def used_of(self, length: int) -> int:
        """A `DistributedSampler` with `drop_last` leaves out what its ranks cannot share evenly."""
        if isinstance(self.sampler, DistributedSampler) and self.sampler.drop_last:
            return int(length - length % self.sampler.num_replicas)
        return length

    def draw(self, epoch: int) -> Order:
        with OwnRandom(seed_of(self._seed, epoch)), contextlib.ExitStack() as changes:
            for part in _parts(self.sampler):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
                own = _generators_for(getattr(part, "__dict__", {}), self._seed + epoch)
                changes.enter_context(_changed(part, own))
            changes.enter_context(self._unsharded())
            if type(self.sampler) is WeightedRandomSampler:
                return _packed(_weighted(self.sampler))
            items = self._all_items()
        try:
            if not self._has_batches:
                return _packed(array.array("q", items))
            checksum = 0
            for batch in items:
                checksum = zlib.crc32(array.array("q", [len(batch), *batch]), checksum)
        except (TypeError, OverflowError):
            # A dataset may have keys of any type.
            checksum = zlib.crc32(repr(items).encode())
        return Order(items, f"{len(items)}:{checksum:08x}")

    def _all_items(self) -> list[Any]:
        if self.has_length:
            # A batch sampler may fill one list again and again.
            return list(map(copy.copy, self.sampler) if self._has_batches else iter(self.sampler))
        samples = len(self._dataset) if has_length(self._dataset) else 0
        most, items, count = max(_LEAST_ENDLESS, _MOST_REPEATS * samples), [], 0
        for item in self.sampler:
            items.append(copy.copy(item))
            count += max(1, len(item)) if isinstance(item, list) else 1
            if count > most:
                raise ValueError(
                    f"the sampler {type(self.sampler).__name__} seems endless, since it has given "
                    f"more than {most} indices; end it after one epoch, or else give it a __len__"
                )
        return items

    @contextlib.contextmanager
    def _unsharded(self) -> Iterator[None]:
        with contextlib.ExitStack() as changes:
            for part in sharding_parts(self.sampler):
                changes.enter_context(_changed(part, _as_one_rank(part)))
            yield


def _parts(sampler: Any) -> Iterator[Any]:
    """The sampler, and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


def sharding_parts(sampler: Any) -> list[Any]:
    return [part for part in _parts(sampler) if isinstance(part, DistributedSampler)]


def _packed(indices: "array.array[int]") -> Order:
    return Order(indices, f"{len(indices)}:{zlib.crc32(indices):08x}")


def _weighted(sampler: Any) -> "array.array[int]":
    """What that sampler gives, without the seconds that millions of Python's integers take."""
    count = int(sampler.num_samples)
    indices = array.array("q", [0]) * count
    place = torch.frombuffer(indices, dtype=torch.int64)
    draw = {"replacement": sampler.replacement, "generator": sampler.generator}
    place.copy_(torch.multinomial(sampler.weights, count, **draw))
    return indices


def _as_one_rank(sampler: Any) -> dict[str, Any]:
    replicas = sampler.num_replicas
    total = len(sampler) * replicas
    # A subclass may draw another number of samples than its dataset has.
    if isinstance(dataset := getattr(sampler, "dataset", None), Sized):
        total = len(dataset) if abs(total - len(dataset)) < replicas else total
    whole = {"num_replicas": 1, "rank": 0, "num_samples": total, "total_size": total}
    return {name: value for name, value in whole.items() if name in vars(sampler)}


def _generators_for(attributes: dict[str, Any], shift: int) -> dict[str, Any]:
    """Copies of a sampler's own generators. Without a shift, they give what the originals would."""
    numpy, copies = sys.modules.get("numpy.random"), {}
    for name, own in attributes.items():
        if isinstance(own, torch.Generator):
            seed = (own.initial_seed() + shift) % 2**64
            copies[name] = torch.Generator(own.device).manual_seed(seed)
        elif type(own) is random.Random:
            copies[name] = copy.deepcopy(own)
            if shift:
                copies[name].seed(seed_of(copies[name].random(), shift))
        elif numpy and isinstance(own, numpy.Generator | numpy.RandomState):
            copies[name] = copy.deepcopy(own)
            if shift:
                copies[name] = type(own)(numpy.PCG64(seed_of(copies[name].random(), shift)))
    return copies


@contextlib.contextmanager
def _changed(thing: object, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(thing, name) for name in attributes}
    for name, value in attributes.items():
        setattr(thing, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(thing, name, value)
