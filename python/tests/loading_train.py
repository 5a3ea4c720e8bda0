"""Takes steps in lockstep, and prints its batches. One sample is late until a file appears."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from loaders import Stateful, Stream
from torch.utils.data import WeightedRandomSampler

import rankstore.torch

url, folder, data = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
slow, late_for, dies_after = map(int, sys.argv[4:])
overtaken = folder / f"overtook-{slow}"


class Numbers:
    def __len__(self):
        return 203

    def __getitem__(self, index):
        while index == slow and not overtaken.exists():
            (folder / f"awaited-{slow}").touch()
            time.sleep(0.01)
        return index


dist.init_process_group("gloo", init_method=f"rankstore+{url}")
dataset, options = Numbers(), {"batch_size": 4, "num_workers": 2, "in_order": False}
if data == "weighted":
    options["sampler"] = WeightedRandomSampler(range(1, 204), 150)
elif data != "plain":
    stream = Stateful if data == "stateful" else Stream
    dataset = stream(range(dist.get_rank(), 203, dist.get_world_size()), dataset.__getitem__)
loader = rankstore.torch.ResumableLoader(dataset, rankstore.open(url), "train", **options)
if (folder / "saved").exists():
    dcp.load({"loader": loader}, checkpoint_id=folder / "saved")
for epoch in range(loader.epoch, 2):
    loader.set_epoch(epoch)
    for steps, batch in enumerate(loader, 1):
        dist.all_reduce(torch.ones(1))
        os.write(1, f"{json.dumps([epoch, batch.tolist()])}\n".encode())
        if steps == late_for:
            overtaken.touch()
        if steps == dies_after:
            dcp.save({"loader": loader}, checkpoint_id=folder / "saved")
            os.write(1, b"saved\n")
            sys.stdin.read()
dist.barrier()
os._exit(0)
