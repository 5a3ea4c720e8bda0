"""Shares a hosted port within a process, as `TCPStore` does with `multi_tenant`."""

import os
from collections.abc import Callable

import torch.distributed as dist

import rankstore
from rankstore import _native
from rankstore._native import Url

# The handles that host a server, by process id and port.
_hosts: dict[tuple[int, int], "CountedHandle"] = {}


class CountedHandle:
    """A handle and its users. One that hosts a server stays open until all of them are done."""

    def __init__(self, handle: rankstore.Store, server: object = None) -> None:
        self.handle = handle
        # The `CountedHandle` or `TCPStore` of this process whose server this one shares.
        self._server = server
        self._users = 1
        self._port = _native.hosted_port(handle)
        if self._port is not None:
            _hosts[os.getpid(), self._port] = self

    @classmethod
    def open(
        cls, url: Url, open_url: Callable[[Url], rankstore.Store], is_multi_tenant: bool
    ) -> "CountedHandle":
        try:
            return cls(open_url(url))
        except rankstore.StoreIOError as error:
            if error.address_in_use is None:
                raise
            server = _own_server(*error.address_in_use) if is_multi_tenant else None
            if server is None:
                raise dist.DistNetworkError(str(error)) from error
        counted = cls(open_url(url.with_options(serve="false")), server)
        if isinstance(server, CountedHandle):
            server._users += 1
        return counted

    @property
    def holds_port(self) -> bool:
        return self._port is not None or self._server is not None

    def release(self, close: Callable[[rankstore.Store], None]) -> None:
        self._users -= 1
        if self._users > 0:
            return
        if self._port is not None:
            _hosts.pop((os.getpid(), self._port), None)
        server, self._server = self._server, None
        try:
            close(self.handle)
        finally:
            if isinstance(server, CountedHandle):
                server.release(close)


def _own_server(host: str, port: int) -> object:
    if ours := _hosts.get((os.getpid(), port)):
        return ours
    try:
        # On a port that is in use, this works only beside a multi-tenant store of this process.
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
    except RuntimeError:
        return None
