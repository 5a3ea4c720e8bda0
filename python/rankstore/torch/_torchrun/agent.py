"""Our subclass of torch's agent. All that we use of torchrun's private parts is in this file."""

import signal
import sys
import traceback
from argparse import Namespace
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.launcher import api as launcher

from . import processes
from .flags import Flags
from .handler import Handler
from .launch import Launch
from .member import SucceededElsewhere
from .settings import log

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
            self._handler.launch = Launch(run_id, _command(spec), timeout, spec.max_restarts > 0)

        def run(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super().run(*arguments, **options)
            except SucceededElsewhere:
                return RunResult(state=WorkerState.SUCCEEDED)
            finally:
                # torchrun skips this after a signal.
                self._handler.shutdown()

        def _invoke_run(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super()._invoke_run(*arguments, **options)
            except (SignalException, KeyboardInterrupt):
                self._handler.note_signal()
                raise

        def _rendezvous(self, group: Any) -> None:
            while True:
                try:
                    super()._rendezvous(group)
                    break
                except dist.DistError as error:
                    log.warning("the attempt could not assign its ranks: %s", error)
            self._handler.note_ranks(group.workers[0].global_rank, group.workers[-1].global_rank)

        def _setup_local_watchdog(self, envs: dict[int, dict[str, str]]) -> None:
            # No other method sees each worker's variables before it starts.
            for variables in envs.values():
                variables.update(self._handler.variables)
            super()._setup_local_watchdog(envs=envs)

        def _start_workers(self, group: Any) -> Any:
            earlier = processes.children()
            try:
                pids = super()._start_workers(group)
            except (SignalException, KeyboardInterrupt):
                # torchrun forgets the workers that it has started so far, and they would run on.
                processes.send(processes.children() - earlier, signal.SIGKILL)
                raise
            self._handler.note_started(pids.values())
            return pids

        def _monitor_workers(self, group: Any) -> Any:
            result = super()._monitor_workers(group)
            has_ended = result.state in (WorkerState.SUCCEEDED, WorkerState.FAILED)
            if has_ended and self._handler.is_superseded(result.is_failed()):
                # torchrun then finds nodes waiting, and restarts without counting it.
                return RunResult(state=WorkerState.HEALTHY)
            return result

        def _shutdown(self, *arguments: Any, **options: Any) -> None:
            self._handler.note_stopping()
            super()._shutdown(*arguments, **options)

        def _exit_barrier(self) -> None:
            # torch's health check counts an agent in its barrier as alive.
            self._in_exit_barrier = True
            self._handler.finish(self._exit_barrier_timeout)

    return Agent


def install() -> None:
    """Has torchrun use our agent. It looks the class up only after it has made the handler."""
    stock = getattr(launcher, "LocalElasticAgent", None)
    is_known = all(hasattr(stock, name) for name in _OVERRIDDEN)
    if is_known and not hasattr(stock, "is_rankstores"):
        launcher.LocalElasticAgent = _subclass(stock)
