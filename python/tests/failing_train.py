"""Trains with gloo until the fault that the attempt's number picks. It knows no rankstore."""

import os
import signal
import sys
import traceback

import torch
import torch.distributed as dist

style, *faults = sys.argv[1:]
fault, _, victim = faults[int(os.environ["TORCHELASTIC_RESTART_COUNT"])].partition("@")
# It outlives the group. PyTorch can deadlock if gloo's thread is the last to hold a tensor.
total = torch.zeros(8)


def train():
    for step in range(20):
        if step == 10 and victim == os.environ["RANK"]:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "raise":
                raise ValueError(f"corrupt shard {victim}")
            exit(7)
        dist.all_reduce(total)


def main():
    try:
        train()
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        dist.destroy_process_group()
    return 0


dist.init_process_group("gloo")
if style == "plain":
    train()
elif style == "cleans-up":
    try:
        train()
    finally:
        dist.destroy_process_group()
else:
    sys.exit(main())
os._exit(0)
