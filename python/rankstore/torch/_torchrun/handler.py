"""One agent's side of the job, as torchrun asks for it."""

import atexit
import contextlib
import json
import os
import time
import uuid
from datetime import timedelta
from typing import Any

from torch.distributed.elastic import rendezvous

import rankstore
from rankstore import _native
from rankstore._native import Url

from .._attempt import SERVER_VARIABLE
from .agent_store import AgentStore
from .settings import Settings, bracketed, log
from .worker_server import WorkerServer, is_hosted_by_agent

_UNNAMED = "none"
# An agent that hosts the store says so here.
_HOSTED = "torchrun/hosted"
# The options that describe this agent, and so must not reach its workers.
_AGENT_OPTIONS = ("serve", "bind", "linger", "rank", "world_size", "wait_for_workers")
_FIRST_REPORT = 10.0
_RAREST_REPORT = 600.0
# How often a wait looks at its deadline and at the store's health, in seconds.
_LOOK = 0.5
_TIME_TO_RESUME = 2.0


def _open(settings: Settings) -> rankstore.Store:
    url = settings.url
    may_host = settings.hosts_if_free or url.options.get("serve") == "true"
    if may_host and "linger" not in url.options:
        # A host that has finished serves for as long as the others need.
        url = url.with_options(linger="none")
    if settings.hosts_if_free:
        # Hosting fails if a server is there, or another agent of this machine was quicker.
        with contextlib.suppress(rankstore.StoreIOError):
            return rankstore.open(str(url.with_options(serve="true")), settings.read_timeout)
    return rankstore.open(str(url), settings.read_timeout)


