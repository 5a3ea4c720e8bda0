"""The workers that an agent starts ahead. Their end is `_rankstore_probe.standby`."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from _rankstore_probe import IMPORTS_VARIABLE, STANDBY_VARIABLE, VARIABLE
from _rankstore_probe.imports import ATTEMPTS_VARIABLES
from _rankstore_probe.standby import TRIAL
from _rankstore_probe.standby.agent import LONGEST_MESSAGE

from .guard import Guard
from .lazy_imports import LazyImports
from .settings import log

# A standby starts once no worker has imported for this long, so that it slows none down.
_QUIET = 3.0
_LOOK_INTERVAL = 0.25


@dataclass(frozen=True)
class Command:
    """One local rank's, without what depends on the attempt."""

    words: Sequence[str]
    variables: dict[str, str]

    def environment(self, standby: str) -> dict[str, str]:
        known = _without_the_attempts({**os.environ, **self.variables})
        return known | {VARIABLE: str(os.getpid()), STANDBY_VARIABLE: standby}

    def can_wait(self) -> bool:
        """A Python that lacks the probe would just run the script."""
        trial = [self.words[0], "-c", "raise SystemExit(1)"]
        with contextlib.suppress(OSError):
            environment, none = self.environment(TRIAL), subprocess.DEVNULL
            return not subprocess.call(trial, env=environment, stdin=none, stdout=none, stderr=none)
        return False


def _without_the_attempts(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in ATTEMPTS_VARIABLES}


class _Standby:
    def __init__(self, local_rank: int, command: Command, imports_file: str) -> None:
        self.local_rank, self.words = local_rank, list(command.words)
        # It has one once it is a worker.
        self.rank: str | None = None
        self.connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            variables = command.environment(str(theirs.fileno())) | {IMPORTS_VARIABLE: imports_file}
            self.process = subprocess.Popen(
                self.words, env=variables, pass_fds=[theirs.fileno()], start_new_session=True
            )
        del variables[STANDBY_VARIABLE]
        self._variables = _without_the_attempts(variables)

    def objection(self, words: Sequence[str], variables: dict[str, str]) -> str | None:
        if self.process.poll() is not None:
            return "its standby has ended"
        if list(words) != self.words:
            return "its command is not its standby's"
        differing = _without_the_attempts(variables).items() ^ self._variables.items()
        return f"its standby has another {min(differing)[0]}" if differing else None

    def wake(self, variables: dict[str, str], outputs: Sequence[int]) -> None:
        own = {name: variables[name] for name in ATTEMPTS_VARIABLES & variables.keys()}
        socket.send_fds(self.connection, [json.dumps(own).encode()], outputs)
        self.rank = variables.get("RANK", "?")


class Standbys:
    """They have a thread, since the agent's may be waiting for an attempt, as a spare's does."""

    def __init__(self, commands: Sequence[Command], imports: LazyImports, guard: Guard) -> None:
        self._commands, self._imports, self._guard = commands, imports, guard
        self._lock, self._is_done = threading.Lock(), threading.Event()
        # By local rank. Those that have become workers are kept until they have said how.
        self._waiting: dict[int, _Standby] = {}
        self._woken: list[_Standby] = []
        # By local rank: why it gets no standby in this attempt, and in any.
        self._lacks: dict[int, str] = {}
        self._lacks_for_good: dict[int, str] = {}
        self._has_run: set[int] = set()
        self._thread = threading.Thread(target=self._run, name="rankstore-standbys", daemon=True)
        self._thread.start()

    def take(
        self, local_rank: int, words: Sequence[str], variables: dict[str, str], outputs: list[int]
    ) -> "subprocess.Popen[bytes] | None":
        """Makes a standby the worker that torchrun is about to start, if there is a fit one."""
        with self._lock:
            self._imports.touch()
            standby = self._waiting.get(local_rank)
            if standby is not None and (why := standby.objection(words, variables)):
                self._dismiss(standby, why)
            elif standby is not None:
                try:
                    standby.wake(variables, outputs)
                except OSError:
                    self._dismiss(standby, "its standby has ended")
                else:
                    self._woken.append(self._waiting.pop(local_rank))
                    self._has_run.add(local_rank)
                    return standby.process
            why = self._lacks.pop(local_rank, None) or self._lacks_for_good.get(local_rank)
            if why or local_rank in self._has_run:
                why = why or "the last workers had not got far enough for a standby to start"
                log.warning("rank %s starts cold: %s", variables.get("RANK"), why)
            self._has_run.add(local_rank)
            return None

    def _run(self) -> None:
        while not self._is_done.is_set():
            with self._lock:
                if time.time() > self._imports.last_use() + _QUIET:
                    self._start_missing()
                standbys = [*self._waiting.values(), *self._woken]
                news = select.poll()
                for standby in standbys:
                    news.register(standby.connection, select.POLLIN)
            news.poll(1000 * _LOOK_INTERVAL)
            with self._lock:
                for standby in [*self._waiting.values(), *self._woken]:
                    self._listen(standby)

    def _start_missing(self) -> None:
        taken = self._waiting.keys() | self._lacks.keys() | self._lacks_for_good.keys()
        for local_rank in set(range(len(self._commands))) - taken:
            try:
                standby = _Standby(local_rank, self._commands[local_rank], self._imports.path)
            except OSError as error:
                self._lacks[local_rank] = f"its standby could not start: {error}"
            else:
                self._waiting[local_rank] = standby
                self._guard.add([standby.process.pid])

    def _listen(self, standby: _Standby) -> None:
        try:
            told = standby.connection.recv(LONGEST_MESSAGE, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            told = b""
        name, is_worker = (
            f"the standby of local rank {standby.local_rank}",
            standby.rank is not None,
        )
        match json.loads(told or b'["ended"]'):
            case ["ready", count] if not is_worker:
                log.warning("%s is ready, with %d of the last workers' lazy imports", name, count)
            case ["left out", module, why]:
                log.warning("%s leaves out %s and later lazy imports: %s", name, module, why)
            case ["started", how]:
                log.warning("rank %s starts %s", standby.rank, how)
            case ["given up", why, is_final]:
                if is_final:
                    self._lacks_for_good[standby.local_rank] = why
                if not is_worker:
                    log.warning("%s is given up: %s", name, why)
                    self._dismiss(standby, why)
            case ["ended"] if is_worker:
                self._woken.remove(standby)
                standby.connection.close()
            case ["ended"]:
                log.warning("%s has ended", name)
                self._dismiss(standby, "its standby has ended")

    def _dismiss(self, standby: _Standby, why: str) -> None:
        del self._waiting[standby.local_rank]
        self._lacks[standby.local_rank] = why
        if standby.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(standby.process.pid, signal.SIGKILL)
        self._guard.discard([standby.process.pid])
        standby.process.wait()
        standby.connection.close()

    def close(self) -> None:
        self._is_done.set()
        self._thread.join()
        for standby in list(self._waiting.values()):
            self._dismiss(standby, "")
        for standby in self._woken:
            standby.connection.close()
        self._woken.clear()
        self._imports.close()
