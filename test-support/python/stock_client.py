"""Evaluates each line of its input with `store`, a stock client of the server on `PORT`."""

import sys

from torch.distributed import TCPStore

store = TCPStore("127.0.0.1", int(sys.argv[1]))
print("ready")
for line in sys.stdin:
    print(repr(eval(line, {"store": store})))
