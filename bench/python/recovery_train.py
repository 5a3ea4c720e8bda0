"""DDP that resumes from its last step, and says when it has made one. It knows no launcher."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

checkpoint, traps = sys.argv[1], sys.argv[2] == "traps"
if traps:
    # As Lightning's, this handler only notes the signal.
    signal.signal(signal.SIGTERM, lambda *_: None)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
step = 0
if os.path.exists(checkpoint):
    step, weights = torch.load(checkpoint)
    model.load_state_dict(weights)
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    step += 1
    os.write(1, f"step {step} {os.getpid()} {time.monotonic()}\n".encode())
    if dist.get_rank() == 0:
        torch.save((step, model.state_dict()), f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
    # This stands for the GPU's work.
    time.sleep(0.1)
