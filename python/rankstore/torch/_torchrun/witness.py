"""Finds out how an attempt's workers on this node have ended, with their probes' help."""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from _rankstore_probe import VARIABLE
from rankstore import _native

from . import processes
from .settings import log

# A worker that holds the GIL, or is stopped, does not answer.
_TIME_TO_ANSWER = 0.5
# A worker that has begun to exit has closed its connections, so its peers may end before it does.
_TIME_TO_EXIT = 5.0
_LONGEST_ANSWER = 1 << 18


def _as_utf8(text: str) -> str:
    """A file's name in a message may have bytes that are no text."""
    return text.encode(errors="backslashreplace").decode()


@dataclass
class End:
    """A worker that has failed, or may be why others have. The defaults mean just a failure."""

    rank: int | None = None
    exit_code: int | None = None
    signal: str | None = None
    exceptions: list[str] = field(default_factory=list)
    is_stopped: bool = False
    has_left_group: bool = False
    place: str | None = None
    age: float = 0


@dataclass
class Worker:
    rank: int
    pid: int
    # Gives its exit code, which is negative for a signal, or `None` while it runs.
    poll: Callable[[], int | None]
    # Where torch's `record` leaves an exception.
    error_file: str
    # What its probe has told, and since when by the monotonic clock.
    is_exiting: bool = False
    has_left_group: bool = False
    told_code: int | None = None
    exceptions: list[str] = field(default_factory=list)
    place: str | None = None
    since: float = float("inf")

    def listen(self, probe: socket.socket) -> None:
        # A probe that ends with a question unread gives a reset, and what it has told after that.
        probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        with contextlib.suppress(OSError, ValueError):
            while told := probe.recv(_LONGEST_ANSWER, socket.MSG_DONTWAIT):
                moment, self.is_exiting, self.has_left_group, *state = json.loads(told)
                self.told_code, self.exceptions, self.place = state
                if self.is_exiting or self.exceptions:
                    self.since = min(self.since, moment)

    def note_exit(self) -> None:
        """Waits for it, and leaves the reaping to torch, which looks only now and then."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            self.since = min(self.since, time.monotonic())

    def is_ending_unexplained(self) -> bool:
        is_exiting = self.is_exiting or processes.is_dying(self.pid)
        return is_exiting and self.told_code is None and self.poll() is None

    def _recorded(self) -> list[str]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return [str(json.loads(Path(self.error_file).read_bytes())["message"]["message"])]
        return []

    def end(self) -> End | None:
        code = self.poll()
        code = self.told_code if code is None else code
        if self.told_code not in (None, 1, code) and (code or 0) > 0:
            # The probe saw a `sys.exit` that the script has caught.
            self.exceptions = []
        end = End(self.rank, code, age=max(0.0, time.monotonic() - self.since))
        end.exceptions = [_as_utf8(text) for text in self.exceptions or self._recorded()]
        if code is None:
            end.is_stopped = processes.is_stopped(self.pid)
            end.place = self.place and _as_utf8(self.place)
            end.has_left_group = self.has_left_group
            if not (end.exceptions or end.is_stopped or end.place or end.has_left_group):
                return None
        elif code < 0:
            names = {known.value: known.name for known in signal.Signals}
            end.exit_code, end.signal = None, names.get(-code, f"signal {-code}")
        return end


def _ask(probes: Iterable[socket.socket]) -> None:
    """Waits until each has something to be read, or has gone."""
    deadline = time.monotonic() + _TIME_TO_ANSWER
    for probe in probes:
        with contextlib.suppress(OSError):
            probe.send(b"?", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    for probe in probes:
        answer = select.poll()
        answer.register(probe, select.POLLIN)
        answer.poll(max(0, deadline - time.monotonic()) * 1000)


class Witness:
    """For one attempt. Probes' connections wait in the socket's queue until they are needed."""

    def __init__(self, has_probes: bool = True) -> None:
        address = f"rankstore-{uuid.uuid4().hex}"
        # What makes a worker start its probe.
        self.variables: dict[str, str] = {}
        # Where the probes are asked about collectives.
        self.probes: _native.Probes | None = None
        self._workers: dict[int, Worker] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.setblocking(False)
        if not has_probes:
            return
        try:
            self.probes = _native.Probes(address)
            self._listener.bind(f"\0{address}")
            self._listener.listen(socket.SOMAXCONN)
            self.variables[VARIABLE] = f"{os.getpid()}:{address}"
        except OSError as error:
            log.warning("the workers run without their probes: %s", error)

    def watch(self, workers: Iterable[Worker]) -> None:
        self._workers = {worker.pid: worker for worker in workers}
        for worker in self._workers.values():
            threading.Thread(target=worker.note_exit, name="rankstore-witness", daemon=True).start()

    def _accept(self, stack: contextlib.ExitStack) -> dict[socket.socket, Worker]:
        probes = {}
        with contextlib.suppress(OSError):
            while True:
                probe = stack.enter_context(self._listener.accept()[0])
                peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if worker := self._workers.get(struct.unpack("3i", peer)[0]):
                    # Its answer replaces this.
                    probes[probe], worker.place = worker, "a call that holds the GIL"
        return probes

    def look(self) -> list[End]:
        """Call it before any worker is signalled, since it cannot tell who sent a signal."""
        with contextlib.ExitStack() as stack:
            probes = self._accept(stack)
            _ask(probes)
            deadline = time.monotonic() + _TIME_TO_EXIT
            while True:
                for probe, worker in probes.items():
                    worker.listen(probe)
                is_early = any(worker.is_ending_unexplained() for worker in self._workers.values())
                if not is_early or time.monotonic() > deadline:
                    return [end for worker in self._workers.values() if (end := worker.end())]
                time.sleep(0.01)

    def close(self) -> None:
        self._listener.close()
