"""Draws from a user's sampler so that the order depends on the seed and the epoch alone."""

import array
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from ..passes import has_length
from ..randomness import OwnRandom, seed_of
from ..repeatable import EpochSetter, changed, numbers_of, orders_kept, own_generators, parts_of
from .order import Order, listed, packed

# A sampler is taken for endless past its length, these many indices, and these for each sample.
_LEAST_ENDLESS = 10_000_000
_MOST_REPEATS = 10


class Sampling:
    def __init__(self, sampler: Any, dataset: Any, seed: int, has_batches: bool) -> None:
        self._sampler, self._dataset, self._seed = sampler, dataset, seed
        self._has_batches, self._epochs = has_batches, EpochSetter()

    @functools.cached_property
    def has_length(self) -> bool:
        return has_length(self._sampler)

    def length(self) -> int:
        with self._unsharded():
            return len(self._sampler)

    def used_of(self, length: int) -> int:
        """A `DistributedSampler` with `drop_last` leaves out what its ranks cannot share evenly."""
        sampler = self._sampler
        if isinstance(sampler, DistributedSampler) and getattr(sampler, "drop_last", False):
            return int(length - length % sampler.num_replicas)
        return length

    def draw(self, epoch: int) -> Order:
        parts = parts_of(self._sampler)
        order, counters = self._draw(parts, epoch)
        if not (counters and epoch):
            return order
        with contextlib.ExitStack() as changes:
            for part, name in counters:
                changes.enter_context(changed(part, {name: vars(part)[name] + epoch}))
            return self._draw(parts, epoch)[0]

    def _draw(self, parts: list[Any], epoch: int) -> tuple[Order, list[tuple[Any, str]]]:
        """Also gives the attributes in which parts without `set_epoch` count their own epochs."""
        with (
            OwnRandom(seed_of(self._seed, epoch)),
            orders_kept(parts, is_deep=True),
            own_generators(parts, self._seed + epoch),
        ):
            if type(self._sampler) is WeightedRandomSampler:
                return packed(_weighted(self._sampler)), []
            for part in parts:
                self._epochs.set(part, epoch)
            before = [(part, numbers_of(part)) for part in parts]
            with self._unsharded():
                items = self._all_items()
        counters = []
        for part, attributes in before:
            for name, value in attributes.items():
                if type(now := vars(part).get(name)) is int and now == value + 1:
                    vars(part)[name] = value
                    if not hasattr(part, "set_epoch"):
                        counters.append((part, name))
        return listed(items, self._has_batches), counters

    def _all_items(self) -> list[Any]:
        samples = len(self._dataset) if has_length(self._dataset) else 0
        length = len(self._sampler) if self.has_length else 0
        most, rest = max(_LEAST_ENDLESS, _MOST_REPEATS * samples), iter(self._sampler)
        # A batch sampler may fill one list again and again.
        rest = map(copy.copy, rest) if self._has_batches else rest
        items = list(itertools.islice(rest, length))
        count = length
        for item in rest:
            items.append(item)
            count += max(1, len(item)) if isinstance(item, list) else 1
            if count > most:
                raise ValueError(
                    f"the sampler {type(self._sampler).__name__} seems endless, since it has given "
                    f"more than {most} indices. It must end after one epoch; to train on, loop "
                    "over the loader again"
                )
        return items

    @contextlib.contextmanager
    def _unsharded(self) -> Iterator[None]:
        with contextlib.ExitStack() as changes:
            for part in sharding_parts(self._sampler):
                changes.enter_context(changed(part, _as_one_rank(part)))
            yield


def sharding_parts(sampler: Any) -> list[Any]:
    return [part for part in parts_of(sampler) if isinstance(part, DistributedSampler)]


def _weighted(sampler: Any) -> "array.array[int]":
    """What that sampler gives, without the seconds that millions of Python's integers take."""
    count = int(sampler.num_samples)
    indices = array.array("q", [0]) * count
    place = torch.frombuffer(indices, dtype=torch.int64)
    draw = {"replacement": sampler.replacement, "generator": sampler.generator}
    place.copy_(torch.multinomial(sampler.weights, count, **draw))
    return indices


def _as_one_rank(sampler: Any) -> dict[str, Any]:
    own, replicas = vars(sampler), sampler.num_replicas
    total = own.get("num_samples", 0) * replicas
    # That total is padded. But a subclass may draw another number of samples than there are.
    for name in "dataset", "lengths":
        if has_length(own.get(name)) and abs(total - len(own[name])) < replicas:
            total = len(own[name])
    whole = {"num_replicas": 1, "rank": 0, "num_samples": total, "total_size": total}
    return {name: value for name, value in whole.items() if name in own}
