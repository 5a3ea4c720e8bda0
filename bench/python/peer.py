"""The benchmark's Python side. Each line of input names a function here, and its arguments.

Every call runs in a fork, so that PyTorch is imported once and no run inherits another's memory.
"""

import os
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing import get_context
from typing import Any

import torch
import torch.distributed as dist
from agents import agents as agents

import rankstore.torch

FORK = get_context("fork")


def version() -> str:
    return str(torch.__version__)


def host(port: int = 0) -> Any:
    # Left to itself, PyTorch listens on all interfaces.
    listener = socket.create_server(("127.0.0.1", port), backlog=65535)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def serve() -> None:
    server = host()
    print(os.getpid(), server.port, flush=True)
    sys.stdin.readline()


def connect(side: str, place: str) -> Any:
    if side == "ours":
        return rankstore.torch.Store(place)
    scheme, _, rest = place.partition("://")
    if scheme == "tcp":
        port = int(rest.rpartition(":")[2])
        return dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))
    return dist.FileStore(rest, -1) if scheme == "file" else dist.HashStore()


def microseconds(side: str, place: str, method: str, measure: str) -> float:
    clock = time.process_time if measure == "CPU" else time.perf_counter
    store, count = connect(side, place), 5000
    store.set("k", b"v" * 128)
    started = clock()
    for number in range(1, count + 1):
        if method == "get":
            assert store.get("k") == b"v" * 128
        elif method == "add":
            assert store.add("n", 1) == number
        else:
            store.set("k", str(number))
    assert method != "set" or store.get("k") == str(count).encode()
    return (clock() - started) / count * 1e6


def threads_adding(side: str, place: str) -> float:
    store, each = connect(side, place), 300
    started = time.perf_counter()
    with ThreadPoolExecutor(64) as pool:
        sums = list(pool.map(lambda _: [store.add("n", 1) for _ in range(each)], range(64)))
    elapsed = time.perf_counter() - started
    assert sorted(n for own in sums for n in own) == list(range(1, 64 * each + 1))
    return elapsed / (64 * each) * 1e6


def late_join(side: str, port: str) -> float:
    def join() -> float:
        assert connect(side, f"tcp://127.0.0.1:{port}").add("n", 1) > 0
        return time.perf_counter()

    with ThreadPoolExecutor(20) as pool:
        joins = [pool.submit(join) for _ in range(20)]
        time.sleep(3)
        url = f"tcp://127.0.0.1:{port}?serve=true"
        _server = rankstore.open(url) if side == "ours" else host(int(port))
        started = time.perf_counter()
        return max(join.result() for join in joins) - started


def in_processes(count: int, work: Callable[[int], None]) -> None:
    processes = [FORK.Process(target=work, args=[number]) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def file_wake(side: str, place: str) -> float:
    median = FORK.Value("d")

    def work(number: int) -> None:
        store, delays = connect(side, place), []
        for turn in range(100):
            if number == 0:
                store.get(f"ready/{turn}")
                # Not in step with any poll.
                time.sleep(0.005 + turn * 37 % 100 / 10_000)
                store.set(f"k/{turn}", str(time.monotonic()))
            else:
                store.set(f"ready/{turn}", "")
                sent = float(store.get(f"k/{turn}"))
                delays.append(time.monotonic() - sent)
                median.value = statistics.median(delays)

    in_processes(2, work)
    return float(median.value) * 1e3


def file_open(side: str, place: str) -> float:
    with rankstore.open(place) as writer:
        writer.multi_set((f"key/{number}", b"v" * 32) for number in range(100_000))
    started = time.perf_counter()
    store = connect(side, place)
    assert store.get("key/99999") == b"v" * 32
    return (time.perf_counter() - started) * 1e3


def file_adds(side: str, place: str) -> float:
    each, gate = 2000, FORK.Barrier(9)

    def work(_: int) -> None:
        store = connect(side, place)
        gate.wait()
        sums = [store.add("n", 1) for _ in range(each)]
        assert sums == sorted(set(sums))
        gate.wait()

    adders = threading.Thread(target=in_processes, args=[8, work])
    adders.start()
    gate.wait()
    started = time.perf_counter()
    gate.wait()
    elapsed = time.perf_counter() - started
    adders.join()
    assert connect(side, place).add("n", 0) == 8 * each
    return elapsed / (8 * each) * 1e6


while line := sys.stdin.readline():
    if os.fork() == 0:
        name, *arguments = line.split()
        print(globals()[name](*arguments), flush=True)
        os._exit(0)
    if os.wait()[1] != 0:
        sys.exit(f"{line.strip()} failed")
