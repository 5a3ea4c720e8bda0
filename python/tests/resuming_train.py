"""A DDP training that knows no rankstore. It saves each step, and pauses where a file says."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
first = 0
if (folder / "saved").exists():
    first, weights = torch.load(folder / "saved")
    model.load_state_dict(weights)
for step in range(first, int(os.environ.get("STEPS", 8))):
    if (pause := folder / f"pause-{step}").exists():
        os.write(1, f"step {step} pid {os.getpid()}\n".encode())
    while pause.exists():
        time.sleep(0.05)
    torch.manual_seed(100 * step + rank)
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        torch.save((step + 1, model.state_dict()), folder / "saving")
        os.replace(folder / "saving", folder / "saved")
    dist.barrier()
os.write(1, f"weights {[weight.tolist() for weight in model.parameters()]}\n".encode())
# PyTorch can deadlock while it tears a model and its group down.
os._exit(0)
