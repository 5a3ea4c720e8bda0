"""A rank's latest positions, since a rank that is behind it may save."""

import json
from collections import deque

from .position import Position

# Gradient accumulation lets a rank get ahead by as many steps as it accumulates.
_MOST_STEPS = 1024
_MOST_BYTES = 64 << 20
# These are kept whatever their size: the last step, and the one before a batch that is held.
_LEAST_STEPS = 3


class History:
    def __init__(self, step: int, position: Position, is_shared: bool) -> None:
        self._entries = deque([(step, position)], _MOST_STEPS if is_shared else _LEAST_STEPS)
        self.step, self.position = step, position

    def add(self, position: Position) -> None:
        self.step, self.position = self.step + 1, position
        self._entries.append((self.step, position))
        size = len(position.lanes[position.last].snapshot or b"")
        while len(self._entries) > _LEAST_STEPS and len(self._entries) * size > _MOST_BYTES:
            self._entries.popleft()

    def at(self, step: int) -> Position | None:
        """Another thread may call this."""
        return dict(self._entries.copy()).get(step)

    def until(self, step: int) -> "History":
        entries = [entry for entry in self._entries if entry[0] <= step]
        earlier = History(*entries[-1], self._entries.maxlen == _MOST_STEPS)
        earlier._entries.extendleft(reversed(entries[:-1]))
        return earlier

    def answer(self, digest: str, step: int) -> str | None:
        """A step that it no longer has is answered without a position."""
        if step > self._entries[-1][0]:
            return None
        position = self.at(step)
        return json.dumps([digest, step, position and position.as_lists()])
