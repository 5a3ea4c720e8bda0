"""Hosts PyTorch's TCPStore servers on request: `start` prints a port, `stop PORT` ends one."""

import socket
import sys

from torch.distributed import TCPStore

servers = {}
for line in sys.stdin:
    match line.split():
        case ["start"]:
            # Left to itself, PyTorch would listen on all interfaces.
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            port = listener.getsockname()[1]
            servers[port] = TCPStore(
                "127.0.0.1",
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=sys.argv[1] == "libuv",
            )
            print(port)
        case ["stop", port]:
            del servers[int(port)]
            print("stopped")
