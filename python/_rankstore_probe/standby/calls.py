"""Stops the import of a user's module where it would read or act before its attempt's time."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .sources import is_users

# The functions of these modules reach files, clocks, the network and other processes.
_OUTSIDE = {"posix", "io", "_io", "time", "_socket", "_posixsubprocess", "_sqlite3"}
_ALSO_OUTSIDE = (
    "socket.",
    "datetime.now",
    "datetime.utcnow",
    "datetime.today",
    "date.today",
    "start_new_thread",
    "start_joinable_thread",
)
# But these give the same at any time.
_HARMLESS = set(
    """
    cpu_count fspath getcwd gethostname getpid getuid lstat putenv readlink register_at_fork
    sched_getaffinity sleep text_encoding uname unsetenv urandom
    """.split()
)
# These only find and read source files.
_READERS_OF_CODE = ("importlib", "zipimport", "linecache", "inspect")


def _module_frames(frame: FrameType) -> Iterator[FrameType]:
    """The stack, out to the body of the module that is being imported."""
    for outer, _ in traceback.walk_stack(frame):
        yield outer
        if outer.f_code.co_name == "<module>":
            return


def place(frame: FrameType) -> str:
    """The line of the module that is being imported."""
    *_, module = _module_frames(frame)
    _, is_installed, path = module.f_code.co_filename.rpartition("-packages/")
    return f"{path if is_installed else os.path.basename(path)}:{module.f_lineno}"


def _reaches_outside(function: Any, frame: FrameType) -> bool:
    name = function.__name__
    if function.__module__ in _OUTSIDE:
        if name in _HARMLESS or name.startswith("_"):
            return False
    elif not function.__qualname__.startswith(_ALSO_OUTSIDE):
        return False
    return not any(
        outer.f_code.co_name == "resolve"
        or str(outer.f_globals.get("__name__")).startswith(
            (*_READERS_OF_CODE, __package__.partition(".")[0])
        )
        for outer in _module_frames(frame)
    )


class Calls:
    def __init__(self, wait: Callable[[str], None]) -> None:
        """`wait` is told what an import does, and returns once the attempt is known."""
        self._wait, self._is_watching = wait, True

    def trace(self, frame: FrameType, event: str, argument: object) -> Any:
        """For `sys.settrace`. It watches the user's modules, and trusts libraries."""
        code, outer = frame.f_code, sys.getprofile()
        if code.co_name != "<module>" or code.co_filename.startswith("<"):
            return None

        def on_return(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                self._set_profile(outer)
            return on_return

        is_watched = is_users(str(frame.f_globals.get("__name__")), code.co_filename)
        self._set_profile(self._profile if is_watched else None)
        frame.f_trace_lines = False
        return on_return

    def _set_profile(self, profile: Any) -> None:
        # A profiler that an import has started stays.
        if self._is_watching and sys.getprofile() in (None, self._profile):
            sys.setprofile(profile)

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _reaches_outside(function, frame):
            self._wait(f"calls {function.__qualname__}")

    def stop(self) -> None:
        self._set_profile(None)
        self._is_watching = False
