"""Meets the others in a file, then adds 1 to `n` 200 times: `file_counter.py PATH WORLD_SIZE`."""

import sys

from torch.distributed import FileStore

world_size = int(sys.argv[2])
store = FileStore(sys.argv[1], world_size)
if store.add("arrived", 1) == world_size:
    store.set("go", "")
store.wait(["go"])
for _ in range(200):
    print(store.add("n", 1))
del store
