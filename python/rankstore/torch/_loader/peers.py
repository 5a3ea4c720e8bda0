"""What a loader has to do with the other ranks. A lone one needs no store."""

import weakref
from collections.abc import Callable

import rankstore

from .access import StoreAccess
from .meeting import Meeting
from .reports import Reports


class Peers:
    def __init__(self) -> None:
        self.meeting: Meeting | None = None
        self.reports: Reports | None = None
        self._compares = False

    def connect(
        self,
        loader: object,
        store: rankstore.Store,
        place: tuple[str, int, int],
        *,
        has_replicas: bool,
        compares: bool,
        topics: tuple[str, ...],
    ) -> None:
        """`compares` says that the ranks can come to differ after they have met."""
        access, on_met = StoreAccess(store), None
        self._compares = compares or has_replicas
        if self._compares or topics:
            self.reports = Reports(access, *place, topics)
            weakref.finalize(loader, self.reports.close)
            on_met = self.reports.start
        self.meeting = Meeting(access, *place, has_replicas, on_met)
        weakref.finalize(loader, self.meeting.cancel)

    def begin(self, number: int, digest: str, report: Callable[[], None]) -> None:
        """This rank trains in that pass."""
        if self.reports:
            self.reports.begin(number)
        report()
        if self.meeting:
            self.meeting.begin(digest)
        if self.reports and self._compares:
            self.reports.compare(number, digest)

    def met(self, digest: str, to_save: bool) -> Reports:
        """Waits until the others' reports can be read."""
        assert self.meeting and self.reports
        self.meeting.attend(digest, to_save)
        return self.reports
