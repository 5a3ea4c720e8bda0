"""Pauses an agent's workers for as long as other workers may have their ranks."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable
from pathlib import Path

from rankstore import _native

from .settings import log


def _processes_of(workers: set[int]) -> set[int]:
    """The workers that have not been reaped, with their descendants and their sessions."""
    children: dict[int, list[int]] = {}
    in_sessions = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, _, session = stat.read_bytes().rpartition(b")")[2].split()[:4]
            children.setdefault(int(parent), []).append(pid := int(stat.parent.name))
            if int(session) in workers:
                in_sessions.add((int(session), pid))

    def below(roots: Iterable[int]) -> set[int]:
        found = list(roots)
        for pid in found:
            found += children.get(pid, [])
        return set(found)

    # The id of a worker that has been reaped may be a stranger's by now.
    living = workers & below([os.getpid()])
    return below(living | {pid for session, pid in in_sessions if session in living})


class Pauser:
    """It has a thread of its own, since the agent's may be waiting for the workers to stop."""

    def __init__(self, attempt: _native.Attempt, workers: Iterable[int]) -> None:
        self.is_pausing = False
        self._attempt, self._workers = attempt, set(workers)
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rankstore-pauser", daemon=True)
        self._thread.start()

    def _send(self, number: signal.Signals) -> None:
        sent: set[int] = set()
        # A process that still runs can start another. One that was just resumed needs nothing.
        while unsent := _processes_of(self._workers) - sent:
            for pid in unsent:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            if number == signal.SIGCONT:
                return
            sent |= unsent

    def _watch(self) -> None:
        while not self._is_done.is_set():
            reason = self._attempt.hold()
            if reason is not None and not self.is_pausing:
                self.is_pausing = True
                self._send(signal.SIGSTOP)
                log.warning("the workers are paused: %s", reason)
            elif reason is None and self.is_pausing:
                self._send(signal.SIGCONT)
                self.is_pausing = False
                log.warning("the workers are resumed: their ranks are still theirs")
            self._is_done.wait(self._attempt.look_interval)

    def kill_if_paused(self) -> None:
        """A signal that asks them to end would have to wake them, and they might then save."""
        if self.is_pausing:
            log.warning("the paused workers are killed")
            self._send(signal.SIGKILL)

    def stop(self) -> None:
        self._is_done.set()
        self._thread.join()
        if self.is_pausing:
            self._send(signal.SIGKILL)
