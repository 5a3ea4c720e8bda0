"""What the recipes import. The model counts its samples, so a checkpoint has the counts too."""

import json
import os
import time

import torch
import torch.distributed as dist

SAMPLES = 100
dataset = [{"numbers": number} for number in range(SAMPLES)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 6)
        self.register_buffer("seen", torch.zeros(SAMPLES, dtype=torch.int64))

    def forward(self, numbers):
        counts = torch.bincount(numbers, minlength=SAMPLES)
        dist.all_reduce(counts)
        self.seen += counts
        if dist.get_rank() == 0:
            with open("steps", "a") as steps:
                print(json.dumps([dist.get_world_size(), self.seen.tolist()]), file=steps)
        # The test kills a node here, a few steps after a checkpoint.
        if self.seen.sum() >= 24 * dist.get_world_size() and not os.path.exists("killed"):
            open(f"paused-{os.environ['NODE']}", "w").close()
            while not os.path.exists("killed"):
                time.sleep(0.05)
        return {"loss": self.layer(numbers[:, None].float()).square().mean()}
