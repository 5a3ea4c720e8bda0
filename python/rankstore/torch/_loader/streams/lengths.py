"""Finds out whether another rank's stream goes on. Only a rank whose own has ended asks."""

import json

from ..passes import Settings
from ..peers import Peers
from ..reports import PROGRESS
from .position import Position


class Lengths:
    def __init__(self, settings: Settings, peers: Peers, number: int, digest: str) -> None:
        self._settings, self._peers, self._number, self._digest = settings, peers, number, digest
        # The most batches that a stream is known to have, with its rank.
        self._longest = 0, settings.rank
        # Where each rank whose stream has ended begins the next epoch.
        self._ended: dict[int, Position] = {}

    @property
    def next_starts(self) -> list[Position]:
        return [self._ended[rank] for rank in range(self._settings.world_size)]

    def tell(self, batches: int, next_start: Position | None = None) -> None:
        if next_start:
            self._ended[self._settings.rank] = next_start
        if reports := self._peers.reports:
            report = json.dumps([self._digest, batches, next_start and next_start.as_lists()])
            reports.send(self._number, PROGRESS, report, waits=False)

    def longer_than(self, steps: int) -> int | None:
        """Waits for a rank whose stream has more batches, or until all have ended."""
        own = self._settings

        def late() -> list[int]:
            if self._longest[0] > steps:
                return []
            return [rank for rank in range(own.world_size) if rank not in self._ended]

        def take(rank: int, report: bytes) -> None:
            digest, batches, next_start = json.loads(report)
            # Another digest is that of a look at another epoch.
            if digest == self._digest:
                self._longest = max(self._longest, (batches, rank))
                if next_start:
                    self._ended[rank] = Position.from_lists(next_start)

        if late():
            reports = self._peers.met(self._digest, to_save=False)
            complaint = (
                f"the loader {own.name!r} cannot tell whether its epoch is over: the stream of "
                f"rank {own.rank} has ended, it has asked for batch {steps + 1}"
            )
            reports.flush()
            reports.collect(self._number, late, take, complaint)
        return self._longest[1] if self._longest[0] > steps else None
