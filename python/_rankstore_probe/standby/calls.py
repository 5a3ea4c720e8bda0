"""Stops the import of a user's module where it would read or act before its attempt's time."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import PurePath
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
_HARMLESS = {
    *("cpu_count", "fspath", "getcwd", "gethostname", "getpid", "getuid", "putenv", "sleep"),
    *("register_at_fork", "sched_getaffinity", "text_encoding", "uname", "unsetenv", "urandom"),
}
# These read only code, whose files are checked before a warm start.
_IMPORTING = ("_find_and_load", "_find_spec")
_READERS_OF_CODE = ("linecache", "inspect")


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


def _is_about_code(frame: FrameType, own_file: str) -> bool:
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    if module.startswith(("pathlib", "posixpath")) and name in ("resolve", "realpath"):
        path = frame.f_locals.get(frame.f_code.co_varnames[0])
        return own_file.startswith(str(path))
    is_importing = module.endswith(("importlib", "importlib._bootstrap")) and name in _IMPORTING
    return is_importing or module in _READERS_OF_CODE or module.startswith("_rankstore_probe")


def _reaches_outside(function: Any, frame: FrameType) -> bool:
    name = function.__name__
    if function.__module__ in _OUTSIDE:
        if name in _HARMLESS or name.startswith("_"):
            return False
    elif not function.__qualname__.startswith(_ALSO_OUTSIDE):
        return False
    frames = list(_module_frames(frame))
    return not any(_is_about_code(outer, frames[-1].f_code.co_filename) for outer in frames)


def _is_given_a_file(frame: FrameType) -> bool:
    """Whether the user's code hands a library a path, which native code may then read unseen."""
    caller = frame.f_back
    if caller is None or "-packages/" not in frame.f_code.co_filename or _is_users(frame):
        return False
    paths = (one for one in frame.f_locals.values() if issubclass(type(one), str | PurePath))
    return _is_users(caller) and any(map(os.path.exists, paths))


def _is_users(frame: FrameType) -> bool:
    return is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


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

        self._set_profile(self._profile if _is_users(frame) else None)
        frame.f_trace_lines = False
        return on_return

    def _set_profile(self, profile: Any) -> None:
        # A profiler that an import has started stays.
        if self._is_watching and sys.getprofile() in (None, self._profile):
            sys.setprofile(profile)

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _reaches_outside(function, frame):
            self._wait(f"calls {function.__qualname__}")
        elif event == "call" and _is_given_a_file(frame):
            self._wait(f"gives a path to {frame.f_code.co_name}")

    def stop(self) -> None:
        self._set_profile(None)
        self._is_watching = False
