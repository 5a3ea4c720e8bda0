"""Times torchrun from the loss of one of three nodes until new workers start."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from typing import IO

WORKER = """
import datetime, os, time
print("started", os.getpid(), flush=True)
import torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
dist.barrier()
print("training", flush=True)
while True:
    dist.all_reduce(torch.ones(1))
    time.sleep(0.1)
"""
TUNED = "last_call_timeout=3,keep_alive_interval=1"


def until(output: IO[str] | None, word: str) -> list[str]:
    for line in output or ():
        if line.startswith(word):
            return line.split()
    raise RuntimeError(f"an agent ended before its worker had {word}")


def seconds_to_recover(backend: str, fault: signal.Signals, is_tuned: bool) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    # PyTorch's client makes a reverse DNS query for each connection.
    environment["RES_OPTIONS"] = "attempts:0"
    if is_tuned:
        # Without it, c10d's restarts often fail.
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def start(is_host: bool) -> subprocess.Popen[str]:
        conf = f"is_host={is_host}" + (f",{TUNED}" if is_tuned else "")
        flags = f"--rdzv-backend {backend} --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf {conf} "
        flags += "--rdzv-id job --nnodes 2:3 --max-restarts 9 --local-addr 127.0.0.1 --no-python"
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
        command += [sys.executable, "-c", WORKER]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )

    agents, workers = [start(node == 0) for node in range(3)], []
    try:
        workers += [int(until(agent.stdout, "started")[1]) for agent in agents]
        for agent in agents:
            until(agent.stdout, "training")
        time.sleep(2)
        began = time.monotonic()
        for process in (agents[2].pid, workers[2]):
            os.kill(process, fault)
        workers[:2] = [int(until(agent.stdout, "started")[1]) for agent in agents[:2]]
        return time.monotonic() - began
    finally:
        # The agents first, or they would start new workers.
        for process in [agent.pid for agent in agents] + workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        for agent in agents:
            agent.wait()


print("\n| Until new workers start | Ours | c10d | c10d / ours |\n|---|--:|--:|--:|")
for is_tuned in (False, True):
    for name, fault in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        ours, c10d = (seconds_to_recover(side, fault, is_tuned) for side in ("rankstore", "c10d"))
        row = f"A node is {name}" + (", both tuned" if is_tuned else "")
        print(f"| {row} | {ours:.1f} s | {c10d:.1f} s | {c10d / ours:.1f}x |", flush=True)
