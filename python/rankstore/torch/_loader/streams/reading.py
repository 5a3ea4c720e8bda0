"""Reads one lane, in a worker or else in the rank itself, and says with each batch where it is."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

import rankstore

from ..fetching import Options, StandIn
from ..passes import Settings
from ..randomness import OwnRandom, seed_of, state_of_globals
from ..repeatable import orders_kept, own_generators, parts_of
from . import snapshots
from .checksum import checksum_of
from .lane import WATCHED, CannotResume, Opener, is_stateful, skip
from .position import Lane, Position

# A lane's number, its fields, and a batch unless the lane has ended. PyTorch's pinning would take
# a `Lane` apart. An empty message only lets the next lane go first.
Message = tuple[Any, ...]


class Reader:
    def __init__(
        self, settings: Settings, options: Options, start: Position, opener: Opener, is_repeat: bool
    ) -> None:
        self._settings, self._collate, self._start = settings, options["collate_fn"], start
        self._opener, self._is_repeat = opener, is_repeat
        # Whether the next epoch reads the same copy of the dataset.
        self._lives_on = options["persistent_workers"] or not settings.workers
        self._is_always_apart = settings.has_replicas or settings.workers > 0
        # The epoch, whether `start` holds for it, and the dataset's own number for it. Persistent
        # workers see these change.
        self._turn = torch.zeros(3, dtype=torch.int64, device="cpu")
        if settings.workers:
            self._turn.share_memory_()

    def turn_to(self, dataset: Any, epoch: int, resumes: bool) -> None:
        self._turn[0], self._turn[1] = epoch, resumes
        # A dataset may share its epoch with its workers, which then must not race to change it.
        if self._settings.workers:
            with orders_kept(parts_of(dataset), is_deep=False):
                self._turn[2] = self._opener.epochs.set(dataset, epoch)

    def _set_epoch(self, dataset: Any, epoch: int) -> None:
        if not self._settings.workers:
            self._opener.epochs.set(dataset, epoch)
        elif hasattr(dataset, "set_epoch"):
            dataset.set_epoch(int(self._turn[2]))

    def read(self, dataset: Any) -> Iterator[Message]:
        own, worker = self._settings, get_worker_info()
        number = worker.id if worker and own.workers else 0
        epoch, resumes, _ = self._turn.tolist()
        lane = self._start.lanes[number] if resumes else Lane()
        if lane.has_ended:
            return
        if resumes and number <= self._start.last and own.workers > 1:
            yield ()
        with contextlib.ExitStack() as changes:
            # A dataset with a state says itself what one epoch leaves to the next.
            if not is_stateful(dataset):
                parts = parts_of(dataset)
                changes.enter_context(own_generators(parts, own.seed + epoch))
                if self._lives_on:
                    changes.enter_context(orders_kept(parts, is_deep=False))
            try:
                yield from self._batches(dataset, epoch, number, lane)
            except CannotResume as cause:
                raise rankstore.InvalidArgumentError(
                    f"the loader {own.name!r} cannot resume the stream of rank {own.rank}: {cause}"
                ) from None

    def _batches(self, dataset: Any, epoch: int, number: int, lane: Lane) -> Iterator[Message]:
        # A stream that shuffles must draw the same numbers again, to be skipped ahead. Skipping
        # collates nothing, so `collate_fn` has numbers of its own.
        own = self._settings
        seeds = [seed_of(seed, own.seed, epoch, number) for seed in self._start.seeds]
        randomness, collate = OwnRandom(*seeds), self._collate
        if self._is_always_apart:
            collate = OwnRandom(seed_of(seeds, lane.samples)).around(collate)
        with randomness:
            undrawn = None if self._is_always_apart else state_of_globals()
            set_epoch = partial(self._set_epoch, dataset, epoch)
            iterator, samples = self._opener.open(dataset, set_epoch, lane, self._is_repeat)
            if lane.snapshot is None:
                skip(samples, lane, undrawn)
        take: Callable[[Iterator[Any]], list[Any]] = randomness.around(list)
        snapshot_of = _snapshots(dataset, iterator)
        size, count, first = own.batch_size or 1, lane.samples, lane.first
        while len(taken := take(itertools.islice(samples, size))) == size:
            if not count:
                first = checksum_of(taken[0])
            count += size
            yield (
                number,
                (count, False, snapshot_of(), first),
                collate(taken if own.batch_size else taken[0]),
            )
            if undrawn and count >= lane.samples + WATCHED:
                take = list if randomness.around(state_of_globals)() == undrawn else take
                undrawn = None
        last = self._opener.close(dataset)
        end = count + len(taken), True, last if self._lives_on else None, None
        yield (number, end, collate(taken)) if taken and not own.drop_last else (number, end)


def _snapshots(dataset: Any, iterator: Any) -> Callable[[], bytes | None]:
    of_dataset = dataset.state_dict if is_stateful(dataset) else lambda: None
    has_own = iterator is not dataset and is_stateful(iterator)
    of_iterator = iterator.state_dict if has_own else lambda: None
    return lambda: snapshots.dumps(of_dataset(), of_iterator())


class Batches(StandIn, IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        reader: Reader = self._rankstore_reader
        return reader.read(self._rankstore_dataset)
