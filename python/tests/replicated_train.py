"""Two data ranks with two processes each, whose random numbers differ. It prints what they got."""

import json
import os
import random
import sys
import time
from itertools import islice

import torch
import torch.distributed as dist
from loaders import Stateful, saved
from torch.utils.data import WeightedRandomSampler

import rankstore.torch

dist.init_process_group("gloo")
process, store, found = dist.get_rank(), rankstore.open(sys.argv[1], 60), {}
rank = process // 2
torch.manual_seed(process), random.seed(process)


def read(number):
    time.sleep(0.1 * (number % 7 == process))
    return number + random.random() / 2


class Augmented:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return read(index)


def make(dataset, name="t", **options):
    place = {"rank": rank, "world_size": 2, "batch_size": 2}
    return rankstore.torch.ResumableLoader(dataset, store, name, **place, **options)


def lists(batches):
    return [batch.tolist() for batch in batches]


workers = {"num_workers": 2, "in_order": False}
makers = {
    "shuffled": lambda: make(Augmented(), shuffle=True, **workers),
    "weighted": lambda: make(Augmented(), sampler=WeightedRandomSampler(range(24), 24)),
    "stream": lambda: make(Stateful(range(rank, 24, 2), read), **workers),
}
for kind, new in makers.items():
    if process == 3:
        next(iter(new()))
    loader = new()
    found[kind] = lists(islice(loader, 3))
    state = [saved(loader) if process == 1 else None]
    dist.broadcast_object_list(state, 1)
    loader = new()
    loader.load_state_dict(state[0])
    found[kind] += lists(loader)

if process % 2 == 0:
    found["one of each"] = lists(make(range(8), "some"))

# The last comes when the others have gone through the epoch.
odd = make(range(8 + (process == 3)), "odd")
if process < 3:
    list(odd)
dist.barrier()
if process == 3:
    try:
        list(odd)
    except rankstore.DisagreementError as error:
        found["error"] = str(error)
os.write(1, f"{json.dumps(found)}\n".encode())
dist.barrier()
os._exit(0)
