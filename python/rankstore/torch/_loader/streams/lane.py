"""Opens the user's dataset where a lane has come to."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..randomness import state_of_globals
from ..repeatable import EpochSetter
from . import snapshots
from .checksum import checksum_of
from .position import Lane

# Keeping random numbers apart can cost more than a batch. So a rank that reads a stream itself
# stops that if the stream has drawn none in this many samples.
WATCHED = 10_000


class CannotResume(Exception):
    pass


def is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class Opener:
    """There is one for each copy of the dataset, since it knows how that was left."""

    def __init__(self) -> None:
        self._first_state: Any = None
        self._is_known = self._is_midway = False
        self.epochs = EpochSetter()

    def open(
        self, dataset: Any, set_epoch: Callable[[], object], lane: Lane, is_repeat: bool
    ) -> tuple[Any, Any]:
        """Gives the dataset's iterator, and the one to read from."""
        self._rewind(dataset, is_repeat)
        of_dataset, of_iterator = snapshots.loads(lane.snapshot) if lane.snapshot else (None, None)
        # A state from within the epoch comes after that is set, and one from the last before.
        if lane.samples:
            set_epoch()
        _load(dataset, of_dataset)
        if not lane.samples:
            set_epoch()
        samples = iter(dataset)
        _load(samples, of_iterator)
        if lane.samples or lane.snapshot is None:
            return samples, samples
        for first in samples:
            return samples, itertools.chain([first], samples)
        # The state that the last epoch left says no more than that it is over.
        return self.open(dataset, set_epoch, Lane(), is_repeat)

    def close(self, dataset: Any) -> bytes | None:
        """The dataset has run to its end. Gives its state, unless that is as at first."""
        self._is_midway = False
        last = snapshots.dumps(dataset.state_dict(), None) if is_stateful(dataset) else None
        return None if last == snapshots.dumps(self._first_state, None) else last

    def _rewind(self, dataset: Any, is_forced: bool) -> None:
        """A dataset that has run to its end is left alone, since it may go on from there."""
        if is_stateful(dataset) and not self._is_known:
            self._first_state, self._is_known = copy.deepcopy(dataset.state_dict()), True
        elif self._is_known and (self._is_midway or is_forced):
            dataset.load_state_dict(copy.deepcopy(self._first_state))
        self._is_midway = True


def _load(thing: Any, state: Any) -> None:
    if state is not None:
        if not is_stateful(thing):
            raise CannotResume("it had a state_dict, and has none now")
        thing.load_state_dict(state)


def skip(samples: Iterator[Any], lane: Lane, undrawn: object) -> None:
    """`undrawn` is the state of the global generators, unless they are always kept apart."""
    found = 0
    for first in itertools.islice(samples, min(1, lane.samples)):
        found = 1
        if lane.first not in (None, checksum_of(first)):
            raise CannotResume(
                "it begins with another sample than before, so it cannot be skipped ahead. Make "
                "its order depend on set_epoch alone, or give it state_dict and load_state_dict"
            )
    found += sum(1 for _ in itertools.islice(samples, min(lane.samples, WATCHED) - found))
    is_left_alone = lane.samples > WATCHED and state_of_globals() == undrawn
    found += sum(1 for _ in itertools.islice(samples, lane.samples - found))
    if found < lane.samples:
        raise CannotResume(f"it had given {lane.samples} samples, and has {found}")
    if is_left_alone and state_of_globals() != undrawn:
        raise CannotResume(
            f"it began to draw random numbers only after {WATCHED} samples, and so got those of "
            "the program. Give the dataset a generator of its own, or the loader workers"
        )
