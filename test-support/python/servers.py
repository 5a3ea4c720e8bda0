"""Hosts PyTorch's TCPStore servers on request: `start` prints a port, `drop PORT` gives one up."""

import socket
import sys

import torch
from torch.distributed import TCPStore

use_libuv = sys.argv[1] == "libuv"
is_old_libuv = use_libuv and torch.__version__ < "2.4"


def start():
    options = {"is_master": True, "wait_for_workers": False, "use_libuv": use_libuv}
    if is_old_libuv:
        # That server never accepts on a socket that it is given.
        return TCPStore("127.0.0.1", 0, **options)
    # Left to itself, PyTorch listens on all interfaces.
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    port = listener.getsockname()[1]
    return TCPStore("127.0.0.1", port, master_listen_fd=listener.detach(), **options)


servers = {}
for line in sys.stdin:
    match line.split():
        case ["start"]:
            server = start()
            servers[server.port] = server
            print(server.port)
            del server
        case ["drop", port]:
            # Those take half a second each to stop, so they end with this process.
            if not is_old_libuv:
                del servers[int(port)]
            print("dropped")
