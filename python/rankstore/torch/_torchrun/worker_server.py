"""Where one attempt's workers meet: `MASTER_ADDR` and `MASTER_PORT`, on node 0."""

import os
import socket

from torch.distributed.elastic.utils.distributed import get_free_port

import rankstore
from rankstore import _native

_PRE_SHARED_KEY = ("TORCH_TCPSTORE_TLS_PSK", "TORCH_TCPSTORE_TLS_PSK_FILE")


def is_hosted_by_agent() -> bool:
    """Whether the agent hosts the workers' store. If not, worker 0 hosts PyTorch's own server."""
    is_declined = os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    return not is_declined and not any(os.environ.get(name) for name in _PRE_SHARED_KEY)


class WorkerServer:
    """Each attempt needs a new server, because PyTorch's keys are the same in all."""

    def __init__(self, local_addr: str | None) -> None:
        self.host = local_addr or socket.getfqdn()
        self._handle = self._serve() if is_hosted_by_agent() else None
        self.port = (self._handle and _native.hosted_port(self._handle)) or get_free_port()

    def _serve(self) -> rankstore.Store:
        if self.host in ("127.0.0.1", "localhost"):
            return rankstore.open("tcp://127.0.0.1:0?serve=true")
        # The server listens on all interfaces, as c10d's does: libraries reach it by any name.
        interfaces = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        return rankstore.open(f"tcp://127.0.0.1:0?serve=true&bind={interfaces}")

    def stop(self) -> None:
        if self._handle is not None:
            _native.leave(self._handle, 0)
