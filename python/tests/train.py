"""A small DDP training, which prints its weights. Without an argument it knows no rankstore."""

import gc
import os
import sys

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def train():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank + 1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    weights = torch.cat([weight.flatten() for weight in model.parameters()]).tolist()
    os.write(1, f"weights {weights}\n".encode())


for way in sys.argv[1:] or ["env://"]:
    if way != "env://":
        import rankstore.torch
    if way.startswith("store="):
        store = rankstore.torch.Store(way.removeprefix("store="))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    else:
        dist.init_process_group("gloo", init_method=way)
    if "REPORT_URL" in os.environ:
        os.write(1, f"url {os.environ['RANKSTORE_URL']}\n".encode())
    marker = os.environ.get("CRASH_ONCE")
    if marker and rank == 1 and not os.path.exists(marker):
        dist.barrier()
        open(marker, "x").close()
        os._exit(1)
    dist.barrier()
    train()
    # The model must be gone by now: if it is the last to hold the group, PyTorch can deadlock.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
