"""Our subclass of torch's agent. All that we use of torchrun's private parts is in this file."""

import contextlib
import os
import signal
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from subprocess import Popen
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import RendezvousClosedError
from torch.distributed.elastic.utils import macros
from torch.distributed.launcher import api as launcher

from _rankstore_probe import IMPORTS_VARIABLE

from . import processes
from .flags import Flags
from .guard import Guard
from .handler import Handler
from .launch import Launch
from .lazy_imports import LazyImports
from .member import SucceededElsewhere
from .settings import log
from .standbys import Command, Standbys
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


def _is_script(spec: WorkerSpec) -> bool:
    """Whether the workers are a Python that runs a script or a module."""
    return isinstance(spec.entrypoint, str) and spec.args[:1] == ("-u",)


def _command(spec: WorkerSpec) -> list[str]:
    """What the workers run, without what differs among nodes: Python's path, and objects."""
    words = [word for word in spec.args if isinstance(word, str)]
    if not isinstance(spec.entrypoint, str):
        return [spec.get_entrypoint_name(), *words]
    return words[1:] if _is_script(spec) else [spec.entrypoint, *words]


def _recorder_variables() -> dict[str, str]:
    """What turns the flight recorder on, unless the user has chosen. Later versions have it on."""
    new, old = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
    if new in os.environ or old in os.environ or torch.__version__ >= "2.13":
        return {}
    return {new if torch.__version__ >= "2.8" else old: "2000"}


def _command_ahead(spec: WorkerSpec, local_rank: int) -> Command:
    """What torchrun will start, as far as that is known before an attempt."""
    variables = {
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": spec.local_world_size,
        "ROLE_NAME": spec.role,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_RUN_ID": spec.rdzv_handler.get_run_id(),
        "TORCHELASTIC_USE_AGENT_STORE": spec.rdzv_handler.use_agent_store,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        **_recorder_variables(),
    }
    words = [spec.entrypoint, *macros.substitute(list(spec.args), str(local_rank))]
    return Command(list(map(str, words)), {name: str(value) for name, value in variables.items()})


def _objection_to_standbys(spec: WorkerSpec) -> str | None:
    if not _is_script(spec) or str(spec.args[1]).startswith("-") and spec.args[1] != "-m":
        return "a standby needs a script or --module, and not --no-python, --run-path or a function"
    if getattr(spec, "virtual_local_rank", False):
        return "a standby does not work with --virtual-local-rank"
    if getattr(spec, "numa_options", None) is not None:
        return "a standby does not work with --numa-binding"
    if not _command_ahead(spec, 0).can_wait():
        return f"the probe does not get into {spec.entrypoint}"
    return None


