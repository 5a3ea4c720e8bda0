"""Reads one lane, in a worker or else in the rank itself, and says with each batch where it is."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

import rankstore

from ..fetching import StandIn
from ..passes import Settings
from ..randomness import OwnRandom, seed_of, state_of_globals
from . import snapshots
from .position import Lane, Position

# Keeping random numbers apart can cost more than a batch. So a rank that reads a stream itself
# stops that if the stream has drawn none in this many samples.
_WATCHED = 10_000


def _is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class Rewinder:
    """Takes a dataset that keeps its own position back to where it was at first."""

    def __init__(self) -> None:
        self._first: Any = None
        self._is_known = self.is_midway = False

    def rewind(self, dataset: Any, is_forced: bool) -> None:
        """A dataset that has run to its end is left alone, since it may count its own epochs."""
        if not self._is_known:
            self._first, self._is_known = copy.deepcopy(dataset.state_dict()), True
        elif self.is_midway or is_forced or hasattr(dataset, "set_epoch"):
            dataset.load_state_dict(copy.deepcopy(self._first))
        self.is_midway = True


class Reader:
    def __init__(
        self,
        settings: Settings,
        collate: Callable[[Any], Any],
        start: Position,
        rewinder: Rewinder,
        is_repeat: bool,
    ) -> None:
        self._settings, self._collate, self._start = settings, collate, start
        self._rewinder, self._is_repeat = rewinder, is_repeat
        # The epoch, and whether `start` holds for it. Persistent workers see these change.
        self._turn = torch.zeros(2, dtype=torch.int64, device="cpu")
        if settings.workers:
            self._turn.share_memory_()

    def turn_to(self, epoch: int, resumes: bool) -> None:
        self._turn[0], self._turn[1] = epoch, resumes

    def read(self, dataset: Any) -> Iterator[tuple[int, tuple[Any, ...], Any] | None]:
        """Yields the lane's number, its fields and a batch, or `None` to let the next lane go."""
        own, worker = self._settings, get_worker_info()
        number = worker.id if worker and own.workers else 0
        epoch, resumes = self._turn.tolist()
        lane = self._start.lanes[number] if resumes else Lane()
        if lane.has_ended:
            return
        if resumes and number <= self._start.last and own.workers > 1:
            yield None
        # A stream that shuffles must draw the same numbers again, to be skipped ahead. Skipping
        # collates nothing, so `collate_fn` has numbers of its own.
        seeds = [seed_of(seed, own.seed, epoch, number) for seed in self._start.seeds]
        randomness, collate = OwnRandom(*seeds), self._collate
        if self._is_always_apart:
            collate = OwnRandom(seed_of(seeds, lane.samples)).around(collate)
        with randomness:
            undrawn = state_of_globals()
            samples = self._open(dataset, epoch, lane)
            if lane.snapshot is None:
                self._skip(samples, lane.samples, undrawn)
        take: Callable[[Iterator[Any]], list[Any]] = randomness.around(list)
        has_states = _is_stateful(dataset), samples is not dataset and _is_stateful(samples)
        size, count, has_ended = own.batch_size or 1, lane.samples, False
        is_watched, has_state = not self._is_always_apart, any(has_states)
        while not has_ended:
            taken = take(itertools.islice(samples, size))
            count, has_ended = count + len(taken), len(taken) < size
            if not taken or has_ended and own.drop_last:
                break
            snapshot = None
            if has_state and not has_ended:
                of_dataset = dataset.state_dict() if has_states[0] else None
                snapshot = snapshots.dumps(
                    of_dataset, samples.state_dict() if has_states[1] else None
                )
            # PyTorch's pinning would take a `Lane` apart.
            yield (
                number,
                (count, has_ended, snapshot),
                collate(taken if own.batch_size else taken[0]),
            )
            if is_watched and count >= lane.samples + _WATCHED:
                is_watched = False
                if randomness.around(state_of_globals)() == undrawn:
                    take = list
        self._rewinder.is_midway = False

    @property
    def _is_always_apart(self) -> bool:
        return self._settings.has_replicas or self._settings.workers > 0

    def _open(self, dataset: Any, epoch: int, lane: Lane) -> Any:
        if _is_stateful(dataset):
            self._rewinder.rewind(dataset, self._is_repeat)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        of_dataset, of_iterator = snapshots.loads(lane.snapshot) if lane.snapshot else (None, None)
        self._load(dataset, of_dataset)
        samples = iter(dataset)
        self._load(samples, of_iterator)
        return samples

    def _skip(self, samples: Iterator[Any], count: int, undrawn: object) -> None:
        found = _length_of(itertools.islice(samples, min(count, _WATCHED)))
        is_left_alone = count > _WATCHED and not self._is_always_apart
        is_left_alone = is_left_alone and state_of_globals() == undrawn
        found += _length_of(itertools.islice(samples, count - found))
        if found < count:
            raise self._cannot_resume(f"it had given {count} samples, and has {found}")
        if is_left_alone and state_of_globals() != undrawn:
            raise self._cannot_resume(
                f"it began to draw random numbers only after {_WATCHED} samples, and so got those "
                "of the program. Give the dataset a generator of its own, or the loader workers"
            )

    def _load(self, thing: Any, state: Any) -> None:
        if state is not None:
            if not _is_stateful(thing):
                raise self._cannot_resume("it had a state_dict, and has none now")
            thing.load_state_dict(state)

    def _cannot_resume(self, cause: str) -> rankstore.InvalidArgumentError:
        return rankstore.InvalidArgumentError(
            f"the loader {self._settings.name!r} cannot resume the stream of rank "
            f"{self._settings.rank}: {cause}"
        )


def _length_of(samples: Iterator[Any]) -> int:
    return sum(1 for _ in samples)


class Batches(StandIn, IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        reader: Reader = self._rankstore_reader
        return reader.read(self._rankstore_dataset)
