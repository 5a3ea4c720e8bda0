"""An agent's list of its workers' lazy imports, which node 0 passes on to the spares."""

import contextlib
import os
import tempfile
import threading
import time

import rankstore
from _rankstore_probe.imports import CUT, parse
from rankstore._native import Url

# It starts as the keys of attempts do, and so is deleted with them.
_KEY = "attempt-imports"
_LOOK_INTERVAL = 1.0
# A spare asks ever less often, and node 0 writes again in case the store has lost its data.
_RAREST = 60.0
_STORE_TIMEOUT = 2.0


class LazyImports:
    def __init__(self, url: Url) -> None:
        """`url` is that of the job's own keys."""
        self._url, (self._file, name) = str(url), tempfile.mkstemp()
        os.unlink(name)
        # Workers open it by this path, and nothing is left behind if the agent is killed.
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        # This node's number in the attempt that runs.
        self.node: int | None = None
        self._store: rankstore.Store | None = None
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._share, name="rankstore-imports", daemon=True)
        self._thread.start()

    def touch(self) -> None:
        os.utime(self._file)

    def last_use(self) -> float:
        return os.stat(self._file).st_mtime

    def _read(self) -> dict[str, set[str]]:
        return parse(os.pread(self._file, os.stat(self._file).st_size, 0))

    def _share(self) -> None:
        sent, due, pause = b"", 0.0, _LOOK_INTERVAL
        while not self._is_done.wait(_LOOK_INTERVAL):
            is_due = time.monotonic() >= due
            try:
                if self.node == 0 and ((text := _lines(self._read())) != sent or is_due):
                    self._open().set(_KEY, text)
                    sent, due = text, time.monotonic() + _RAREST
                elif self.node is None and is_due:
                    pause = _LOOK_INTERVAL if self._fetch() else min(1.2 * pause, _RAREST)
                    due = time.monotonic() + pause
            except rankstore.StoreError:
                # Without the list, a spare's standby is only slower.
                self._close_store()
        self._close_store()

    def _fetch(self) -> bool:
        """Says whether there was news."""
        store, own = self._open(), self._read()
        theirs = parse(store.get(_KEY)) if store.check([_KEY]) else {}
        news = {name: its for name, its in theirs.items() if name not in own or its - own[name]}
        if news:
            used = os.stat(self._file)
            with open(self.path, "ab", buffering=0) as file:
                file.write(_lines(news))
            # No worker of this node is importing, so its standbys need not wait.
            os.utime(self._file, ns=(used.st_atime_ns, used.st_mtime_ns))
        return bool(news)

    def _open(self) -> rankstore.Store:
        self._store = self._store or rankstore.open(self._url, _STORE_TIMEOUT)
        return self._store

    def _close_store(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            with contextlib.suppress(rankstore.StoreError):
                store.close()

    def close(self) -> None:
        self._is_done.set()
        self._thread.join()
        os.close(self._file)


def _lines(modules: dict[str, set[str]]) -> bytes:
    kept = (name for name in modules if not name.startswith(CUT))
    return os.fsencode("".join(" ".join([name, *sorted(modules[name])]) + "\n" for name in kept))