@contextlib.contextmanager
def _starting_from(standbys: Standbys | None) -> Iterator[None]:
    """torchrun then gets a real child, whose id, signals and exit code are the worker's."""
    stock = SubprocessHandler._popen

    def popen(self: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
        files = enumerate([self._stdout, self._stderr], 1)
        outputs = [number if file is None else file.fileno() for number, file in files]
        standby = standbys and standbys.take(self.local_rank_id, args, env, outputs)
        return standby or stock(self, args, env)

    if standbys is not None:
        SubprocessHandler._popen = popen
    try:
        yield
    finally:
        if standbys is not None:
            SubprocessHandler._popen = stock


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
            run_id, self._guard = self._handler.get_run_id(), Guard()
            self._handler.launch = Launch(
                run_id, _command(spec), timeout, max(0, spec.max_restarts), self._guard.is_on
            )
            # The workers that had not been reaped at the last look.
            self._living: set[int] = set()
            self._imports: LazyImports | None = None
            self._standbys: Standbys | None = None
            self._witness: Witness | None = None
            self._has_workers = False
            # How this node's last workers failed, if they did, and why the job then has.
            self._failed: RunResult | None = None
            self._verdict = ""

        def run(self, *arguments: Any, **options: Any) -> Any:
            try:
                self._start_standbys(self._worker_group.spec)
                result = super().run(*arguments, **options)
            except SucceededElsewhere:
                return RunResult(state=WorkerState.SUCCEEDED)
            except Exception as error:
                self._handler.note_error(error)
                raise
            finally:
                self._stop_standbys()
                self._guard.close()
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

        def _start_standbys(self, spec: WorkerSpec) -> None:
            if not self._handler.has_standby:
                return
            if objection := _objection_to_standbys(spec):
                return log.warning("all workers start cold, despite standby=1: %s", objection)
            commands = [_command_ahead(spec, rank) for rank in range(spec.local_world_size)]
            self._imports = LazyImports(self._handler.url_of_own_keys)
            self._standbys = Standbys(commands, self._imports, self._guard)

        def _stop_standbys(self) -> None:
            standbys, self._standbys, self._imports = self._standbys, None, None
            if standbys is not None:
                standbys.close()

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
            if self._imports is not None:
                self._imports.node = None
            while True:
                try:
                    super()._rendezvous(group)
                    break
                except dist.DistError as error:
                    log.warning("the attempt could not assign its ranks: %s", error)
                    self._handler.abort(f"it could not assign its ranks: {error}")
            if self._imports is not None:
                self._imports.node = group.group_rank
            self._handler.note_ranks(group.workers[0].global_rank, group.workers[-1].global_rank)

        def _setup_local_watchdog(self, envs: dict[int, dict[str, str]]) -> None:
            # No other method sees each worker's variables before it starts.
            self._witness = Witness(self._handler.has_probe)
            for variables in envs.values():
                variables.update(self._handler.variables | self._witness.variables)
                if self._witness.variables:
                    variables.update(_recorder_variables())
                if self._imports is not None:
                    variables[IMPORTS_VARIABLE] = self._imports.path
            super()._setup_local_watchdog(envs=envs)

        def _start_workers(self, group: Any) -> Any:
            earlier, self._failed, self._has_workers = processes.children(), None, False
            try:
                with _starting_from(self._standbys):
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
            self._has_workers, self._living = True, set(pids.values())
            self._guard.add(self._living)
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

            def look_and_close(death_sig: int | None = None, timeout: float | None = None) -> None:
                self._hear_witness()
                self._handler.note_stopping()
                # After a worker's failure, torch would not keep to `--shutdown-timeout`.
                timeout = self._handler.launch.shutdown_timeout if timeout is None else timeout
                codes = {one.pid: one.poll() for one in workers if one.pid in self._living}
                deadline = time.monotonic() + timeout
                close(death_sig, timeout)
                # A shell may end at once, while the Python that it has started is still saving.
                if not _is_script(group.spec) and set(codes.values()) - {0}:
                    signalled = {pid for pid, code in codes.items() if code is None}
                    number = death_sig or signal.SIGTERM
                    processes.end_sessions(set(codes), signalled, number, deadline)
                self._forget_reaped_workers()

            workers = list(map(worker, pids))
            if self._witness is not None:
                self._witness.watch(workers)
            # When one worker fails, torch stops the others by this, and only then tells the agent.
            context.close = look_and_close

        def _forget_reaped_workers(self) -> None:
            reaped = set(filter(processes.is_reaped, self._living))
            self._living -= reaped
            self._guard.discard(reaped)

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
            self._forget_reaped_workers()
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
            self._stop_standbys()
            self._handler.finish(self._exit_barrier_timeout)

    return Agent


def install() -> None:
    """Has torchrun use our agent. It looks the class up only after it has made the handler."""
    stock = getattr(launcher, "LocalElasticAgent", None)
    is_known = all(hasattr(stock, name) for name in _OVERRIDDEN)
    if is_known and not hasattr(stock, "is_rankstores"):
        launcher.LocalElasticAgent = _subclass(stock)
