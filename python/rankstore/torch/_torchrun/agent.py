"""Our subclass of torch's agent. All that we use of torchrun's private parts is in this file."""

import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from subprocess import Popen
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousClosedError
from torch.distributed.launcher import api as launcher

from . import processes
from .flags import Flags
from .handler import Handler
from .launch import Launch
from .member import SucceededElsewhere
from .settings import log
from .witness import End, Witness, Worker

_OVERRIDDEN = (
    "_exit_barrier",
    "_invoke_run",
    "_monitor_workers",
    "_rendezvous",
    "_setup_local_watchdog",
    "_shutdown",
    "_start_workers",
)


def flags_of_this_launch() -> Flags:
    """torchrun keeps `--node-rank` and `--master-addr` from a backend, so we ask its frames."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        args = frame.f_locals.get("args") if frame.f_code.co_name == "run" else None
        if isinstance(args, Namespace) and hasattr(args, "training_script_args"):
            return getattr(args, "rankstore_flags", None) or Flags.read(args)
    return Flags()


def _command(spec: WorkerSpec) -> list[str]:
    """What the workers run, without what differs among nodes: Python's path, and objects."""
    words = [word for word in spec.args if isinstance(word, str)]
    if not isinstance(spec.entrypoint, str):
        return [spec.get_entrypoint_name(), *words]
    return words[1:] if words[:1] == ["-u"] else [spec.entrypoint, *words]


def _recorder_variables() -> dict[str, str]:
    """What turns the flight recorder on, unless the user has chosen. Later versions have it on."""
    new, old = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
    if new in os.environ or old in os.environ or torch.__version__ >= "2.13":
        return {}
    return {new if torch.__version__ >= "2.8" else old: "2000"}


def _poller(context: Any, local_rank: int) -> Callable[[], int | None]:
    if hasattr(context, "subprocess_handlers"):
        return cast(Popen[bytes], context.subprocess_handlers[local_rank].proc).poll
    workers = context._pc.processes

    def poll() -> int | None:
        # Where workers are functions, torch terminates the others before it tells of a failure.
        codes: list[int | None] = [worker.exitcode for worker in workers]
        code, has_other_failure = codes[local_rank], set(codes) - {None, 0, -signal.SIGTERM}
        return None if code == -signal.SIGTERM and has_other_failure else code

    return poll


