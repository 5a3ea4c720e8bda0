"""Finds out whether another rank's stream goes on. Only a rank whose own has ended asks."""

import json

from ..passes import Settings
from ..peers import Peers
from ..reports import PROGRESS


class Lengths:
    def __init__(self, settings: Settings, peers: Peers, number: int, digest: str) -> None:
        self._settings, self._peers, self._number, self._digest = settings, peers, number, digest
        # The most batches that a stream is known to have, with its rank.
        self._longest = 0, settings.rank
        self._ended = {settings.rank}

    def tell(self, batches: int, has_ended: bool) -> None:
        if reports := self._peers.reports:
            report = json.dumps([self._digest, batches, has_ended])
            reports.send(self._number, PROGRESS, report, waits=False)

    def longer_than(self, steps: int) -> int | None:
        """Waits for a rank whose stream has more batches, or until all have ended."""
        own = self._settings

        def late() -> list[int]:
            if self._longest[0] > steps:
                return []
            return [rank for rank in range(own.world_size) if rank not in self._ended]

        def take(rank: int, report: bytes) -> None:
            digest, batches, has_ended = json.loads(report)
            # Another digest is that of a look at another epoch.
            if digest == self._digest:
                self._longest = max(self._longest, (batches, rank))
                if has_ended:
                    self._ended.add(rank)

        if late():
            reports = self._peers.met(self._digest, to_save=False)
            complaint = (
                f"the loader {own.name!r} cannot tell whether its epoch is over: the stream of "
                f"rank {own.rank} has ended, it has asked for batch {steps + 1}"
            )
            reports.flush()
            reports.collect(self._number, late, take, complaint)
        return self._longest[1] if self._longest[0] > steps else None
