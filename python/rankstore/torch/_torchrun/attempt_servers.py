"""Node 0's servers for one attempt: the workers', at `MASTER_PORT`, and the agents' line."""

import secrets
import socket

from torch.distributed.elastic.utils.distributed import get_free_port

from rankstore import _native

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
    """Each attempt needs new ones, because PyTorch's keys are the same in all.

    Its public attributes are what node 0 offers to the others.
    """

    def __init__(self, settings: Settings, job_store: JobStore) -> None:
        is_local = settings.local_addr in ("127.0.0.1", "localhost")
        is_on_loopback = is_local and (settings.max_nodes == 1 or not settings.is_static)
        # They listen on all interfaces, as c10d's does: libraries reach it by any name.
        ip = "127.0.0.1" if is_on_loopback else addresses.EVERY_INTERFACE
        self.hosts = _hosts(settings, job_store)
        self.addresses = [] if is_on_loopback else addresses.outer_addresses()
        self.id, self.secret = secrets.token_hex(6), secrets.token_hex(16)
        self.is_guarded = is_hosted_by_agent()
        self._workers = self._agents = None
        if self.is_guarded:
            allow = [*addresses.own_networks(), *settings.allow]
            self._workers = _native.Server.for_workers(ip, self.secret, allow)
        if not has_pre_shared_key():
            self._agents = _native.Server.for_agents(ip, self.secret)
        self.port: int = self._workers.port if self._workers else get_free_port()
        self.line = self._agents.port if self._agents else None

    def stop(self) -> None:
        for server in filter(None, (self._workers, self._agents)):
            server.stop()
