"""The ranks meet once, to compare their loaders and to get an id for the run.

A look at one batch must need no other rank, so they meet only when one asks for its second batch,
or for the others' reports. That rank calls the others, which may be long at their first step.

Where several processes may have one rank, nobody knows how many will come. They take the id from
the process group's store, which is new for each run, and wait for no one.
"""

import contextlib
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import rankstore

from .._runs import remove_earlier_runs
from .access import StoreAccess
from .agreement import first_of_the_run

# How soon the thread that waits for a call notices that it is not needed, in seconds.
_LOOK = 1.0
# This mark follows the digest in the call of a rank that needs the others' reports.
_TO_SAVE = " save"

# Of a process's loaders with one store, name and rank, only the one that was last in use answers.
_latest = weakref.WeakValueDictionary[tuple[str, str, int], "Meeting"]()
# How many of them have trained, so that replicas, which make the same loaders, name each alike.
_trained = Counter[tuple[str, str, int]]()


class Meeting:
    """A loader that keeps keys gives `on_met`, which gets the prefix for those of this run, and
    whether each rank is known to be one process."""

    def __init__(
        self,
        access: StoreAccess,
        name: str,
        rank: int,
        size: int,
        has_replicas: bool,
        on_met: Callable[[str, bool], None] | None,
    ) -> None:
        self._access, self._name, self._rank, self._size = access, name, rank, size
        self._on_met, self._place = on_met, (access.url, name, rank)
        self._prefix = f"loader/v1/{quote(name, safe='')}/"
        self._has_replicas = has_replicas
        # The id, if it is known before the ranks meet.
        self._run: str | None = None
        self._digest, self._lock = "", threading.Lock()
        self._has_met = self._has_trained = self._is_cancelled = self.is_at_first_step = False
        self._disagreement: rankstore.DisagreementError | None = None
        self._listener: threading.Thread | None = None
        _latest[self._place] = self

    def expect(self, digest: str) -> None:
        """From now on, joins in the background if a rank with that digest calls."""
        self._digest, self.is_at_first_step, _latest[self._place] = digest, True, self
        if not (self._has_met or self._listener and self._listener.is_alive()):
            self._find_run()
            self._listener = threading.Thread(
                target=self._listen, name="rankstore-loader", daemon=True
            )
            self._listener.start()

    def attend(self, digest: str, to_save: bool) -> None:
        """Waits until the ranks have met."""
        with self._lock:
            error, self._disagreement = self._disagreement, None
            if error is not None:
                raise error
            if not self._has_met:
                self._digest = digest
                self._find_run()
                self._access.call(partial(self._call_and_join, digest + _TO_SAVE * to_save))

    def begin(self, digest: str) -> None:
        """This rank trains with the loader, which it may so far only have looked at."""
        self.attend(digest, to_save=False)
        if not self._has_trained:
            self._has_trained = True
            _trained[self._place] += 1

    def cancel(self) -> None:
        self._is_cancelled = True

    def _find_run(self) -> None:
        if self._has_replicas and self._run is None:
            self._run = first_of_the_run("id", secrets.token_hex(8))

    @property
    def _call_key(self) -> str:
        return f"{self._open_prefix if self._run else self._prefix}call"

    @property
    def _open_prefix(self) -> str:
        return f"{self._prefix}{self._run}/{_trained[self._place]}/"

    @property
    def _is_expected(self) -> bool:
        return not (self._has_met or self._is_cancelled) and _latest.get(self._place) is self

    def _is_meant_by(self, call: bytes) -> bool:
        """After a look, this rank may train with another loader. But it may have trained on one
        batch, which the caller is about to save."""
        is_to_train = call == self._digest.encode() and self.is_at_first_step
        return is_to_train or call == (self._digest + _TO_SAVE).encode()

    def _listen(self) -> None:
        while self._is_expected:
            try:
                call = self._access.call(lambda store: store.get(self._call_key, _LOOK))
                with self._lock:
                    if self._is_expected and self._is_meant_by(call):
                        self._answer()
                        return
            except (rankstore.ClosedError, rankstore.AbortedError):
                return
            except rankstore.StoreTimeoutError:
                continue
            except rankstore.StoreError:
                # `attend` reports the error, if it lasts.
                pass
            time.sleep(_LOOK)

    def _answer(self) -> None:
        try:
            self._access.call(self._join)
        except rankstore.DisagreementError as error:
            self._disagreement = error

    def _call_and_join(self, call: str, store: rankstore.Store) -> None:
        store.set(self._call_key, call)
        self._join(store)

    def _join(self, store: rankstore.Store) -> None:
        if self._run:
            prefix = self._open_prefix
            if self._rank == 0 and not _trained[self._place]:
                remove_earlier_runs(store, self._prefix, [self._run])
        else:
            prefix = f"{self._prefix}{self._gather(store)}/"
        self._has_met = True
        if self._on_met:
            self._on_met(prefix, not self._run)

    def _gather(self, store: rankstore.Store) -> str:
        try:
            group = rankstore.Group(store, f"loader-{self._name}", self._rank, self._size)
        except rankstore.StoreError as error:
            if error.missing_ranks or isinstance(error, rankstore.DisagreementError):
                with contextlib.suppress(rankstore.StoreError):
                    store.delete_key(self._call_key)
            raise
        if self._rank == 0:
            # No rank calls once it has joined.
            store.delete_key(self._call_key)
            if self._on_met:
                remove_earlier_runs(store, self._prefix, [group.id])
        digests = group.all_gather(self._digest)
        group.close()
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise disagreement(self._name, (0, digests[0].decode()), (rank, digest.decode()))
        return group.id


def disagreement(
    name: str, one: tuple[int, str], other: tuple[int, str]
) -> rankstore.DisagreementError:
    """It is given two ranks with their digests, in which a sampler's order follows a dash."""
    who = f"ranks {one[0]} and {other[0]}"
    if one[0] == other[0]:
        who = f"two processes of rank {one[0]}"
    cause = "give all ranks the same dataset, arguments, epoch and loaded state"
    if one[1].partition("-")[0] == other[1].partition("-")[0]:
        cause = (
            "their samplers give different orders. A sampler must give the order of the whole job, "
            "so give it the same seed and weights on all ranks, and do not split it by rank"
        )
    return rankstore.DisagreementError(f"{who} differ in the loader {name!r}: {cause}")
