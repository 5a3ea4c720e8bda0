"""The lazy imports of a job's workers, which the next standby makes ahead.

They are lines in a file of the agent's. Each has a module, and the changes of variables that came
before its import. `NAME=2` is the second change of `NAME`. No value is recorded.
"""

import contextlib
import functools
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from . import say

# The line of this name has all changes, also those after the last import.
END = "."
# Before a module's name, this says that a standby must leave out that import and all later ones.
CUT = "!"
_MOST_MODULES = 1000
_TOUCH_INTERVAL = 0.5

# What differs from one attempt to the next, and so is unknown to a standby.
ATTEMPTS_VARIABLES = frozenset(
    """
    RANK GROUP_RANK ROLE_RANK WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT
    TORCHELASTIC_RESTART_COUNT TORCHELASTIC_ERROR_FILE TORCHELASTIC_TIMER_FILE GLOO_SOCKET_IFNAME
    RANKSTORE_URL RANKSTORE_ATTEMPT _RANKSTORE_ATTEMPT_URL RANKSTORE_PROBE
    """.split()
)


def parse(text: bytes) -> dict[str, set[str]]:
    """By module, in the order of their imports: the changes that came before it in any worker."""
    modules: dict[str, set[str]] = {}
    for module, *changes in filter(None, map(str.split, os.fsdecode(text).split("\n"))):
        modules.setdefault(module, set()).update(changes)
    return modules


def variables_of(changes: set[str]) -> set[str]:
    return {change.rpartition("=")[0] for change in changes}


class Recorder:
    """It is a finder of modules that never finds one."""

    def __init__(self, path: str) -> None:
        self.path, self._pid, self._touched = path, os.getpid(), 0.0
        self.changes: set[str] = set()
        # When each module was first looked for, in nanoseconds.
        self.sought: dict[str, int] = {}
        # By variable: the lazy import that has read it in the standby that this worker was.
        self.read_ahead: dict[str, str] = {}
        self.is_on = True
        self._counts: Counter[str] = Counter()
        self._known = self.read()

    def read(self) -> dict[str, set[str]]:
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            self._known = parse(file.read())
            return self._known
        return {}

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        # `os.environ` makes all its changes through these two.
        os.putenv, os.unsetenv = self._noting(os.putenv), self._noting(os.unsetenv)

    def write(self, module: str, changes: set[str]) -> None:
        known = self._known.get(module)
        is_new = len(self._known) < _MOST_MODULES if known is None else not changes <= known
        if (is_new or module.startswith(CUT)) and os.getpid() == self._pid:
            self._known.setdefault(module, set()).update(changes)
            # No descriptor stays open, since the script may close it and use its number.
            with contextlib.suppress(OSError), open(self.path, "ab", buffering=0) as file:
                file.write(os.fsencode(" ".join([module, *changes]) + "\n"))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package, _, rest = name.partition(".")
        self.sought.setdefault(name, time.time_ns())
        if not self.is_on:
            return
        if time.monotonic() > self._touched + _TOUCH_INTERVAL:
            # The agent starts no standby beside a worker that is still importing.
            self._touched = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self.path)
        if rest and _is_first_step_into(package):
            self.write(name, self.changes)

    def _noting(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def change(name: Any, *value: Any) -> None:
            is_same = os.environb.get(os.fsencode(name)) == next(map(os.fsencode, value), None)
            stock(name, *value)
            if not is_same and os.fsdecode(name) not in ATTEMPTS_VARIABLES:
                self._note_change(os.fsdecode(name))

        return change

    def _note_change(self, name: str) -> None:
        self._counts[name] += 1
        # A variable that a loop changes must not fill the list.
        change = f"{name}={min(self._counts[name], 3)}"
        self.changes.add(change)
        if not self.is_on:
            return
        if name in self.read_ahead and change not in self._known.get(END, ()):
            module = self.read_ahead.pop(name)
            self.write(module, {change})
            say(f"{name} is set for the first time, but this worker's standby has let {module} "
                "read it before. No later standby will")  # fmt: skip
        self.write(END, {change})


def _is_first_step_into(package: str) -> bool:
    """Whether the finder's caller is a real import, and no module of `package` is loading."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    modules = (frame for frame in frames if frame.f_code.co_name == "<module>")
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in modules)
    is_import = any(frame.f_code.co_name == "_find_and_load_unlocked" for frame in frames[:2])
    return is_import and package not in packages
