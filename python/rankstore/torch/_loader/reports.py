"""Tells the other ranks which batches this one has yielded, and learns the same of them.

A rank has one key for each pass. The last rank to leave a pass deletes the keys of all.
"""

import contextlib
import json
import logging
import threading
import time
from functools import partial

import rankstore

from .access import StoreAccess
from .meeting import disagreement
from .plan import Pass, Progress

_log = logging.getLogger("rankstore")
# How long a step waits for its report. A store that is away must not stop the training.
_PATIENCE = 1.0
# How long a loader that ends waits for the removal of its keys.
_PATIENCE_AT_END = 2.0
# How often a rank that takes no steps looks whether the store still has its report, in seconds.
_LOOK = 1.0


class Reports:
    """A thread does the writing, from `start` until `close`."""

    def __init__(self, access: StoreAccess, name: str, rank: int, size: int) -> None:
        self._access, self._name, self._rank, self._size = access, name, rank, size
        self._prefix, self._writer = "", threading.Thread()
        self._changed = threading.Condition()
        # By the number of the pass: this rank's reports, and those that the store is known to have.
        self._own: dict[int, str] = {}
        self._stored: dict[int, str] = {}
        # The passes below `_left` have been left, and those below `_leaving` are to be.
        self._left = self._leaving = self._resets = 0
        # The latest pass in which this rank has trained.
        self._begun = -1
        self._is_closed = self._is_behind = False

    def start(self, prefix: str) -> None:
        self._prefix = prefix
        self._writer = threading.Thread(target=self._write, name="rankstore-loader", daemon=True)
        self._writer.start()

    def send(self, current: Pass) -> None:
        report = json.dumps([current.digest, vars(current.progress)])
        with self._changed:
            self._own[current.number] = report
            self._flush()

    def begin(self, number: int) -> None:
        """This rank trains in that pass, and so will save none before it."""
        with self._changed:
            self._begun, self._leaving = number, max(self._leaving, number)
            self._changed.notify_all()

    def leave(self) -> None:
        """This rank will not save the pass that it has last begun."""
        with self._changed:
            self._leaving = self._begun + 1
            self._flush()

    def close(self) -> None:
        # In a forked child the thread is not alive, and the keys are the parent's.
        if self._writer.is_alive():
            with self._changed:
                # A look at the next pass has left a report too.
                self._leaving, self._is_closed = self._begun + 2, True
                self._changed.notify_all()
            if self._writer is not threading.current_thread():
                self._writer.join(_PATIENCE_AT_END)

    def _is_idle(self) -> bool:
        return self._own == self._stored and self._left == self._leaving

    def _flush(self) -> None:
        self._changed.notify_all()
        if self._writer.is_alive() and not self._is_behind:
            self._is_behind = not self._changed.wait_for(self._is_idle, _PATIENCE)

    def _key(self, number: int, rank: int | str) -> str:
        return f"{self._prefix}{number}/{rank}"

    def _write(self) -> None:
        has_warned = False
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or not self._is_idle(), _LOOK)
                is_last = self._is_closed
            try:
                self._access.call(self._catch_up)
                has_warned = False
            except rankstore.ClosedError:
                return self._tidy_up()
            except rankstore.AbortedError:
                return
            except rankstore.StoreError as error:
                if not (has_warned or is_last):
                    _log.warning(
                        "the loader %r goes on, but cannot be saved: %s", self._name, error
                    )
                has_warned = True
                if not is_last:
                    time.sleep(_PATIENCE)
            if is_last:
                return

    def _tidy_up(self) -> None:
        """The program has closed the store, so this rank saves no more."""
        with self._changed:
            self._leaving = self._begun + 2
        if store := self._access.visit():
            with contextlib.suppress(rankstore.StoreError), store:
                self._catch_up(store)

    def _catch_up(self, store: rankstore.Store) -> None:
        """Makes the store hold what it should. With nothing to write, it still sees a reset."""
        with self._changed:
            if self._resets != self._access.resets:
                # A slower rank may yet save the last pass that this one has left.
                self._resets, self._stored = self._access.resets, {}
                self._left = min([self._left, *self._own])
            own, leaving, is_idle = dict(self._own), self._leaving, self._is_idle()
        if is_idle:
            store.check([self._key(self._left, self._rank)])
        for number, report in own.items():
            if self._stored.get(number) != report:
                store.set(self._key(number, self._rank), report)
        for number in range(self._left, leaving):
            self._leave(store, number)
        with self._changed:
            for number in [number for number in own if number < self._left - 1]:
                del own[number], self._own[number]
            self._stored = own
            self._is_behind &= not self._is_idle()
            self._changed.notify_all()

    def _leave(self, store: rankstore.Store, number: int) -> None:
        try:
            count = store.add(self._key(number, "left"), 1)
        except rankstore.StoreError as error:
            # To be counted twice would delete reports that another rank needs.
            self._left = number + error.outcome_unknown
            raise
        self._left = number + 1
        if count == self._size:
            # After a reset, only some ranks may have left the pass before again.
            for done in number, number - 1:
                if store.delete_key(self._key(done, "left")):
                    for rank in range(self._size):
                        store.delete_key(self._key(done, rank))

    def collect(self, current: Pass) -> list[Progress]:
        """Each rank's progress when it had yielded as many batches as this one has."""
        count, found = current.progress.count, {self._rank: current.progress}
        deadline, pause = time.monotonic() + self._access.timeout, 0.001
        while late := [rank for rank in range(self._size) if rank not in found]:
            for rank, report in self._access.call(
                partial(self._read, current.number, late)
            ).items():
                digest, fields = json.loads(report)
                progress = Progress(**fields)
                if digest == current.digest and progress.count >= count:
                    found[rank] = progress.rewound_to(count)
                # One batch may have been a look at another epoch.
                elif digest != current.digest and progress.count > 1:
                    raise disagreement(self._name, rank, self._rank)
            if missing := [rank for rank in late if rank not in found]:
                if time.monotonic() > deadline:
                    raise self._timeout(missing, count)
                time.sleep(pause)
                pause = min(2 * pause, 0.1)
        return [found[rank] for rank in range(self._size)]

    def _read(self, number: int, ranks: list[int], store: rankstore.Store) -> dict[int, bytes]:
        keys = [self._key(number, rank) for rank in ranks]
        try:
            return dict(zip(ranks, store.multi_get(keys), strict=True))
        except rankstore.StoreTimeoutError as error:
            absent = set(error.missing_keys)
            error.missing_ranks = [r for r, key in zip(ranks, keys, strict=True) if key in absent]
            raise

    def _timeout(self, missing: list[int], count: int) -> rankstore.StoreTimeoutError:
        error = rankstore.StoreTimeoutError(
            f"cannot save the loader {self._name!r}: rank {self._rank} has taken {count} batches, "
            f"and after {self._access.timeout:g}s the ranks {missing} have taken fewer"
        )
        error.missing_ranks = missing
        return error
