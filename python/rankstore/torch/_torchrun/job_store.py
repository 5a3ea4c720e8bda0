"""Opens the store at a job's endpoint, and hosts it where that falls to this agent."""

import contextlib
import socket
import time
import uuid

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

import rankstore
from rankstore import _native
from rankstore._native import Url

from . import addresses
from .launch import NO_ID
from .settings import Settings, log

# A store that an agent hosts has this key from its start. Its value says more of that agent.
_MARK = "torchrun/hosted"
_FOR_ONE_NODE, _FINISHED = b"for one node", b"finished"
# The options that describe this agent, and so must not reach its workers.
_AGENT_OPTIONS = ("serve", "bind", "allow", "mark", "linger", "rank", "world_size")
_PAUSE = 0.2
# In seconds: for a server on this machine to answer, and until a wait for a name is logged.
_SOON = 3.0


def _mark_of(store: rankstore.Store) -> bytes | None:
    return store.get(_MARK) if store.check([_MARK]) else None


class JobStore:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._url = settings, settings.url
        if settings.token is not None:
            # In the URL, it is a token that the server must know too.
            self._url = self._url.with_password(settings.token)
        self._server: rankstore.Store | None = None
        try:
            self.handle, mark = self._open_unless_ending()
        except rankstore.CredentialsRefusedError as error:
            raise RendezvousConnectionError(str(error)) from None
        except (ConnectionError, TimeoutError) as error:
            own = f"if {settings.endpoint_host} is its own machine"
            rule = "with --node-rank 0" if settings.is_static else own
            hint = (
                f". An agent hosts there only {rule}, or with --rdzv-conf is_host=1, and admits "
                "other machines only if --nnodes is over 1"
            )
            raise RendezvousConnectionError(f"{error}{hint * settings.is_bare}") from None
        self.is_on_an_agent = mark is not None

    @property
    def is_host(self) -> bool:
        return self._server is not None

    def _open_unless_ending(self) -> tuple[rankstore.Store, bytes | None]:
        """A node of the next job may be here before the host of the last has gone."""
        deadline = time.monotonic() + self._settings.close_timeout
        while True:
            handle = self._open()
            with contextlib.suppress(rankstore.StoreResetError, rankstore.ConnectionLostError):
                mark = _mark_of(handle)
                if mark != _FINISHED or time.monotonic() > deadline:
                    return handle, mark
            handle.close()
            time.sleep(_PAUSE)

    def _connect(self) -> rankstore.Store:
        return rankstore.open(str(self._url), self._settings.read_timeout)

    def _host(self, url: Url) -> rankstore.Store:
        mark = "/".join(filter(None, [url.options.get("prefix"), _MARK]))
        # `close` says for how long the others may still use it.
        url = url.with_options(serve="true", mark=mark, linger=url.options.get("linger", "none"))
        self._server = rankstore.open(str(url), self._settings.read_timeout)
        # The store's own URL has the real port, if the endpoint's was 0.
        self._url = self._url.with_authority(Url(self._server.url).authority)
        return self._server

    def _open(self) -> rankstore.Store:
        settings = self._settings
        if not settings.is_bare:
            is_host = self._url.scheme == "tcp" and self._url.bool_option("serve")
            return self._host(self._url) if is_host else self._connect()
        is_master = settings.is_static and settings.node_rank == 0
        if settings.is_host is False or (
            settings.is_static and not (is_master or settings.is_host)
        ):
            return self._connect()
        host, port = self._url.endpoint()
        found = addresses.resolve(host)
        if not (found or settings.is_host or is_master or addresses.is_this_machine(host, [])):
            found = self._wait_for_name(host)
        if settings.is_host or addresses.is_this_machine(host, found):
            if not found:
                self._url = self._url.with_authority(f"127.0.0.1:{port}")
            return self._host_or_join(is_loopback=all(one.is_loopback for one in found))
        if port == 0:
            raise ValueError(f"--rdzv-endpoint {host}:0 is not this machine, so give its port")
        return self._host_in_case() if is_master else self._connect()

    def _wait_for_name(self, host: str) -> list[addresses.Address]:
        """A new pod's name takes a while to appear, and may turn out to be this one's."""
        began, has_warned = time.monotonic(), False
        while not (found := addresses.resolve(host)):
            waited = time.monotonic() - began
            if waited > (self._settings.read_timeout or 300):
                raise RendezvousConnectionError(
                    f"the name {host!r} is unknown here; give the endpoint's IP address instead"
                )
            if waited > _SOON and not has_warned:
                has_warned = True
                log.warning("the endpoint's name %r is unknown here; waiting for it", host)
            time.sleep(_PAUSE)
        return found

    def _host_here(self, is_loopback: bool) -> rankstore.Store:
        if self._settings.max_nodes > 1:
            return self._host(self._url.with_options(bind=addresses.EVERY_INTERFACE))
        host, _ = self._url.endpoint()
        # The machine's own name may mean loopback to us, and an interface to a worker's library.
        is_exact = is_loopback and host.lower() in ("localhost", "127.0.0.1", "::1")
        allow = None if self._url.has_credentials else ",".join(addresses.own_networks())
        options = {"bind": addresses.EVERY_INTERFACE, "allow": allow}
        server = self._host(self._url if is_exact else self._url.with_options(**options))
        server.set(_MARK, _FOR_ONE_NODE)
        return server

    def _host_or_join(self, is_loopback: bool) -> rankstore.Store:
        host, port = self._url.endpoint()
        try:
            server = self._host_here(is_loopback)
        except rankstore.StoreIOError as error:
            if error.address_in_use is None:
                raise
            if self._settings.is_host and self._settings.max_nodes > 1:
                message = f"is_host is set, but port {port} is in use; choose another"
                raise RendezvousConnectionError(message) from None
            if self._can_share(port):
                return self._connect()
            self._url, port = self._url.with_authority(f"{addresses.bracketed(host)}:0"), 0
            server = self._host_here(is_loopback)
        if port == 0:
            log.warning(
                "if the job hangs, run: rankstore status %s", self._url.without_credentials()
            )
        return server

    def _can_share(self, port: int) -> bool:
        """Whether to use the server that has the port. If not, a job of one node hosts its own."""
        is_alone, problem, remedy = self._settings.max_nodes == 1, "", "another port"
        for url in (str(self._url), str(self._url.with_authority(f"localhost:{port}"))):
            try:
                with rankstore.open(url, _SOON) as occupant:
                    mark, is_ours = _mark_of(occupant), "Leasing" in occupant.capabilities
            except rankstore.StoreError as error:
                problem = problem or str(error)
                if isinstance(error, rankstore.CredentialsRefusedError):
                    remedy = "the same token as that server, or another port"
                if isinstance(error, TimeoutError) and not is_alone and url != str(self._url):
                    # It may only be busy, or on its way out.
                    return True
                continue
            if is_alone:
                return mark is None and is_ours and not problem
            if mark == _FOR_ONE_NODE or problem:
                problem = "it serves this machine alone"
            elif mark is not None and self._settings.is_static and self._settings.run_id == NO_ID:
                problem = "another node 0 hosts there, which no --rdzv-id says is of this job"
            else:
                return True
            break
        if is_alone:
            return False
        raise RendezvousConnectionError(
            f"port {port} of this machine is in use, and {problem}; give all nodes {remedy}"
        )

    def _host_in_case(self) -> rankstore.Store:
        """The master's address may be forwarded to this machine, as a service's is."""
        endpoint, token = self._url, uuid.uuid4().hex
        try:
            self._host_here(is_loopback=False).set(token, "")
        except rankstore.StoreIOError as error:
            if error.address_in_use is None:
                raise
            if not self._can_share(endpoint.endpoint()[1]):
                self._url = endpoint.with_authority("localhost:0")
                return self._host_or_join(is_loopback=True)
        if self._server is not None and self._settings.max_nodes == 1:
            self._url = endpoint.with_authority(f"127.0.0.1:{endpoint.endpoint()[1]}")
        handle = self._connect()
        if self._server is not None and not handle.check([token]):
            _native.leave(self._server, 0)
            self._server = None
        return handle

    @property
    def url(self) -> Url:
        """As anyone but this agent would open the store. It has the password, if one was typed."""
        url = self._url if self._settings.token is None else self._url.without_credentials()
        return url.with_options(**dict.fromkeys((*_AGENT_OPTIONS, "wait_for_workers")))

    @property
    def shown_url(self) -> str:
        is_plain = self.is_host or self._settings.token is not None
        return str(self.url.without_credentials()) if is_plain else self.handle.url

    def url_for_workers(self, prefix: str) -> Url:
        parts = [self._url.options.get("prefix"), prefix]
        return self.url.with_options(prefix="/".join(filter(None, parts)))

    def is_refused(self) -> bool:
        """Whether the host's machine answers, and says that nothing listens at the endpoint."""
        try:
            socket.create_connection(self._url.endpoint(), timeout=_PAUSE).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def note_finished(self) -> None:
        if self._server is not None and self._settings.max_nodes > 1:
            self._server.set(_MARK, _FINISHED)

    def close(self, linger: float) -> None:
        """A host serves its clients for up to `linger`, so that they learn how the job ended."""
        for handle in (self.handle, self._server):
            if handle is not None:
                with contextlib.suppress(rankstore.StoreError):
                    _native.leave(handle, linger)
