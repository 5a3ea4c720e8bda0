"""A rank's batches of one pass, by step. It outlasts a loop, since a stream cannot go back."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .position import Position


class Item(NamedTuple):
    batch: Any
    # The position once this batch is finished.
    position: Position


class Feed:
    def __init__(self, step: int, items: Iterator[Item]) -> None:
        self._step, self._items, self._fetched = step, items, deque[Item]()
        self._is_broken = False

    def reaches(self, step: int) -> bool:
        return not self._is_broken and self._step <= step <= self._step + len(self._fetched)

    def at(self, step: int) -> Item | None:
        while step >= self._step + len(self._fetched):
            self._is_broken = True
            item = next(self._items, None)
            self._is_broken = False
            if item is None:
                return None
            self._fetched.append(item)
        return self._fetched[step - self._step]

    def drop_before(self, step: int) -> None:
        while self._step < step and self._fetched:
            self._fetched.popleft()
            self._step += 1
