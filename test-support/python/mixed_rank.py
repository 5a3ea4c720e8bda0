"""The Python half of a job whose other rank is in Rust: `mixed_rank.py PORT RANK`."""

import sys

from torch.distributed import PrefixStore, TCPStore

port, rank = map(int, sys.argv[1:])
store = PrefixStore("job", TCPStore("127.0.0.1", port, world_size=2, is_master=rank == 0))
store.set("from python", b"\0\xff")
greeting = store.get("from rust").decode()
total = store.add("n", 2)
store.set("answer", str(total))
if rank == 0:
    store.wait(["done"])
sys.stdout.buffer.write(f"{greeting} {total}\n".encode())
