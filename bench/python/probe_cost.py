"""Times a loop of small all-reduces, while the agent asks the probes and while it is stopped.

Two launches differ by several percent by chance, so the same workers run in both cases. A probe
that is not asked does nothing. A launch with `probe=0` tells what the rest of the agent costs.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAIRS = 120
# The agent counts once a second, and at once when it is woken. A shorter turn would ask too often.
TURN = 1.0
CASES = [("One worker", 1, 1), ("Two workers", 2, 1), ("Two workers, `probe=0`", 2, 0)]
WORKER = """
import mmap, os, sys
# Otherwise gloo's threads preempt each other, and any wake-up moves a call's time by some percent.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
import torch, torch.distributed as dist
dist.init_process_group("gloo")
with open(sys.argv[1], "r+b") as file:
    calls = memoryview(mmap.mmap(file.fileno(), 16)).cast("Q")
rank, tensor = dist.get_rank(), torch.zeros(4)
if rank == 0: print(os.getpid(), flush=True)
while True:
    dist.all_reduce(tensor)
    calls[rank] += 1
"""


def turn(agent: subprocess.Popen[bytes], number: signal.Signals, counter: Path) -> float:
    """Sends the agent a signal, and gives the seconds for one call after that."""

    def calls() -> int:
        return int.from_bytes(counter.read_bytes()[:8], sys.byteorder)

    before, began = calls(), time.monotonic()
    agent.send_signal(number)
    time.sleep(TURN)
    return (time.monotonic() - began) / (calls() - before)


def seconds_in_the_probe(worker: int) -> float:
    """Its three threads are the first after the main one."""
    threads = sorted(Path(f"/proc/{worker}/task").iterdir(), key=lambda thread: int(thread.name))
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads[1:4]) / 1e9


def measure(size: int, probe: int, counter: Path) -> tuple[list[tuple[float, float]], float]:
    """Pairs of the seconds for a call without the agent and with it, and the probe's CPU share."""
    counter.write_bytes(bytes(16))
    flags = "--rdzv-backend rankstore --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "
    flags += f"--rdzv-conf probe={probe} --nproc-per-node {size} --no-python"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
    command += [sys.executable, "-c", WORKER, str(counter)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as agent:
        try:
            assert agent.stdout is not None
            worker = int(agent.stdout.readline())
            # This fills the flight recorder.
            time.sleep(5)
            before = seconds_in_the_probe(worker)
            pairs = [
                (turn(agent, signal.SIGSTOP, counter), turn(agent, signal.SIGCONT, counter))
                for _ in range(PAIRS)
            ]
            return pairs, (seconds_in_the_probe(worker) - before) / (PAIRS * TURN)
        finally:
            agent.send_signal(signal.SIGCONT)
            agent.terminate()


def main() -> None:
    # PyTorch's client makes a reverse DNS query for each connection.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
    print("\n| An all-reduce | Agent stopped | Running | Slowdown | Standard error | Probe's CPU |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, size, probe in CASES:
        with tempfile.TemporaryDirectory() as folder:
            times, share = measure(size, probe, Path(folder, "calls"))
        plain, watched = (1e6 * statistics.mean(side) for side in zip(*times, strict=True))
        error = 1e8 * statistics.stdev(one - other for one, other in times) / PAIRS**0.5 / plain
        slowdown = 100 * (watched / plain - 1)
        cells = f"{plain:.1f} µs | {watched:.1f} µs | {slowdown:+.1f}% | {error:.1f}%"
        print(f"| {name} | {cells} | {f'{share:.2%}' if probe else ''} |")


if __name__ == "__main__":
    main()
