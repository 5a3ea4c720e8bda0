"""Times a loop of small all-reduces on two workers, with the probe and with `probe=0`.

Two jobs take short turns, so that a change in the machine's speed hits both.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAUNCHES, TURNS = 12, 10
# The agent counts the collectives once in this time.
TURN = 1.0
WORKER = """
import mmap, os, sys
import torch, torch.distributed as dist
dist.init_process_group("gloo")
with open(sys.argv[1], "r+b") as file:
    calls = memoryview(mmap.mmap(file.fileno(), 16)).cast("Q")
rank, tensor = dist.get_rank(), torch.zeros(4)
os.write(1, b"%d\\n" % os.getpid())
while True:
    dist.all_reduce(tensor)
    calls[rank] += 1
"""


class Job:
    def __init__(self, has_probe: bool, counter: Path) -> None:
        counter.write_bytes(bytes(16))
        flags = "--rdzv-backend rankstore --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "
        flags += f"--rdzv-conf probe={has_probe},ttl=600 --nproc-per-node 2 --no-python"
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
        command += [sys.executable, "-c", WORKER, str(counter)]
        self._agent = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self._counter, self._workers = counter, list[int]()

    def wait_and_stop(self) -> None:
        assert self._agent.stdout is not None
        self._workers = [int(self._agent.stdout.readline()) for _ in range(2)]
        self._send(signal.SIGSTOP)

    def _send(self, number: signal.Signals) -> None:
        for pid in (self._agent.pid, *self._workers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _calls(self) -> int:
        return int.from_bytes(self._counter.read_bytes()[:8], sys.byteorder)

    def turn(self) -> float:
        """Gives the seconds for one call."""
        before, began = self._calls(), time.monotonic()
        self._send(signal.SIGCONT)
        time.sleep(TURN)
        self._send(signal.SIGSTOP)
        return (time.monotonic() - began) / (self._calls() - before)

    def close(self) -> None:
        self._send(signal.SIGKILL)
        self._agent.wait()


def launch(is_probe_first: bool) -> dict[bool, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = {}
        for has_probe in (is_probe_first, not is_probe_first):
            job = Job(has_probe, Path(folder, str(has_probe)))
            jobs[has_probe] = stack.enter_context(contextlib.closing(job))
            job.wait_and_stop()
        # The first turn fills the flight recorder.
        turns = [{side: job.turn() for side, job in jobs.items()} for _ in range(TURNS + 1)][1:]
        return {side: statistics.median(turn[side] for turn in turns) for side in jobs}


def main() -> None:
    # PyTorch's client makes a reverse DNS query for each connection.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
    launches = [launch(number % 2 == 0) for number in range(LAUNCHES)]
    slowdowns = [100 * (times[True] / times[False] - 1) for times in launches]
    probed, plain = (1e6 * statistics.mean(one[side] for one in launches) for side in (True, False))
    print(
        f"A small all-reduce takes {probed:.0f} us with the probe and {plain:.0f} us without: "
        f"{statistics.mean(slowdowns):+.2f}%, with a standard error of "
        f"{statistics.stdev(slowdowns) / LAUNCHES**0.5:.2f}%."
    )


if __name__ == "__main__":
    main()
