"""Tells the other ranks which batches this one has yielded, and learns the same of them.

A rank has one key for each pass and topic. The last rank to leave a pass deletes the keys of all.
Replicas cannot tell which of them is the last, so they delete those of a pass long past.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import rankstore

from .access import StoreAccess
from .meeting import disagreement

_Found = TypeVar("_Found")

_log = logging.getLogger("rankstore")
# How long a step waits for its report. A store that is away must not stop the training.
_PATIENCE = 1.0
# How long a loader that ends waits for the removal of its keys.
_PATIENCE_AT_END = 2.0
# How often a rank that takes no steps looks whether the store still has its report, in seconds.
_LOOK = 1.0
# For how many passes replicas keep their keys.
_PASSES_KEPT = 16

# A rank writes the first topic at each step, and the second when it is asked for a step.
PROGRESS, ANSWER = "", ".answer"


class Reports:
    """A thread does the writing, from `start` until `close`."""

    def __init__(
        self, access: StoreAccess, name: str, rank: int, size: int, topics: tuple[str, ...]
    ) -> None:
        self._access, self._name, self._rank, self._size = access, name, rank, size
        self._topics, self._counts_ranks = topics, True
        self._prefix, self._writer = "", threading.Thread()
        self._changed = threading.Condition()
        # By pass and topic: this rank's reports, and those that the store is known to have.
        self._own: dict[tuple[int, str], str] = {}
        self._stored: dict[tuple[int, str], str] = {}
        # By pass: what gives this rank's answer for a step, once it has taken that.
        self._answerers: dict[int, Callable[[int], str | None]] = {}
        self._answered_at = 0.0
        # The pass and the digest that are still to be compared, and what a comparison has found.
        self._uncompared: tuple[int, str] | None = None
        self._disagreement: rankstore.DisagreementError | None = None
        # The passes below `_left` have been left, and those below `_leaving` are to be.
        self._left = self._leaving = self._resets = 0
        # The latest pass in which this rank has trained.
        self._begun = -1
        self._is_closed = self._is_behind = False

    def start(self, prefix: str, counts_ranks: bool) -> None:
        self._prefix, self._counts_ranks = prefix, counts_ranks
        self._writer = threading.Thread(target=self._write, name="rankstore-loader", daemon=True)
        self._writer.start()

    def send(self, number: int, topic: str, report: str, *, waits: bool = True) -> None:
        with self._changed:
            self._own[number, topic] = report
            self._changed.notify_all()
            if waits:
                self.flush()

    def answer_with(self, number: int, answerer: Callable[[int], str | None]) -> None:
        with self._changed:
            self._answerers[number] = answerer

    def compare(self, number: int, digest: str) -> None:
        """Compares the digest with that of the first rank to begin this pass."""
        with self._changed:
            self._uncompared = number, digest
            self.flush()
        self.check()

    def check(self) -> None:
        """Raises what a comparison has found, which is late if the store was away."""
        if self._disagreement:
            error, self._disagreement = self._disagreement, None
            raise error

    def begin(self, number: int) -> None:
        """This rank trains in that pass, and so will save none before it."""
        with self._changed:
            self._begun, self._leaving = number, max(self._leaving, number)
            self._changed.notify_all()

    def leave(self) -> None:
        """This rank will not save the pass that it has last begun."""
        with self._changed:
            self._leaving = self._begun + 1
            self.flush()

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
        return self._own == self._stored and self._left == self._leaving and not self._uncompared

    def flush(self) -> None:
        with self._changed:
            self._changed.notify_all()
            if self._writer.is_alive() and not self._is_behind:
                self._is_behind = not self._changed.wait_for(self._is_idle, _PATIENCE)

    def _key(self, number: int, rank: int | str, topic: str = PROGRESS) -> str:
        return f"{self._prefix}{number}/{rank}{topic}"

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
        self._answer(store)
        with self._changed:
            if self._resets != self._access.resets:
                # A slower rank may yet save the last pass that this one has left.
                self._resets, self._stored = self._access.resets, {}
                self._left = min([self._left, *(number for number, _ in self._own)])
            own, leaving, is_idle = dict(self._own), self._leaving, self._is_idle()
            uncompared = self._uncompared
        if is_idle:
            store.check([self._key(self._left, self._rank)])
        if uncompared:
            self._compare(store, *uncompared)
        for (number, topic), report in own.items():
            if self._stored.get((number, topic)) != report:
                store.set(self._key(number, self._rank, topic), report)
        for number in range(self._left, leaving):
            self._leave(store, number)
        with self._changed:
            for number, topic in [key for key in own if key[0] < self._left - 1]:
                del own[number, topic], self._own[number, topic]
                self._answerers.pop(number, None)
            self._stored = own
            if self._uncompared is uncompared:
                self._uncompared = None
            self._is_behind &= not self._is_idle()
            self._changed.notify_all()

    def _answer(self, store: rankstore.Store) -> None:
        if time.monotonic() < self._answered_at + _LOOK / 2:
            return
        with self._changed:
            self._answered_at, answerers = time.monotonic(), dict(self._answerers)
        for number, answerer in answerers.items():
            step = store.try_get(self._key(number, "asked"))
            if step and (answer := answerer(int(step))):
                self.send(number, ANSWER, answer, waits=False)

    def _compare(self, store: rankstore.Store, number: int, digest: str) -> None:
        first = store.compare_set(self._key(number, "digest"), "", f"{self._rank} {digest}")
        rank, _, other = (first or b"").decode().partition(" ")
        if other != digest:
            self._disagreement = disagreement(self._name, (int(rank), other), (self._rank, digest))

    def _delete(self, store: rankstore.Store, number: int, ranks: Iterable[int]) -> None:
        keys = [self._key(number, rank, topic) for rank in ranks for topic in self._topics]
        for key in *keys, self._key(number, "digest"), self._key(number, "asked"):
            store.delete_key(key)

    def _leave(self, store: rankstore.Store, number: int) -> None:
        if not self._counts_ranks:
            if number >= _PASSES_KEPT:
                self._delete(store, number - _PASSES_KEPT, [self._rank])
            self._left = number + 1
            return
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
                    self._delete(store, done, range(self._size))

    def cannot_save(self, count: int) -> str:
        return f"cannot save the loader {self._name!r}: rank {self._rank} has taken {count} batches"

    def gather(
        self,
        number: int,
        count: int,
        own: _Found,
        read: Callable[[int, bytes], _Found | None],
        *,
        asks: bool,
    ) -> list[_Found]:
        """Where each rank was after `count` batches. `read` gives `None` for one that is behind."""
        found = {self._rank: own}

        def late() -> list[int]:
            return [rank for rank in range(self._size) if rank not in found]

        def take(rank: int, report: bytes) -> None:
            if (place := read(rank, report)) is not None:
                found[rank] = place

        self.collect(number, late, take, self.cannot_save(count), count if asks else None)
        return [found[rank] for rank in range(self._size)]

    def collect(
        self,
        number: int,
        late: Callable[[], list[int]],
        take: Callable[[int, bytes], None],
        complaint: str,
        step: int | None = None,
    ) -> None:
        """Gives `take` the progress of the ranks that `late` lists, until it lists none.

        With a step, it gets their answers in place of that.
        """
        deadline, pause = time.monotonic() + self._access.timeout, 0.001
        while ranks := late():
            try:
                found = self._access.call(partial(self._read, number, ranks, step))
            except rankstore.StoreTimeoutError as error:
                if error.missing_ranks:
                    raise self._timeout(complaint, list(error.missing_ranks)) from None
                raise
            for rank, report in found:
                take(rank, report)
            if ranks := late():
                if time.monotonic() > deadline:
                    raise self._timeout(complaint, ranks)
                time.sleep(pause)
                pause = min(2 * pause, 0.1)

    def _read(
        self, number: int, ranks: list[int], step: int | None, store: rankstore.Store
    ) -> Iterable[tuple[int, bytes]]:
        if step is not None:
            store.set(self._key(number, "asked"), str(step))
        keys = [self._key(number, rank, PROGRESS if step is None else ANSWER) for rank in ranks]
        try:
            return zip(ranks, store.multi_get(keys), strict=True)
        except rankstore.StoreTimeoutError as error:
            absent = set(error.missing_keys)
            error.missing_ranks = [r for r, key in zip(ranks, keys, strict=True) if key in absent]
            raise

    def _timeout(self, complaint: str, missing: list[int]) -> rankstore.StoreTimeoutError:
        error = rankstore.StoreTimeoutError(
            f"{complaint}, and after {self._access.timeout:g}s the ranks {missing} have taken fewer"
        )
        error.missing_ranks = missing
        return error
