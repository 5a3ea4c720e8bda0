"""An agent as a member of its job: it waits for attempts, and learns how the job has ended."""

import functools
import time

from torch.distributed.elastic import rendezvous

import rankstore
from rankstore import _native

from . import addresses
from .job_store import JobStore
from .launch import Launch
from .settings import Settings, log

_FIRST_REPORT = 10.0
_RAREST_REPORT = 600.0
# How often a wait looks at its deadline and at the store's health, in seconds.
_LOOK = 0.5
_LEAST_REJOIN = 90.0


class SucceededElsewhere(SystemExit):
    """The job has succeeded without this node. torchrun crashes on its own exception for that."""


class Member:
    def __init__(self, settings: Settings, store: JobStore, launch: Launch) -> None:
        self._settings, self._store, self._launch = settings, store, launch
        self.name = launch.job_name(store.is_on_an_agent)
        self.job = self._new_job()
        self._has_run, self._probed = False, 0.0

    def _new_job(self) -> _native.Job:
        settings, launch = self._settings, self._launch
        # After a signal, a node may wait for the leaving one, for its grace, and for its workers.
        rejoin = max(_LEAST_REJOIN, 3 * launch.shutdown_timeout)
        membership = rankstore.Membership(
            self._store.handle,
            self.name,
            settings.min_nodes,
            settings.max_nodes,
            ttl=settings.ttl,
            label=settings.label,
            settle=settings.last_call_timeout,
            rejoin=rejoin if settings.rejoin is None else settings.rejoin,
        )
        return _native.Job(
            self._store.handle,
            membership,
            is_repeatable=not launch.has_id,
            node_rank=settings.node_rank,
            launch=launch.digest,
            grace=launch.shutdown_timeout,
            memory=settings.join_timeout,
            max_restarts=launch.max_restarts,
            hosts_store=self._store.is_host,
            has_guard=launch.has_guard,
            stall_warning=settings.stall_warning,
            stall_restart=settings.stall_restart,
        )

    def join(self, culprit: str | None) -> rankstore.Generation:
        """If this node's last workers have failed, `culprit` is the likeliest among them."""
        began = reported = time.monotonic()
        pause = _FIRST_REPORT
        while (generation := self._try_to_join()) is None:
            if culprit is not None:
                self._check_store_after_failure(culprit)
            self.check_host()
            now, role = time.monotonic(), self._role_without_seat()
            if role or self.is_host_away:
                began = now
            elif now - began > self._settings.join_timeout:
                cause = self.job.verdicts().last_cause
                raise rendezvous.RendezvousTimeoutError(
                    f"{f'{cause}; ' * bool(cause)}no attempt began in {now - began:.0f}s: "
                    f"{self._progress()}"
                )
            if now - reported > pause:
                what = role or self._progress()
                log.warning("job %r waits at %s: %s", self.name, self._store.shown_url, what)
                reported, pause = now, min(2 * pause, _RAREST_REPORT)
        return generation

    def _role_without_seat(self) -> str | None:
        """Why this node may wait with no deadline, if it may."""
        status = self.job.status()
        if self.is_host_away or not status.is_running or status.silence:
            return None
        if status.is_drained:
            return "this node is drained"
        if self.job.verdicts().is_bad_host:
            return "this node is a spare of last resort"
        return "this node is a spare" if status.is_full else None

    def _check_store_after_failure(self, culprit: str) -> None:
        """A job without restarts goes on only if an attempt can form at once."""
        verdicts, url = self.job.verdicts(), self._store.shown_url
        if verdicts.max_restarts != 0:
            return
        if self.is_host_away or self.has_host_ended():
            what = f"{verdicts.store_host or 'the node'}, which hosts its store at {url}, is lost"
        elif self.job.status().seconds_out_of_touch > self._settings.ttl:
            what = f"{culprit}; its store at {url} does not answer"
        else:
            return
        message = f"the job has failed: {what}, and with --max-restarts 0 it does not wait"
        raise rendezvous.RendezvousClosedError(message)

    def note_attempt(self) -> None:
        most_restarts = self.job.verdicts().max_restarts
        if not self._has_run and self._launch.max_restarts not in (None, most_restarts):
            log.warning("another node's --max-restarts gives the job %s restarts", most_restarts)
        if not self._has_run and (most := self.job.status().max_nodes) > self._settings.max_nodes:
            log.warning("another node's --nnodes lets the job have up to %d nodes", most)
        self._has_run = True

    def _progress(self) -> str:
        if self.is_host_away:
            return "the agent that hosts the store is away, and may come back"
        progress = self.job.progress()
        if self.name != self._launch.run_id:
            return f"{progress}. Without an --rdzv-id, only nodes with the same command meet"
        if self._store.is_host and (own := addresses.outer_addresses()):
            host, port = self._store.url.endpoint()
            if all(address.is_loopback for address in addresses.resolve(host)):
                there = f"{addresses.bracketed(own[0])}:{port}"
                return f"{progress}. To other machines, this endpoint is {there}"
        return progress

    def _try_to_join(self) -> rankstore.Generation | None:
        try:
            return self.job.join(_LOOK)
        except rankstore.ClosedError as error:
            status = self.job.status()
            if not status.is_closed or status.failure is not None:
                raise rendezvous.RendezvousClosedError(str(error)) from None
            if not self._launch.has_id and status.came_late and not self._has_run:
                # The success was that of the job before, whose last nodes were slow to finish.
                self.job = self._new_job()
                return None
            raise self._end_without_workers(status) from None
        except rankstore.StoreError as error:
            raise rendezvous.RendezvousError(str(error)) from None

    def _end_without_workers(self, status: _native.JobStatus) -> BaseException:
        objection = self._launch.objection(status.launch, has_waited=status.has_taken_part)
        if self._has_run or objection is None:
            log.warning("the job has succeeded without this node")
            return SucceededElsewhere(0)
        removal = f", or run: rankstore jobs '{self._store.shown_url}' --remove '{self.name}'"
        error: Exception = rendezvous.RendezvousClosedError(
            f"the job {self.name!r} has succeeded, and this node has run nothing: {objection}; "
            f"give each job a new --rdzv-id{removal * self._launch.has_id}"
        )
        return error

    @property
    def is_host_away(self) -> bool:
        """Whether another agent hosts the store, and that has not answered for a `ttl`."""
        is_remote = self._store.is_on_an_agent and not self._store.is_host
        return is_remote and self.job.status().seconds_out_of_touch > self._settings.ttl

    def has_host_ended(self) -> bool:
        """Whether the agent that hosted the store is known to be gone, and not just unheard."""
        is_remote = self._store.is_on_an_agent and not self._store.is_host
        is_late = self.job.status().seconds_out_of_touch > self._settings.ttl / 3
        # A large job must not flood that machine with connections.
        if not (is_remote and is_late) or time.monotonic() < self._probed + self._settings.ttl / 10:
            return False
        self._probed = time.monotonic()
        return self._store.is_refused()

    def check_host(self) -> None:
        """Fails once the agent that hosts the store has had `join_timeout` to come back."""
        seconds = self.job.status().seconds_out_of_touch
        if self.is_host_away and seconds > self._settings.join_timeout:
            raise rendezvous.RendezvousConnectionError(
                f"the node that hosts the store at {self._store.shown_url} has been away for "
                f"{seconds:.0f}s; to outlive any node, run `rankstore serve` outside the job"
            )

    def finish(self, attempt: _native.Attempt, timeout: float) -> None:
        """Says that the workers have succeeded, and waits for the other nodes' to."""
        self._store.note_finished()
        began = heard = ran = time.monotonic()
        warn_once = functools.cache(log.warning)
        while not self.job.finish(_LOOK):
            now, status = time.monotonic(), self.job.status()
            heard, ran = heard if status.silence else now, now if status.is_running else ran
            if now - ran > self._settings.join_timeout:
                message = "this node has finished, but the others have not begun another attempt"
                raise rendezvous.RendezvousTimeoutError(message)
            if status.silence and now - heard > timeout:
                self.leave(f"has finished, but {status.silence}", fails_job=True)
                raise rendezvous.RendezvousClosedError(f"the job has failed: {status.silence}")
            if self.is_host_away and attempt.have_all_finished():
                return
            if self.is_host_away and self.has_host_ended():
                return log.warning("this node has finished, but the store has gone with its host")
            if status.seconds_out_of_touch > _FIRST_REPORT:
                warn_once("the workers are done; waiting to say so at %s", self._store.shown_url)
            if now - began > timeout and not status.silence:
                if not self._store.is_host:
                    return log.warning("this node has finished, and waits no longer for the others")
                warn_once("this node has finished, and hosts the store until the others have")
        if (status := self.job.status()).failure is not None:
            message = f"this node's workers succeeded, but the job has failed: {status.failure}"
            if not status.is_orderly:
                raise rendezvous.RendezvousClosedError(message)
            # The workers did what the signal asked of them.
            log.warning("%s", message)

    def leave(self, reason: str, fails_job: bool, is_first_node: bool = False) -> bool:
        """Says whether the others have been told."""
        try:
            self.job.leave(reason, fails_job)
            status, store = self.job.status(), self.job.store(self.name)
            is_responsible = status.is_closed and (is_first_node or status.failure is not None)
            if is_responsible and "PrefixDeletion" in store.capabilities:
                store.delete_prefix("attempt-")
        except rankstore.StoreError as error:
            log.warning("cannot tell the others that this node is leaving: %s", error)
            return False
        return True
