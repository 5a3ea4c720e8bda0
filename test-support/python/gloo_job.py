"""One of two ranks on stock PyTorch: `gloo_job.py PORT RANK`, or no arguments under torchrun."""

import sys

import torch
import torch.distributed as dist

if len(sys.argv) > 1:
    store = dist.TCPStore("127.0.0.1", int(sys.argv[1]))
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[2]), world_size=2)
else:
    dist.init_process_group("gloo")

in_world = torch.tensor(dist.get_rank() + 1)
in_group = in_world * 10
dist.all_reduce(in_world)
dist.all_reduce(in_group, group=dist.new_group([0, 1]))
dist.destroy_process_group()
print("sums", in_world.item(), in_group.item())
