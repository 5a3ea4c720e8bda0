"""Tells the other ranks which batches this one has yielded, and learns the same of them."""

import copy
import json
import logging
import threading
import time

import rankstore

from .plan import Progress

_log = logging.getLogger("rankstore")
# How long a step waits for its report. A store that is away must not stop the training.
_PATIENCE = 1.0


class Reports:
    """Each rank has one key, with its progress in its last two plans. Plans are numbered."""

    def __init__(self, store: rankstore.Store, name: str, run: str, rank: int, size: int) -> None:
        self._store, self._name, self._run, self._rank = store, name, run, rank
        self._keys = [f"loader/v1/{name}/{rank}" for rank in range(size)]
        self._own: dict[int, tuple[str, Progress]] = {}
        self._latest, self._lock = "", threading.Lock()
        self._is_due = self._is_writing = False

    def send(self, plan: int, digest: str, progress: Progress) -> None:
        self._own[plan] = digest, progress
        self._own = {number: entry for number, entry in self._own.items() if number >= plan - 1}
        self._latest = json.dumps([self._run, self._own], default=vars)
        self._publish()

    def _publish(self) -> None:
        with self._lock:
            self._is_due, was_writing, self._is_writing = True, self._is_writing, True
        if not was_writing:
            writer = threading.Thread(target=self._write, name="rankstore-loader", daemon=True)
            writer.start()
            writer.join(_PATIENCE)

    def _take_due(self) -> bool:
        with self._lock:
            self._is_writing, self._is_due = self._is_due, False
            return self._is_writing

    def _write(self) -> None:
        has_warned = False
        while self._take_due():
            try:
                self._store.set(self._keys[self._rank], self._latest)
                continue
            except rankstore.StoreResetError:
                self._reopen()
            except rankstore.ClosedError:
                continue
            except rankstore.StoreError as error:
                if not has_warned:
                    _log.warning(
                        "the loader %r goes on, but cannot be saved: %s", self._name, error
                    )
                has_warned = True
                time.sleep(_PATIENCE)
            # Another rank may save while this one takes no further step.
            self._is_due = True

    def _reopen(self) -> None:
        """A store that came back empty will do, since a report is whole in itself."""
        self._store = copy.copy(self._store)

    def _read(self, ranks: list[int]) -> list[bytes]:
        keys = [self._keys[rank] for rank in ranks]
        try:
            return self._store.multi_get(keys)
        except rankstore.StoreResetError:
            self._reopen()
            self._publish()
            return self._store.multi_get(keys)

    def collect(self, plan: int, digest: str, own: Progress, steps: int) -> list[Progress]:
        """Each rank's progress when it had yielded as many batches as this one has."""
        found = {self._rank: own}
        deadline, pause = time.monotonic() + self._store.timeout, 0.001
        while late := [rank for rank in range(len(self._keys)) if rank not in found]:
            reports = self._read(late)
            for rank, (run, plans) in zip(late, map(json.loads, reports), strict=True):
                if run != self._run:
                    continue
                if str(plan) in plans:
                    their_digest, fields = plans[str(plan)]
                    if their_digest != digest:
                        raise disagreement(self._name, rank, self._rank)
                    if (progress := Progress(**fields)).count >= own.count:
                        found[rank] = progress.rewound_to(own.count)
                elif max(map(int, plans)) > plan:
                    found[rank] = Progress(top=steps)
            if missing := [rank for rank in late if rank not in found]:
                if time.monotonic() > deadline:
                    raise self._timeout(missing, own.count)
                time.sleep(pause)
                pause = min(2 * pause, 0.1)
        return [found[rank] for rank in range(len(self._keys))]

    def _timeout(self, missing: list[int], count: int) -> rankstore.StoreTimeoutError:
        error = rankstore.StoreTimeoutError(
            f"cannot save the loader {self._name!r}: rank {self._rank} has taken {count} batches, "
            f"and after {self._store.timeout:g}s the ranks {missing} have taken fewer"
        )
        error.missing_ranks = missing
        return error


def disagreement(name: str, rank: int, other: int) -> rankstore.DisagreementError:
    return rankstore.DisagreementError(
        f"ranks {rank} and {other} differ in the loader {name!r}: give all ranks the same "
        "dataset, arguments, epoch and loaded state"
    )
