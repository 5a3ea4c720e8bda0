"""The loader's way to its store. All that it keeps there can be written again."""

import copy
from collections.abc import Callable
from typing import TypeVar

import rankstore
from rankstore import _native
from rankstore._native import Url

from .._attempt import on_attempts_server

_Result = TypeVar("_Result")


def _copied(store: rankstore.Store) -> rankstore.Store | None:
    try:
        return copy.copy(store)
    except TypeError:
        return None


class StoreAccess:
    def __init__(self, store: rankstore.Store) -> None:
        url = Url(store.url)
        # A closed handle cannot be copied. The copy connects only if it is used.
        self._spare = _copied(store)
        # A generation's store is more than its URL: it ends with the generation.
        if self._spare is not None and (server := on_attempts_server(store.url)):
            store = rankstore.open(str(server), store.timeout)
            self._spare = _copied(store)
        self._store, self.url, self.timeout = store, store.url, store.timeout
        # How often the store has been found empty.
        self.resets = 0
        # A server that a rank hosts, and a file that counts its ranks, go with their handles.
        is_hosted = _native.hosted_port(store) is not None
        self._outlives_handle = not (is_hosted or url.options.keys() & {"rank", "world_size"})

    def call(self, use: Callable[[rankstore.Store], _Result]) -> _Result:
        """Repeats the call on a new handle if the store has come back empty."""
        store = self._store
        try:
            return use(store)
        except rankstore.StoreResetError:
            if self._spare is None:
                raise
            if self._store is store:
                self._store = copy.copy(self._spare)
                self.resets += 1
        return use(self._store)

    def visit(self) -> rankstore.Store | None:
        """A handle to tidy up with, after the program has closed its own."""
        return copy.copy(self._spare) if self._outlives_handle else None
