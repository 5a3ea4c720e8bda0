"""The files that a standby has imported, and whether a cold start would find the same."""

import contextlib
import os
import sys
import time
from typing import Any

from . import script
from .doubts import Doubt

_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")
_PYTHONS_OWN = ("<", os.path.dirname(os.__file__) + "/")
# With `python -u -m`, the package of the script is the user's, wherever it is installed.
_SCRIPTS_PACKAGE = sys.orig_argv[3].partition(".")[0] if sys.orig_argv[2:3] == ["-m"] else None


def is_users(name: str, path: str) -> bool:
    is_library = path.startswith(_PYTHONS_OWN) or any(part in path for part in _LIBRARY_FOLDERS)
    return not is_library or name.partition(".")[0] == _SCRIPTS_PACKAGE


def _attribute(module: object, name: str) -> Any:
    # A lazy module would load on any plain access.
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, "__dict__").get(name)


def half_imported() -> set[str]:
    """The packages with a module whose import is under way."""
    specs = {name: _attribute(module, "__spec__") for name, module in sys.modules.copy().items()}
    names = (name for name, spec in specs.items() if getattr(spec, "_initializing", False))
    return {name.partition(".")[0] for name in names}


def _files() -> dict[str, str]:
    """By module."""
    found = {name: _attribute(module, "__file__") for name, module in sys.modules.copy().items()}
    return {name: path for name, path in found.items() if isinstance(path, str)}


def _stamp(path: str) -> tuple[int, int, int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino
    return None


class Sources:
    def __init__(self, sought: dict[str, int]) -> None:
        # The variables that the user's code names where it sets them, on whichever condition.
        self.variables_set: set[str] = set()
        self._sought, self._began = sought, time.time_ns()
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._entries: dict[str, set[str]] = {}

    def note(self) -> None:
        """Call it after imports."""
        now = time.time_ns()
        for name, path in _files().items():
            if path in self._stamps:
                continue
            stamp, sought = _stamp(path), self._sought.get(name, self._began)
            # A file that has changed since it was looked for may have been read before that.
            self._stamps[path] = () if stamp and sought < stamp[0] <= now else stamp
            if path.endswith(".py") and is_users(name, path):
                with contextlib.suppress(OSError), open(path, errors="replace") as file:
                    self.variables_set.update(script.variables_set_in(file.read()))
        for name in self._sought.keys() - sys.modules.keys():
            package, _, part = name.rpartition(".")
            for folder in _attribute(sys.modules.get(package), "__path__") or ():
                for path in (os.path.join(folder, part + suffix) for suffix in ("", ".py")):
                    self._stamps.setdefault(path, _stamp(path))
        for folder in sys.path:
            if folder not in self._entries:
                self._entries[folder] = _modules_in(folder)

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise Doubt(f"{path} has changed")
        for folder, earlier in self._entries.items():
            for name in (_modules_in(folder) - earlier) & self._sought.keys():
                raise Doubt(f"{os.path.join(folder, name)} is new")


def _modules_in(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        names = (
            name
            for name in os.listdir(folder or ".")
            if name.endswith((".py", ".so")) or "." not in name
        )
        return {name.partition(".")[0] for name in names}
    return set()
