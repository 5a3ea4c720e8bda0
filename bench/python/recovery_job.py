"""A job of two nodes and a spare on one machine, under any launcher, and the faults done to it."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

PATIENCE = 200


@dataclass(frozen=True)
class Launcher:
    module: str
    backend: str
    conf: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    # Without a spare, a new node starts at the moment when one is lost.
    has_spare: bool = True


class Step(NamedTuple):
    number: int
    worker: int
    time: float
    agent: "subprocess.Popen[str]"


def _family(root: int) -> list[int]:
    found = [root]
    for pid in found:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, children.read_text().split())
    return found


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _ticks() -> tuple[int, int]:
    """The machine's CPU time: idle, and in all."""
    ticks = list(map(int, Path("/proc/stat").read_text().split()[1:9]))
    return ticks[3], sum(ticks)


class Job:
    def __init__(self, launcher: Launcher, traps: bool) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._launcher, self._traps, self._folder = launcher, traps, tempfile.TemporaryDirectory()
        self._agents: list[subprocess.Popen[str]] = []
        self._steps: queue.Queue[Step] = queue.Queue()
        # The last steps of the two workers that run, by their ids.
        self._workers: dict[int, Step] = {}
        self._lost: set[int] = set()

    def __enter__(self) -> "Job":
        try:
            self.add_node()
            self.add_node()
            self.await_workers()
            if self._launcher.has_spare:
                self.add_node()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for agent in self._agents:
            if agent.returncode is None:
                _send(_family(agent.pid), signal.SIGKILL)
                agent.wait()
        self._folder.cleanup()

    def add_node(self) -> None:
        """The first hosts the store, and is never the victim."""
        launcher, number = self._launcher, len(self._agents) + 1
        flags = (
            f"--rdzv-backend {launcher.backend} --rdzv-endpoint 127.0.0.1:{self._port} "
            f"--rdzv-conf is_host={number == 1}{launcher.conf} --rdzv-id job --nnodes 2 "
            f"--nproc-per-node 1 --max-restarts 99 --local-addr 127.0.0.{number}"
        )
        script = Path(__file__).with_name("recovery_train.py")
        arguments = [f"{self._folder.name}/checkpoint", "traps" if self._traps else "plain"]
        # PyTorch's client makes a reverse DNS query for each connection.
        quiet = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
        agent = subprocess.Popen(
            [sys.executable, "-m", launcher.module, *flags.split(), str(script), *arguments],
            env={**os.environ, **quiet, "TMPDIR": self._folder.name, **launcher.variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._agents.append(agent)
        threading.Thread(target=self._read, args=[agent], daemon=True).start()

    def _read(self, agent: "subprocess.Popen[str]") -> None:
        for line in agent.stdout or ():
            if line.startswith("step "):
                _, number, worker, moment = line.split()
                self._steps.put(Step(int(number), int(worker), float(moment), agent))

    def _take(self, timeout: float) -> None:
        step = self._steps.get(timeout=max(0, timeout))
        if step.worker not in self._lost:
            self._workers[step.worker] = step

    def await_workers(self) -> float:
        """Gives the time at which both have made a step. It raises `queue.Empty` if they do not."""
        deadline = time.monotonic() + PATIENCE
        while len(self._workers) < 2:
            self._take(deadline - time.monotonic())
        return max(step.time for step in self._workers.values())

    def run_until(self, moment: float) -> int:
        """Gives the number of the last step."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._take(moment - time.monotonic())
        return max((step.number for step in self._workers.values()), default=0)

    def settle(self) -> None:
        """Waits until nothing has been importing for five seconds, so that all spares are ready."""
        calm, deadline = 0, time.monotonic() + PATIENCE
        while calm < 5:
            assert time.monotonic() < deadline, "the machine is busy with something else"
            before = _ticks()
            self.run_until(time.monotonic() + 1)
            idle, total = (after - earlier for earlier, after in zip(before, _ticks(), strict=True))
            calm = calm + 1 if 1 - idle / total < 0.5 / (os.cpu_count() or 1) else 0

    def strike(self, is_node: bool, number: int = signal.SIGKILL) -> float:
        """Signals a worker, or all processes of its node. Gives the seconds to the next step."""
        victim = next(step for step in self._workers.values() if step.agent is not self._agents[0])
        pids, began = _family(victim.agent.pid) if is_node else [victim.worker], time.monotonic()
        _send(pids, number)
        self._lost.update(self._workers)
        self._workers.clear()
        if is_node and not self._launcher.has_spare:
            self.add_node()
        seconds = self.await_workers() - began
        if is_node:
            _send(pids if number != signal.SIGKILL else [], signal.SIGKILL)
            victim.agent.wait()
        if is_node and self._launcher.has_spare:
            self.add_node()
        return seconds
