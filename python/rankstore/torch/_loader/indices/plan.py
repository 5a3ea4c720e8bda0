"""Deals out what is left of an epoch, so that all ranks take the same number of steps.

A position is a place in the epoch's order of samples. An offset counts unfinished positions alone.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# How many of a rank's latest steps can be taken back exactly, for a state that a slower rank saves.
_RECENT = 64


@dataclass
class Progress:
    """The steps whose batches one rank has yielded: those below `top` that are not `skipped`."""

    top: int = 0
    skipped: list[int] = field(default_factory=list)
    recent: list[int] = field(default_factory=list)
    # The most by which a step has come later than it would have in order.
    delay: int = 0

    @property
    def count(self) -> int:
        return self.top - len(self.skipped)

    def finish(self, step: int) -> None:
        self.delay = max(self.delay, self.count - step)
        if step < self.top:
            self.skipped.remove(step)
        else:
            self.skipped += range(self.top, step)
            self.top = step + 1
        self.recent.append(step)
        del self.recent[:-_RECENT]

    def rewound_to(self, count: int) -> "Progress":
        """Only steps that are known to have been among the first `count` stay finished."""
        if self.count - count > len(self.recent):
            top = max(0, count - self.delay)
            return Progress(top, [step for step in self.skipped if step < top])
        kept = len(self.recent) - (self.count - count)
        skipped = sorted(self.skipped + self.recent[kept:])
        return Progress(self.top, skipped, self.recent[:kept], self.delay)

    def left_of(self, steps: int) -> Iterator[int]:
        return itertools.chain(tuple(self.skipped), range(self.top, steps))


class Plan:
    """Batch number `step * world_size + rank` takes the next offsets."""

    def __init__(
        self, unfinished: Sequence[range], world_size: int, batch_size: int, drop_last: bool
    ) -> None:
        self._ranges, self._world_size, self._batch_size = unfinished, world_size, batch_size
        self._starts = [0, *itertools.accumulate(map(len, unfinished))]
        self.size = self._starts[-1]
        full_steps, tail = divmod(self.size, world_size * batch_size)
        self.steps = full_steps + (tail > 0 and not drop_last)
        if self.steps > full_steps > 0 and tail < world_size and batch_size > 1:
            # The tail has no sample for some ranks, so the step before shares its own.
            full_steps -= 1
        self._full_batches = full_steps * world_size

    def positions(self, step: int, rank: int, length: int) -> list[range]:
        """`length` is that of the epoch's whole order."""
        number = step * self._world_size + rank
        start, end = self._start_of(number), self._start_of(number + 1)
        if start == end:
            # A rank must not miss a step. It repeats the same sample as in an undisturbed epoch.
            position = (number - self.size) % length
            return [range(position, position + 1)]
        return list(self._positions(start, end))

    def unfinished(self, ranks: Sequence[Progress]) -> list[list[int]]:
        """The first position of each run of unfinished ones, and the one after its last."""
        top = max(progress.top for progress in ranks)
        numbers = sorted(
            step * self._world_size + rank
            for rank, progress in enumerate(ranks)
            for step in progress.left_of(top)
        )
        spans = [(self._start_of(number), self._start_of(number + 1)) for number in numbers]
        runs: list[list[int]] = []
        for start, end in [*spans, (self._start_of(top * self._world_size), self.size)]:
            for run in self._positions(start, end):
                if runs and runs[-1][1] == run.start:
                    runs[-1][1] = run.stop
                else:
                    runs.append([run.start, run.stop])
        return runs

    def _start_of(self, number: int) -> int:
        if number <= self._full_batches:
            return number * self._batch_size
        dealt = self._full_batches * self._batch_size
        short_batches = self.steps * self._world_size - self._full_batches
        share, extra = divmod(self.size - dealt, short_batches)
        before = number - self._full_batches
        return dealt + before * share + min(before, extra)

    def _positions(self, start: int, end: int) -> Iterator[range]:
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            run = self._ranges[index][start - self._starts[index] : end - self._starts[index]]
            yield run
            start += len(run)
