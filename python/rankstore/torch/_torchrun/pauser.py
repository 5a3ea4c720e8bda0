"""Pauses an agent's workers while others may have their ranks, and kills those that cannot end."""

import math
import signal
import threading
import time
from collections.abc import Iterable

from rankstore import _native

from . import processes
from .settings import log

# A worker that the signal has woken shows as busy within this time.
_TIME_TO_REACT = 1.25


class Pauser:
    """It has a thread of its own, since the agent's may be waiting for the workers to stop."""

    def __init__(self, attempt: _native.Attempt, workers: Iterable[int]) -> None:
        self.is_pausing = False
        # From then on, workers that cannot end are killed.
        self._kills_from = math.inf
        self._attempt, self._workers = attempt, set(workers)
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rankstore-pauser", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._is_done.is_set():
            reason = self._attempt.hold()
            if reason is not None and not self.is_pausing:
                self.is_pausing = True
                processes.send(self._workers, signal.SIGSTOP)
                log.warning("the workers are paused: %s", reason)
            elif reason is None and self.is_pausing:
                processes.send(self._workers, signal.SIGCONT)
                self.is_pausing = False
                log.warning("the workers are resumed: their ranks are still theirs")
            if time.monotonic() > self._kills_from and self._attempt.is_deadlocked():
                self._kills_from = math.inf
                if processes.send(self._workers, signal.SIGKILL):
                    log.warning("the workers are killed: all are stopped, or wait in vain")
            self._is_done.wait(self._attempt.look_interval)

    def note_stopping(self) -> None:
        """A signal that asks paused workers to end would have to wake them, and they might save."""
        self._kills_from = time.monotonic() + _TIME_TO_REACT
        if self.is_pausing:
            log.warning("the paused workers are killed")
            processes.send(self._workers, signal.SIGKILL)

    def stop(self) -> None:
        self._is_done.set()
        self._thread.join()
        if self.is_pausing:
            processes.send(self._workers, signal.SIGKILL)
