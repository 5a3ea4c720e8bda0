"""torchrun's rendezvous handlers, as threads of a few processes."""

import contextlib
import os
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousParameters, dynamic_rendezvous
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

PROCESSES, AGENTS = 8, 256
# torchrun's default `--monitor-interval`.
LOOK_INTERVAL = 0.1
SETTLING, REST = 5, 15
# On two cores c10d's heartbeats come late, and it would take its agents for dead.
CONF: dict[str, dict[str, Any]] = {
    "c10d": {"is_host": False, "keep_alive_max_attempt": 1000},
    "rankstore": {"is_host": False},
}


def bytes_exchanged(port: int) -> int:
    """What this process's connections to that port have sent and received, as the kernel counts."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as connection,
        ):
            if connection.getpeername()[1:2] == (port,):
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += sum(struct.unpack_from("QQ", info, 120))
    return total


def run_agents(backend: str, address: str, parent: Connection) -> None:
    def join(_: int) -> tuple[Any, int]:
        gate.wait()
        job = backend, address, "job", AGENTS, AGENTS, "127.0.0.1"
        handler = get_rendezvous_handler(RendezvousParameters(*job, **CONF[backend]))
        info = handler.next_rendezvous()
        assert info.world_size == AGENTS
        return handler, info.rank

    def watch(handler: Any) -> None:
        while True:
            assert handler.num_nodes_waiting() == 0
            time.sleep(LOOK_INTERVAL)

    # Otherwise c10d's node 0 would listen on all interfaces.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # It names a caller for a log that is off, at such a cost that two cores never form a job.
    dynamic_rendezvous.get_method_name = lambda: ""
    own, port = AGENTS // PROCESSES, int(address.rpartition(":")[2])
    pool, began = ThreadPoolExecutor(own), []
    gate = threading.Barrier(own, lambda: began.append(time.process_time()))
    handlers, ranks = zip(*pool.map(join, range(own)), strict=True)
    parent.send((time.process_time() - began[0], ranks))
    watches = [pool.submit(watch, handler) for handler in handlers]
    parent.recv()
    time.sleep(SETTLING)
    before, started = bytes_exchanged(port), time.monotonic()
    time.sleep(REST)
    assert not any(watch.done() for watch in watches)
    assert backend != "c10d" or len(handlers[0]._state_holder.state.participants) == AGENTS
    parent.send((bytes_exchanged(port) - before) / (time.monotonic() - started))
    parent.recv()


def agents(side: str, address: str) -> float:
    """Prints the CPU seconds of forming. After a line of input, gives bytes a second at rest."""
    fork, backend = get_context("fork"), "rankstore" if side == "ours" else "c10d"
    # An agent pays for its imports before it joins.
    import rankstore.torch._torchrun  # noqa: F401

    pipes, processes = [], []
    try:
        for _ in range(PROCESSES):
            ours, theirs = fork.Pipe()
            processes.append(fork.Process(target=run_agents, args=[backend, address, theirs]))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        seconds, ranks = zip(*(pipe.recv() for pipe in pipes), strict=True)
        assert sorted(rank for own in ranks for rank in own) == list(range(AGENTS))
        print(sum(seconds), flush=True)
        sys.stdin.readline()
        for pipe in pipes:
            pipe.send(None)
        return float(sum(pipe.recv() for pipe in pipes))
    finally:
        for process in processes:
            process.kill()
