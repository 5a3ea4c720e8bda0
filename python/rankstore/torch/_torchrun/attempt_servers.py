"""Node 0's servers for one attempt: the workers', at `MASTER_PORT`, and the agents' line."""

import socket
import uuid

from torch.distributed.elastic.utils.distributed import get_free_port

import rankstore
from rankstore import _native
from rankstore._native import Url

from . import addresses
from .job_store import JobStore
from .settings import Settings, has_pre_shared_key, is_hosted_by_agent


def _hosts(settings: Settings, job_store: JobStore) -> list[str]:
    """What the other nodes may reach this one by, the best first."""
    given = [settings.local_addr] if settings.local_addr else []
    # The static backend ignores `--local-addr`, so a line that works there may have a wrong one.
    if given and not settings.is_static:
        return given
    names, endpoint = [socket.getfqdn(), socket.gethostname()], settings.endpoint_host
    if job_store.is_host and endpoint not in (None, "0.0.0.0", "::"):
        names.insert(0 if settings.is_static else len(names), str(endpoint))
    return list(dict.fromkeys([*given, *names, *addresses.outer_addresses(endpoint), "127.0.0.1"]))


class AttemptServers:
    """Each attempt needs new ones, because PyTorch's keys are the same in all."""

    def __init__(self, settings: Settings, job_store: JobStore) -> None:
        is_local = settings.local_addr in ("127.0.0.1", "localhost")
        self._is_on_loopback = is_local and (settings.max_nodes == 1 or not settings.is_static)
        self._handles: list[rankstore.Store] = []
        is_alone, token = settings.max_nodes == 1, uuid.uuid4().hex[:12]
        port = self._serve(is_alone) if is_hosted_by_agent() else get_free_port()
        # A job of one node may have spares elsewhere, unless this agent hosts its store.
        is_line_private = is_alone and job_store.is_host
        line = None if has_pre_shared_key() else self._serve(is_line_private, token)
        self.offer = (_hosts(settings, job_store), port, line, token)

    def _serve(self, is_private: bool, mark: str | None = None) -> int:
        url = Url("tcp://127.0.0.1:0?serve=true").with_options(mark=mark)
        if not self._is_on_loopback:
            # It listens on all interfaces, as c10d's does: libraries reach it by any name.
            allow = addresses.own_networks() if is_private else None
            url = url.with_options(bind=addresses.EVERY_INTERFACE, allow=allow)
        self._handles.append(rankstore.open(str(url)))
        return _native.hosted_port(self._handles[-1]) or 0

    def stop(self) -> None:
        while self._handles:
            _native.leave(self._handles.pop(), 0)
