"""Times a DDP job from a fault to its next step, and counts its steps through many faults."""

import math
import os
import queue
import signal
import statistics
import time
from collections.abc import Callable

from recovery_job import PATIENCE, Job, Launcher

RUNS = 5
MINUTES = 5
TORCHRUN = "torch.distributed.run"
FT_LAUNCHER = os.environ.get("RANKSTORE_BENCH_FT_LAUNCHER")
LAUNCHERS = {
    "Ours": Launcher(TORCHRUN, "rankstore"),
    "With `standby=1`": Launcher(TORCHRUN, "rankstore", ",standby=1"),
    # Without the variable, c10d's restarts often fail. With a spare, a worker's failure makes it
    # restart again and again.
    "c10d": Launcher(
        TORCHRUN, "c10d", variables={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, has_spare=False
    ),
    "`ft_launcher`": Launcher(
        "nvidia_resiliency_ext.fault_tolerance.launcher",
        "c10d",
        variables={"PYTHONPATH": FT_LAUNCHER},
    )
    if FT_LAUNCHER
    else None,
}


def recovery(launcher: Launcher, runs: int, is_node: bool, traps: bool, number: int) -> str:
    samples: list[float] = []
    while len(samples) < runs:
        with Job(launcher, traps) as job:
            try:
                while len(samples) < runs:
                    job.settle()
                    samples.append(job.strike(is_node, number))
            except queue.Empty:
                samples.append(math.inf)
    low, median, high = (
        f"{seconds:.2f}"
        if seconds < 10
        else f"{seconds:.1f}"
        if seconds < math.inf
        else f"over {PATIENCE}"
        for seconds in (min(samples), statistics.median(samples), max(samples))
    )
    return f"{median} s" + f" ({low} to {high})" * (runs > 1)


def steps(launcher: Launcher, minutes: int, has_faults: bool) -> int:
    """The faults come in the middle of each minute: a worker is killed, then a node, in turn."""
    with Job(launcher, traps=False) as job:
        job.settle()
        began = time.monotonic()
        first = job.run_until(began)
        for minute in range(minutes * has_faults):
            job.run_until(began + 60 * minute + 30)
            job.strike(is_node=minute % 2 == 1)
        return job.run_until(began + 60 * minutes) - first


def print_row(name: str, cell: Callable[..., str], *arguments: object) -> None:
    cells = (cell(one, *arguments) if one else "not installed" for one in LAUNCHERS.values())
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print(f"\n| Until the next step | {' | '.join(LAUNCHERS)} |\n|---|--:|--:|--:|--:|")
    print_row("A worker is killed", recovery, RUNS, False, False, signal.SIGKILL)
    print_row("A node is killed", recovery, RUNS, True, False, signal.SIGKILL)
    print_row("The same, and workers trap SIGTERM", recovery, RUNS, True, True, signal.SIGKILL)
    print_row("A node is frozen, one run", recovery, 1, True, False, signal.SIGSTOP)
    # An undisturbed job keeps its pace, so one minute tells.
    calm = MINUTES * steps(Launcher(TORCHRUN, "c10d"), 1, has_faults=False)
    print_row(f"Goodput, of {calm} steps", lambda one: f"{steps(one, MINUTES, True) / calm:.1%}")


if __name__ == "__main__":
    main()
