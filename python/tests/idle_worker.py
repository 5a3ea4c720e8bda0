"""Says who it is, and idles until a file appears. That is quick, since it needs no PyTorch."""

import os
import sys
import time

os.write(1, f"{os.environ['RANK']}/{os.environ['WORLD_SIZE']}\n".encode())
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
