"""How far one rank has come in its stream. A lane is the part that one of its workers reads."""

import base64
import operator
from typing import Any, NamedTuple


class Lane(NamedTuple):
    samples: int = 0
    has_ended: bool = False
    # The dataset's own state after those samples, if it has one. Before the first sample and after
    # the end, it is the state that one epoch leaves to the next.
    snapshot: bytes | None = None
    # The checksum of the first sample, which a stream that is skipped ahead must give again.
    first: int | None = None


class Position(NamedTuple):
    lanes: tuple[Lane, ...]
    # Those of the global generators, from which the dataset may draw its order.
    seeds: tuple[int, ...]
    # The lane that gave the last batch. In order, those after it come first.
    last: int = -1
    # The batches that were repeated after the stream's end.
    repeats: int = 0

    @classmethod
    def start(cls, lanes: int, seeds: tuple[int, ...] = ()) -> "Position":
        return cls((Lane(),) * lanes, seeds)

    @property
    def is_start(self) -> bool:
        return self.last < 0 and not any(lane.snapshot for lane in self.lanes)

    def carried_over(self) -> "Position":
        """The start of the next epoch, if this is an end."""
        return Position(tuple(Lane(snapshot=lane.snapshot) for lane in self.lanes), self.seeds)

    def after(self, number: int, lane: Lane) -> "Position":
        lanes = *self.lanes[:number], lane, *self.lanes[number + 1 :]
        return Position(lanes, self.seeds, number)

    def as_lists(self) -> list[Any]:
        """Distributed checkpoints take a `dict` apart, and then want the same keys at loading."""
        lanes = [
            [samples, has_ended, snapshot and base64.b64encode(snapshot).decode(), first]
            for samples, has_ended, snapshot, first in self.lanes
        ]
        return [lanes, list(self.seeds), self.last, self.repeats]

    @classmethod
    def from_lists(cls, saved: Any) -> "Position":
        lanes, (of_python, of_torch, of_numpy), last, repeats = saved
        found = tuple(
            Lane(_count(samples), bool(ended), snapshot and base64.b64decode(snapshot), first)
            for samples, ended, snapshot, first in lanes
        )
        seeds = _count(of_python), _count(of_torch), _count(of_numpy)
        return cls(found, seeds, operator.index(last), _count(repeats))


def _count(saved: Any) -> int:
    if operator.index(saved) < 0:
        raise ValueError(f"it has the count {saved}")
    return int(saved)