class Handler(rendezvous.RendezvousHandler):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        try:
            self._store = _open(settings)
            self._is_host = _native.hosted_port(self._store) is not None
            if self._is_host:
                self._store.set(_HOSTED, "")
            self._is_store_on_an_agent = self._store.check([_HOSTED])
        except (ConnectionError, TimeoutError) as error:
            raise rendezvous.RendezvousConnectionError(str(error)) from None
        self._job = self._new_job()
        self._agent_store: AgentStore | None = None
        self._server: WorkerServer | None = None
        self._relay: _native.Relay | None = None
        self._has_left = self._has_finished = False
        self._store_missed_since: float | None = None
        if settings.max_restarts == 0 and settings.min_nodes < settings.max_nodes:
            self._warn_of_no_restarts()
        # torchrun skips `shutdown` after a signal.
        atexit.register(self._leave, "was stopped", ends_job=False)

    def _new_job(self) -> _native.Job:
        settings = self._settings
        membership = rankstore.Membership(
            self._store,
            settings.run_id,
            settings.min_nodes,
            settings.max_nodes,
            ttl=settings.ttl,
            label=settings.label,
            settle=settings.last_call_timeout,
            rejoin=settings.rejoin,
        )
        return _native.Job(self._store, membership, settings.run_id == _UNNAMED)

    def get_backend(self) -> str:
        return "rankstore"

    def get_run_id(self) -> str:
        return self._settings.run_id

    @property
    def use_agent_store(self) -> bool:
        return is_hosted_by_agent()

    def is_closed(self) -> bool:
        return self._job.is_closed

    def set_closed(self) -> None:
        self._leave("closed the job", ends_job=True)

    def shutdown(self) -> bool:
        return self._leave("has failed", ends_job=True)

    def num_nodes_waiting(self) -> int:
        has_guessed = self._agent_store is not None and self._agent_store.has_guessed
        return int(self._job.should_restart or has_guessed or self._has_lost_its_host())

    def next_rendezvous(self) -> Any:
        while True:
            generation = self._join()
            # Only now have the workers of all nodes stopped using the last server.
            if self._server is not None:
                self._server.stop()
            self._server = WorkerServer(self._settings.local_addr) if generation.rank == 0 else None
            try:
                host, port, attempt = self._share_address(generation)
                address = self._address_for_workers(host, port)
                break
            except rankstore.StoreError as error:
                log.warning("attempt %d could not begin: %s", generation.number, error)
        if self._agent_store is None:
            # We may have come a moment before the host's mark.
            with contextlib.suppress(rankstore.StoreError):
                self._is_store_on_an_agent = self._store.check([_HOSTED])
        self._tell_workers(attempt, host, port)
        server = f"{bracketed(host)}:{port}" if generation.rank == 0 else None
        self._job.set_note(server, None)
        self._agent_store = AgentStore(
            generation, lambda first, last: self._job.set_note(server, (first, last)), self._finish
        )
        return rendezvous.RendezvousInfo(
            self._agent_store, generation.rank, generation.size, address
        )

    def _share_address(self, generation: rankstore.Generation) -> tuple[str, int, str]:
        if self._server is not None:
            address = [self._server.host, self._server.port, uuid.uuid4().hex[:12]]
            generation.store.set("rankstore/address", json.dumps(address))
        host, port, attempt = json.loads(generation.store.get("rankstore/address"))
        return host, port, attempt

    def _address_for_workers(self, host: str, port: int) -> Any:
        if not self._settings.has_relay:
            return rendezvous.RendezvousStoreInfo(host, port)
        if self._relay is not None:
            self._relay.stop()
        # If node 0 is lost just now, this fails in time for the next attempt.
        upstream = f"tcp://{bracketed(host)}:{port}?timeout={max(self._settings.ttl, 10)}"
        self._relay = _native.Relay(upstream)
        return rendezvous.RendezvousStoreInfo("127.0.0.1", self._relay.port)

    def _tell_workers(self, attempt: str, host: str, port: int) -> None:
        """Sets the agent's environment, which the workers inherit."""
        url = self._url_for_workers(attempt)
        # Workers skip the relay: behind one, `rankstore status` cannot tell which ranks wait.
        server = Url(f"tcp://{bracketed(host)}:{port}?serve=false")
        server = server.with_options(prefix=url.options["prefix"])
        os.environ["RANKSTORE_URL"] = str(url)
        os.environ[SERVER_VARIABLE] = str(server) if is_hosted_by_agent() else ""

    def _url_for_workers(self, attempt: str) -> Url:
        url = self._settings.url
        if url.scheme == "tcp":
            # The store's own URL has the real port, if the endpoint's was 0.
            url = url.with_authority(Url(self._store.url).authority)
        parts = [url.options.get("prefix"), self._settings.run_id, f"attempt-{attempt}"]
        prefix = "/".join(filter(None, parts))
        return url.with_options(**dict.fromkeys(_AGENT_OPTIONS), prefix=prefix)

    def _join(self) -> rankstore.Generation:
        began = reported = time.monotonic()
        pause = _FIRST_REPORT
        while (generation := self._try_to_join()) is None:
            now = time.monotonic()
            is_spare = self._job.running == self._settings.max_nodes
            if self._has_lost_its_host():
                raise rendezvous.RendezvousConnectionError(
                    f"the node that hosts the store at {self._store.url} is lost, and the job "
                    "with it; to outlive any node, run `rankstore serve` there first"
                )
            if is_spare:
                began = now
            elif now - began > self._settings.join_timeout:
                raise rendezvous.RendezvousTimeoutError(
                    f"no attempt began in {now - began:.0f}s: {self._job.progress()}"
                )
            if now - reported > pause:
                what = "this node is a spare" if is_spare else self._job.progress()
                log.warning("job %r waits at %s: %s", self.get_run_id(), self._store.url, what)
                if is_spare and self._settings.max_restarts == 0 and pause == _FIRST_REPORT:
                    self._warn_of_no_restarts()
                reported, pause = now, min(2 * pause, _RAREST_REPORT)
        return generation

    def _try_to_join(self) -> rankstore.Generation | None:
        try:
            return self._job.join(_LOOK)
        except rankstore.ClosedError as error:
            if not self._job.has_succeeded:
                raise rendezvous.RendezvousClosedError(str(error)) from None
            if self.get_run_id() == _UNNAMED and self._job.came_late:
                # The success was that of the job before, whose last nodes were slow to finish.
                self._job = self._new_job()
                return None
            if self._job.has_taken_part:
                log.warning("the job has succeeded without this node")
                # torchrun crashes on the exception that is meant for this.
                raise SystemExit(0) from None
            raise rendezvous.RendezvousClosedError(
                f"the job {self.get_run_id()!r} has succeeded before; give each job a new "
                f"--rdzv-id, or run: rankstore jobs '{self._store.url}' --remove "
                f"'{self.get_run_id()}'"
            ) from None
        except rankstore.StoreError as error:
            raise rendezvous.RendezvousError(str(error)) from None

    def _has_lost_its_host(self) -> bool:
        """A store that an agent hosted never comes back."""
        is_remote = self._is_store_on_an_agent and not self._is_host
        if not (is_remote and self._job.seconds_out_of_touch > self._settings.ttl):
            self._store_missed_since = None
            return False
        # This process may only have been suspended, and be about to hear from the store.
        self._store_missed_since = self._store_missed_since or time.monotonic()
        return time.monotonic() - self._store_missed_since > _TIME_TO_RESUME

    def _finish(self, timeout: timedelta) -> bool:
        self._has_finished, has_warned = True, False
        deadline = time.monotonic() + timeout.total_seconds()
        while not self._job.finish(_LOOK):
            if time.monotonic() > deadline or self._has_lost_its_host():
                return False
            if self._job.seconds_out_of_touch > _FIRST_REPORT and not has_warned:
                has_warned = True
                log.warning("the workers are done; waiting to say so at %s", self._store.url)
        return True

    def _warn_of_no_restarts(self) -> None:
        log.warning(
            "--max-restarts is 0. A lost node can make this node's workers fail before the loss is "
            "noticed, and that ends the job. Allow restarts, so that it can recover."
        )

    def _leave(self, reason: str, ends_job: bool) -> bool:
        if self._has_left:
            return True
        self._has_left = True
        try:
            if not self._has_lost_its_host():
                self._job.leave(reason, ends_job)
                self._remove_workers_keys()
            return True
        except rankstore.StoreError as error:
            log.warning("cannot tell the others that this node is leaving: %s", error)
            return False
        finally:
            if self._server is not None:
                self._server.stop()
            # A host serves until the others have learnt how the job ended.
            with contextlib.suppress(rankstore.StoreError):
                if self._is_host and self._has_finished and ends_job and not self._job.is_closed:
                    log.warning("this node has finished, and hosts the store until the others have")
                    self._store.close()
                _native.leave(self._store, self._settings.close_timeout if ends_job else 0)

    def _remove_workers_keys(self) -> None:
        store = self._job.store(self.get_run_id())
        is_responsible = self._server is not None or not self._job.has_succeeded
        if self._job.is_closed and is_responsible and "PrefixDeletion" in store.capabilities:
            store.delete_prefix("attempt-")
