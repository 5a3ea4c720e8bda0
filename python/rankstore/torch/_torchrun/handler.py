"""One agent's attempts, as torchrun and our agent ask for them."""

import atexit
import os
from typing import Any

from torch.distributed.elastic import rendezvous

import rankstore
from rankstore import _native
from rankstore._native import Url

from .._attempt import SERVER_VARIABLE
from .._store import Store
from . import addresses, plain
from .attempt_servers import AttemptServers
from .job_store import JobStore
from .launch import Launch
from .member import Member
from .pauser import Pauser
from .settings import Settings, is_hosted_by_agent, log
from .witness import End

# torchrun's default, for an agent that does not tell us its own.
_EXIT_BARRIER_TIMEOUT = 300.0


class Handler(rendezvous.RendezvousHandler):
    def __init__(self, settings: Settings) -> None:
        # Our agent replaces it, before the first attempt.
        self.launch = Launch(settings.run_id)
        # What the workers of this attempt get, beyond torchrun's own.
        self.variables: dict[str, str] = {}
        self._settings, self._store = settings, JobStore(settings)
        self._environment = plain.Environment()
        self._joined: Member | None = None
        self._attempt: _native.Attempt | None = None
        self._servers: AttemptServers | None = None
        self._relay: _native.Server | None = None
        self._pauser: Pauser | None = None
        self._has_finished = self._was_signalled = self._has_left = False
        # Whether torchrun is told to restart, and whether that is since workers have failed.
        self._must_restart = self._has_failed = False
        # The likeliest culprit among this node's last workers, and what has failed this agent.
        self._culprit: str | None = None
        self._error: Exception | None = None
        # A stock agent skips `shutdown` after a signal.
        atexit.register(self._leave_after_signal)

    @property
    def _member(self) -> Member:
        self._joined = self._joined or Member(self._settings, self._store, self.launch)
        return self._joined

    # What torchrun asks of any backend.

    def get_backend(self) -> str:
        return "rankstore"

    def get_run_id(self) -> str:
        return self._settings.run_id

    @property
    def use_agent_store(self) -> bool:
        return is_hosted_by_agent()

    def is_closed(self) -> bool:
        return self._joined is not None and self._joined.job.status().is_closed

    def set_closed(self) -> None:
        self._leave("closed the job", fails_job=not self._has_finished)

    def shutdown(self) -> bool:
        if self._was_signalled:
            return self._leave_after_signal()
        reason = "has failed" if self._error is None else f"has failed: {self._error}"
        return self._leave(reason, fails_job=not self._has_finished)

    def num_nodes_waiting(self) -> int:
        if self._attempt is not None and self._member.has_host_ended():
            self._attempt.note_store_has_gone()
        if self._pauser is not None and self._pauser.is_pausing:
            self._member.check_host()
        self._must_restart |= bool(self._attempt and self._attempt.should_restart())
        return int(self._must_restart)

    def next_rendezvous(self) -> Any:
        self._stop_pauser()
        if self._attempt is not None and not self._must_restart:
            # An agent that is not ours restarts unasked only if its workers have failed.
            self.note_failed()
        culprit = self._culprit if self._has_failed else None
        self._attempt = self._culprit = None
        self._must_restart = self._has_failed = False
        while True:
            generation, culprit = self._member.join(culprit), None
            try:
                attempt = self._begin(generation)
                address = self._address_for_workers(attempt)
                break
            except rankstore.InvalidArgumentError as error:
                raise rendezvous.RendezvousConnectionError(str(error)) from None
            except rankstore.StoreError as error:
                log.warning("attempt %d could not begin: %s", generation.number, error)
                self.abort(f"it could not begin: {error}")
        self._member.note_attempt()
        self._attempt, self.variables = attempt, self._variables_for(generation, attempt)
        store = Store(generation.store)
        if self.launch.command is None:
            plain.warn_once()
            if self._settings.has_standby:
                log.warning("standby=1 has no effect, since this agent is not rankstore's")
            self._environment.update(self.variables)
            store = plain.BarrierWatch(generation.store, lambda: self.finish(_EXIT_BARRIER_TIMEOUT))
        return rendezvous.RendezvousInfo(store, generation.rank, generation.size, address)

    # What our agent tells and asks.

    def note_ranks(self, first: int, last: int) -> None:
        self._member.job.set_ranks(first, last)

    @property
    def has_probe(self) -> bool:
        return self._settings.has_probe

    @property
    def has_standby(self) -> bool:
        return self._settings.has_standby

    @property
    def url_of_own_keys(self) -> Url:
        return self._store.url_for_workers(self._member.name)

    def note_started(
        self, pids: dict[int, int], world_size: int, probes: _native.Probes | None
    ) -> None:
        """`pids` are by rank."""
        if self._attempt is not None:
            self._pauser = Pauser(self._attempt, pids.values())
            port = self._relay.port if self._relay else self._attempt.port
            self._member.job.watch(probes, pids, port, world_size)

    def note_signal(self) -> None:
        self._was_signalled = True
        if self._attempt is not None and not self._has_finished:
            self._member.job.give_notice("was stopped")

    def note_stopping(self) -> None:
        if self._pauser is not None:
            self._pauser.note_stopping()

    def note_ends(self, ends: list[End]) -> None:
        if self._pauser is not None and self._pauser.is_pausing:
            ends = [end for end in ends if not end.is_stopped]
        self._culprit = self._member.job.report(ends)

    def note_failed(self) -> None:
        self._must_restart = self._has_failed = True
        if self._culprit is None:
            self.note_ends([End()])

    def note_error(self, error: Exception) -> None:
        self._error = error

    def abort(self, reason: str) -> None:
        self._attempt = None
        self._member.job.abort(reason)

    def is_superseded(self) -> bool:
        """Whether workers that have succeeded should start again in the next attempt."""
        self._must_restart = bool(self._attempt and self._attempt.is_superseded())
        return self._must_restart

    def finish(self, timeout: float) -> None:
        self._stop_pauser()
        self._has_finished = True
        if self._attempt is not None:
            self._member.finish(self._attempt, timeout)

    # Beginning an attempt.

    def _begin(self, generation: rankstore.Generation) -> _native.Attempt:
        # Only now have the workers of all nodes stopped using the last servers.
        self._stop_servers()
        if generation.rank == 0:
            self._servers = AttemptServers(self._settings, self._store)
        return self._member.job.begin(generation, self._servers)

    def _address_for_workers(self, attempt: _native.Attempt) -> Any:
        if not self._settings.has_relay:
            return rendezvous.RendezvousStoreInfo(attempt.host, attempt.port)
        # If node 0 is lost just now, this fails in time for the next attempt.
        server = f"tcp://:{attempt.secret}@{addresses.bracketed(attempt.host)}:{attempt.port}"
        self._relay = _native.Server.relay(f"{server}?timeout={max(self._settings.ttl, 10)}")
        return rendezvous.RendezvousStoreInfo("127.0.0.1", self._relay.port)

    def _variables_for(
        self, generation: rankstore.Generation, attempt: _native.Attempt
    ) -> dict[str, str]:
        url = self._store.url_for_workers(f"{self._member.name}/attempt-{attempt.id}")
        # Workers skip the relay: behind one, `rankstore status` cannot tell which ranks wait.
        server = Url(f"tcp://{addresses.bracketed(attempt.host)}:{attempt.port}?serve=false")
        server = server.with_options(prefix=url.options["prefix"])
        variables = {
            "RANKSTORE_URL": str(url),
            "RANKSTORE_ATTEMPT": str(generation.number),
            "TORCHELASTIC_RESTART_COUNT": str(generation.number - 1),
            SERVER_VARIABLE: str(server) if is_hosted_by_agent() else "",
        }
        peer = attempt.outer_address if generation.size > 1 else None
        is_chosen = "GLOO_SOCKET_IFNAME" in os.environ
        if peer and not is_chosen and (interface := addresses.interface_for_gloo(peer)):
            variables["GLOO_SOCKET_IFNAME"] = interface
        return variables

    # Leaving.

    def _stop_pauser(self) -> None:
        pauser, self._pauser = self._pauser, None
        if pauser is not None:
            pauser.stop()

    def _stop_servers(self) -> None:
        if self._relay is not None:
            self._relay.stop()
        if self._servers is not None:
            self._servers.stop()
        self._relay = self._servers = None

    def _leave_after_signal(self) -> bool:
        return self._leave("was stopped", fails_job=False)

    def _leave(self, reason: str, fails_job: bool) -> bool:
        if self._has_left:
            return True
        self._has_left = True
        atexit.unregister(self._leave_after_signal)
        self._stop_pauser()
        self._environment.restore()
        try:
            is_first = self._servers is not None
            has_told = self._joined is None or self._joined.leave(reason, fails_job, is_first)
            if self._attempt is not None and (is_first or self._store.is_host):
                self._serve_those_who_save(self._attempt)
            return has_told
        finally:
            self._stop_servers()
            self._store.close(self._settings.close_timeout if self.is_closed() else 0)

    def _serve_those_who_save(self, attempt: _native.Attempt) -> None:
        grace = self.launch.shutdown_timeout
        is_orderly = self._was_signalled or self._member.job.status().is_orderly
        if is_orderly and not attempt.wait_until_all_have_stopped(min(grace, 1)):
            log.warning(
                "this node serves the others for up to %gs more, since their workers may be "
                "saving; signal it again to end that",
                grace,
            )
            attempt.wait_until_all_have_stopped(grace)
