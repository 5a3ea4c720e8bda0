"""Runs each line of its input, with `FileStore` and the `path` of its argument at hand."""

import sys

from torch.distributed import FileStore

names = {"FileStore": FileStore, "path": sys.argv[1]}
for line in sys.stdin:
    exec(line, names)
    print("done")
