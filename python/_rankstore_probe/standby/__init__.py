"""A worker that has started early. Its agent's end is `rankstore.torch._torchrun.standbys`.

It is the real command. Just before the script's first line, it makes the imports with which the
script begins, then the lazy ones that earlier workers have made, and waits for its attempt. It
waits sooner if an import needs the attempt. In doubt, it replaces itself with a cold start.
"""

import importlib
import os
import signal
import socket
import sys
from types import FrameType
from typing import Any

from .. import IMPORTS_VARIABLE, STANDBY_VARIABLE, VARIABLE, start_probe
from ..imports import CUT, Recorder
from . import doubts, script, sources
from .agent import Agent, Start
from .calls import Calls, place
from .doubts import Doubt
from .lazy import LazyImports
from .output import HeldOutput
from .variables import Variables

# As the value of `STANDBY_VARIABLE`, it asks only whether a standby could wait.
TRIAL = "trial"
_LOOK_INTERVAL = 0.5


def start() -> None:
    # The script's folder is not on the path yet, and may have modules with the names of Python's.
    for name in ("calls", "ends"):
        importlib.import_module(f"..{name}", __name__)

    environment = dict(os.environ)
    descriptor = os.environ.pop(STANDBY_VARIABLE)
    if os.environ.pop(VARIABLE) != str(os.getppid()):
        raise ChildProcessError
    if descriptor == TRIAL:
        return sys.settrace(lambda frame, *_: os._exit(0) if _is_main(frame) else None)
    # A spare may still ignore these, but torchrun handles them before it starts a worker.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_IGN:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
    Standby(Agent(socket.socket(fileno=int(descriptor))), environment).start()


def _is_main(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


class Standby:
    def __init__(self, agent: Agent, environment: dict[str, str]) -> None:
        self._agent, self._environment, self._folder = agent, environment, os.getcwd()
        self._recorder = Recorder(os.environ.pop(IMPORTS_VARIABLE))
        self._sources = sources.Sources(self._recorder.sought)
        self._variables, self._calls = Variables(self._wait_in_import), Calls(self._wait_in_import)
        self._lazy = LazyImports(self._recorder, self._variables, self._sources)
        self._output = HeldOutput()
        self._is_waiting = self._has_woken = False

    def start(self) -> None:
        self._recorder.is_on = False
        self._recorder.start()
        self._variables.withhold()
        if sys.orig_argv[2] == "-m":
            self._check_trace_after_packages()
        sys.settrace(self._on_call)

    def _check_trace_after_packages(self) -> None:
        """The script's packages are imported before it begins, and may start a debugger."""
        runpy: Any = importlib.import_module("runpy")
        stock = runpy._get_module_details

        def find_script(*arguments: Any) -> Any:
            runpy._get_module_details = stock
            found = stock(*arguments)
            if not self._has_woken and sys.gettrace() != self._on_call:
                self._give_up(Doubt("an import has called sys.settrace"))
            return found

        runpy._get_module_details = find_script

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not _is_main(frame):
            return self._calls.trace(frame, event, argument)
        try:
            imports, rest = script.split(frame.f_code.co_filename)
            sys.settrace(self._calls.trace)
            sys.call_tracing(exec, (imports, frame.f_globals))
        except BaseException as error:
            if self._has_woken:
                raise
            is_doubt = isinstance(error, Doubt)
            self._give_up(Doubt(error if is_doubt else f"its imports have raised {error!r}"))
        if not self._has_woken:
            self._wait(rest)
        return None

    def _wait_in_import(self, what: str) -> None:
        where = f"{place(sys._getframe())}, which {what}"
        if self._has_woken:
            return
        if self._is_waiting:
            self._begin_again(Doubt(f"it needs the attempt at {where}"))
        self._wait(where)

    def _wait(self, where: str | None) -> None:
        """Returns as a worker. From `where` on, the script's imports were not made ahead."""
        self._is_waiting = True
        # A debugger that an import has started stays.
        if sys.gettrace() in (self._on_call, self._calls.trace):
            sys.settrace(None)
        self._calls.stop()
        try:
            self._check_process()
            self._sources.note()
            start = self._import_until_start()
        except Exception as error:
            self._give_up(error)
        try:
            self._sources.check()
            self._lazy.check()
            self._output.release(start.stdout, start.stderr)
        except Exception as error:
            self._start_cold(start, error)
        self._variables.reveal(start.variables)
        self._has_woken = self._recorder.is_on = True
        self._agent.say_started(f"warm up to {where}, and cold from there" if where else "warm")
        start_probe()

    def _check_process(self) -> None:
        self._variables.check()
        self._output.check()
        doubts.check_process()

    def _import_until_start(self) -> Start:
        told = None
        while (start := self._agent.receive(0 if told is None else _LOOK_INTERVAL)) is None:
            try:
                while not self._agent.has_called() and self._lazy.import_next():
                    self._check_process()
                self._lazy.check()
            except Exception as error:
                self._begin_again(error)
            if told != self._lazy.count:
                told = self._lazy.count
                self._agent.say_ready(told)
        return start

    def _begin_again(self, why: Exception) -> None:
        """For a lazy import that has gone wrong, which cannot be undone."""
        self._recorder.write(CUT + self._lazy.latest, set())
        if CUT + self._lazy.latest not in self._recorder.read():
            self._give_up(why)
        self._agent.say_left_out(self._lazy.latest, str(why))
        self._output.discard()
        self._agent.keep_through_exec()
        self._exec(self._environment)

    def _give_up(self, why: Exception) -> Any:
        # The agent ends this process, unless it has just made it a worker.
        self._agent.say_given_up(str(why), is_final=isinstance(why, doubts.CudaContext))
        while (start := self._agent.receive(None)) is None:
            pass
        self._start_cold(start, why)

    def _start_cold(self, start: Start, why: Exception) -> None:
        self._agent.say_started(f"cold: {why}")
        os.dup2(start.stdout, 1)
        os.dup2(start.stderr, 2)
        del self._environment[STANDBY_VARIABLE]
        self._exec(self._environment | start.variables)

    def _exec(self, environment: dict[str, str]) -> None:
        os.chdir(self._folder)
        os.execve(sys.executable, sys.orig_argv, environment)