def _subclass(stock: Any) -> Any:
    class Agent(stock):
        is_rankstores = True

        def __new__(cls, spec: WorkerSpec, *arguments: Any, **options: Any) -> Any:
            if isinstance(spec.rdzv_handler, Handler):
                return super().__new__(cls)
            # A later launch in this process has another backend.
            return stock(spec, *arguments, **options)

        def __init__(self, spec: WorkerSpec, *arguments: Any, **options: Any) -> None:
            super().__init__(spec, *arguments, **options)
            self._handler: Handler = spec.rdzv_handler
            # An older torchrun has no `--shutdown-timeout`, and always allows the default.
            timeout = getattr(self, "_shutdown_timeout", Launch.shutdown_timeout)
            run_id = self._handler.get_run_id()
            self._handler.launch = Launch(
                run_id, _command(spec), timeout, max(0, spec.max_restarts)
            )
            self._witness: Witness | None = None
            self._has_workers = False
            # How this node's last workers failed, if they did, and why the job then has.
            self._failed: RunResult | None = None
            self._verdict = ""

        def run(self, *arguments: Any, **options: Any) -> Any:
            try:
                result = super().run(*arguments, **options)
            except SucceededElsewhere:
                return RunResult(state=WorkerState.SUCCEEDED)
            except Exception as error:
                self._handler.note_error(error)
                raise
            finally:
                # torchrun skips this after a signal.
                self._handler.shutdown()
            if not self._verdict:
                return result
            # torch's message knows only this node's workers, which may have been taken along.
            failure = ChildFailedError(
                self._worker_group.spec.get_entrypoint_name(), result.failures
            )
            failure.args = (f"{failure}\n{self._verdict}",)
            raise failure

        def _invoke_run(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super()._invoke_run(*arguments, **options)
            except (SignalException, KeyboardInterrupt):
                self._dismiss_witness()
                self._handler.note_signal()
                raise
            except RendezvousClosedError as error:
                if self._failed is None:
                    raise
                self._handler.note_error(error)
                self._worker_group.state, self._verdict = WorkerState.FAILED, str(error)
                return self._failed

        def _rendezvous(self, group: Any) -> None:
            while True:
                try:
                    super()._rendezvous(group)
                    break
                except dist.DistError as error:
                    log.warning("the attempt could not assign its ranks: %s", error)
                    self._handler.abort(f"it could not assign its ranks: {error}")
            self._handler.note_ranks(group.workers[0].global_rank, group.workers[-1].global_rank)

        def _setup_local_watchdog(self, envs: dict[int, dict[str, str]]) -> None:
            # No other method sees each worker's variables before it starts.
            self._witness = Witness(self._handler.has_probe)
            for variables in envs.values():
                variables.update(self._handler.variables | self._witness.variables)
                if self._witness.variables:
                    variables.update(_recorder_variables())
            super()._setup_local_watchdog(envs=envs)

        def _start_workers(self, group: Any) -> Any:
            earlier, self._failed, self._has_workers = processes.children(), None, False
            try:
                pids = super()._start_workers(group)
            except (SignalException, KeyboardInterrupt, OSError) as error:
                # torchrun forgets the workers that it has started so far, and they would run on.
                processes.send(processes.children() - earlier, signal.SIGKILL)
                if not isinstance(error, OSError):
                    raise
                # A missing program or a full disk may be this host's alone.
                self._dismiss_witness()
                self._handler.note_ends([End(exceptions=[f"it could not start: {error}"])])
                self._handler.note_failed()
                return {}
            self._has_workers = True
            ranked = {
                group.workers[local_rank].global_rank: pid for local_rank, pid in pids.items()
            }
            probes = self._witness.probes if self._witness else None
            self._handler.note_started(ranked, group.workers[0].world_size, probes)
            try:
                self._watch(group, pids)
            except AttributeError as error:
                log.warning("with this PyTorch, a failure is not traced to its worker: %s", error)
            return pids

        def _watch(self, group: Any, pids: dict[int, int]) -> None:
            context, close = self._pcontext, self._pcontext.close

            def worker(local_rank: int) -> Worker:
                rank, poll = group.workers[local_rank].global_rank, _poller(context, local_rank)
                return Worker(rank, pids[local_rank], poll, context.error_files[local_rank])

            def look_and_close(*arguments: Any, **options: Any) -> None:
                self._hear_witness()
                close(*arguments, **options)

            if self._witness is not None:
                self._witness.watch(map(worker, pids))
            # When one worker fails, torch stops the others by this, and only then tells the agent.
            context.close = look_and_close

        def _hear_witness(self) -> None:
            if self._witness is not None:
                self._handler.note_ends(self._witness.look())
            self._dismiss_witness()

        def _dismiss_witness(self) -> None:
            witness, self._witness = self._witness, None
            if witness is not None:
                witness.close()

        def _monitor_workers(self, group: Any) -> Any:
            if not self._has_workers:
                return RunResult(state=WorkerState.HEALTHY)
            result = super()._monitor_workers(group)
            if result.is_failed():
                self._failed = result
                self._handler.note_failed()
            elif not (result.state == WorkerState.SUCCEEDED and self._handler.is_superseded()):
                return result
            # torchrun then finds nodes waiting, and restarts without counting. The job counts.
            return RunResult(state=WorkerState.HEALTHY)

        def _shutdown(self, *arguments: Any, **options: Any) -> None:
            self._hear_witness()
            self._handler.note_stopping()
            super()._shutdown(*arguments, **options)

        def _exit_barrier(self) -> None:
            # torch's health check counts an agent in its barrier as alive.
            self._in_exit_barrier = True
            self._hear_witness()
            self._handler.finish(self._exit_barrier_timeout)

    return Agent


def install() -> None:
    """Has torchrun use our agent. It looks the class up only after it has made the handler."""
    stock = getattr(launcher, "LocalElasticAgent", None)
    is_known = all(hasattr(stock, name) for name in _OVERRIDDEN)
    if is_known and not hasattr(stock, "is_rankstores"):
        launcher.LocalElasticAgent = _subclass(stock)
