"""One of two stock ranks, which set up groups until the key `stop` exists: `PORT RANK`."""

import sys

import torch
import torch.distributed as dist

store = dist.TCPStore("127.0.0.1", int(sys.argv[1]))
dist.init_process_group("gloo", store=store, rank=int(sys.argv[2]), world_size=2)
print("begun", flush=True)

rounds, has_stopped = 0, torch.tensor(0)
while not has_stopped:
    rounds += 1
    store.add("rounds", 1)
    group = dist.new_group([0, 1])
    has_stopped = torch.tensor(int(store.check(["stop"])))
    dist.all_reduce(has_stopped, group=group)
    dist.destroy_process_group(group)
print("miscounted by", store.add("rounds", 0) - 2 * rounds)
dist.barrier()
dist.destroy_process_group()
