"""usage: hanging_train.py FOLDER FAULT,FAULT,... FAULT,...: each attempt's faults, for three ranks.

A fault that can pass does so when a file with its name appears in the folder.
"""

import contextlib
import ctypes
import os
import random
import re
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
ones = torch.ones(4)


def pause(name, password="hunter2"):
    while not (FOLDER / name).exists(): time.sleep(0.05)  # fmt: skip  # noqa: E701


def hold_the_gil(name):
    """Until the test has opened this FIFO."""
    ctypes.PyDLL(None).open(bytes(FOLDER / f"{name}.fifo"), os.O_RDONLY)


class Samples(Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if RANK == 1 and index == 3:
            pause(self.fault)
        return ones


def before_init():
    if RANK == 1:
        pause("before_init")


def forbid_ptrace():
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE


def gate():
    pause("gate")


def checkpoint():
    if RANK == 1:
        pause("checkpoint")


def loader():
    # Its worker is stuck too, but nobody waits for that.
    other = iter(DataLoader([0], num_workers=1, worker_init_fn=lambda _: pause("loader")))
    for batch in DataLoader(Samples("loader"), num_workers=2):
        dist.all_reduce(batch)
    next(other)


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for batch in DataLoader(Samples("ddp")):
        model(batch).sum().backward()


def stopped():
    if RANK == 1:
        signal.raise_signal(signal.SIGSTOP)


def regex():
    if RANK == 1:
        re.match(r"(a+)+$", "a" * 64 + "b")


def all_hold_the_gil():
    if RANK != 1:
        dist.all_reduce(ones, async_op=True)
    hold_the_gil("all_hold_the_gil")
    if RANK == 1:
        dist.all_reduce(ones)


def late_for_a_subgroup():
    if RANK == 2:
        pause("late_for_a_subgroup")
    dist.new_group([0, 2])


def second_init():
    if RANK == 1:
        pause("second_init")
    dist.destroy_process_group()
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(FOLDER / "store"), 3), rank=RANK, world_size=3
    )


def subgroups():
    low, high = dist.new_group([0, 1]), dist.new_group([1, 2])
    if RANK == 2:
        pause("subgroups")
    if RANK > 0:
        dist.all_reduce(ones, group=high)
    if RANK < 2:
        dist.all_reduce(ones, group=low)


def receives():
    if RANK == 1:
        pause("receives")
    else:
        dist.recv(ones, {0: 2, 2: 1}[RANK])
    if RANK > 0:
        dist.send(ones, {1: 2, 2: 0}[RANK])


def waits_for_a_receive():
    if RANK == 0:
        dist.irecv(ones, 1).wait()
    else:
        pause("waits_for_a_receive")
    if RANK == 1:
        dist.send(ones, 0)


def skip():
    for step in range(10):
        dist.all_reduce(ones)  # the loss
        if (RANK, step) != (1, 5):
            dist.all_reduce(ones)  # the accuracy
    dist.barrier()


def other_call():
    if RANK == 1:
        dist.broadcast(ones, 0)
    else:
        dist.all_reduce(ones)


def ring():
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    dist.all_reduce(ones, group=groups[RANK])


def unequal_sizes():
    dist.all_reduce(torch.ones(4000 if RANK == 1 else 4))


def idle():
    """All pause together, after a call that has failed, and a send that was not waited for."""
    side = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), side)
    if RANK == 0:
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(ones, group=side)
    if RANK == 1:
        sent = dist.isend(ones, 0)
    if RANK == 0:
        dist.recv(ones, 1)
    pause("idle")
    if RANK == 1:
        sent.wait()


def steps(name, length, group=None):
    """Trains until the file appears."""
    done = torch.zeros(1)
    while not done.item():
        time.sleep(length())
        done.fill_((FOLDER / name).exists())
        dist.all_reduce(done, group=group)


def evaluation():
    pair = dist.new_group([0, 1])
    if RANK < 2:
        steps("evaluation", lambda: 0.05, pair)


def uneven():
    lengths = random.Random(RANK)
    steps("uneven", lambda: lengths.uniform(0, 0.06) if lengths.random() < 0.98 else 0.5)


def equal():
    steps("equal", lambda: 0.03)


def slow():
    steps("slow", lambda: 0.04 if RANK == 1 else 0.03)


attempt = int(os.environ["RANKSTORE_ATTEMPT"])
faults = sys.argv[1 + attempt].split(",")
# A rank that is slow to import would be a stall.
(FOLDER / f"imported.{attempt}.{RANK}").touch()
for rank in range(3):
    pause(f"imported.{attempt}.{rank}")
for fault in faults:
    if fault != "before_init" and not dist.is_initialized():
        dist.init_process_group(os.environ.get("BACKEND", "gloo") or None)
    (FOLDER / f"{fault}.{RANK}").write_text(str(os.getpid()))
    globals()[fault]()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    dist.barrier()
dist.destroy_process_group()
