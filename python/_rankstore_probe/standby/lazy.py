"""Makes ahead the imports that earlier workers have made on their way to the first step."""

import builtins
import importlib
import pickle
import sys
from typing import Any

from ..imports import CUT, END, Recorder, variables_of
from . import doubts, sources
from .doubts import Doubt
from .variables import ALL, Variables


def _is_in_loaded_library(name: str) -> bool:
    """The user's code may depend on its place in the script, and so may a whole other library."""
    package, *parts = name.split(".")
    spec = getattr(sys.modules.get(package), "__spec__", None)
    if spec is None or not spec.origin:
        return False
    return not sources.is_users(package, spec.origin) and "__main__" not in parts


def _random_states() -> dict[str, object]:
    getters = {"random": "getstate", "numpy.random": "get_state", "torch": "get_rng_state"}
    found = {name: getattr(sys.modules.get(name), getter, None) for name, getter in getters.items()}
    states = {name: getter() for name, getter in found.items() if getter}
    return {
        name: state.tolist() if name == "torch" else pickle.dumps(state)
        for name, state in states.items()
    }


def _import(name: str) -> set[str]:
    """Gives the packages that it has asked for, also those that were there already."""
    stock, packages = builtins.__import__, set()

    def noting(name: str, *arguments: Any, **options: Any) -> Any:
        packages.add(name.partition(".")[0])
        return stock(name, *arguments, **options)

    builtins.__import__ = noting
    try:
        importlib.import_module(name)
    finally:
        if builtins.__import__ is noting:
            builtins.__import__ = stock
    return packages


class LazyImports:
    def __init__(self, recorder: Recorder, variables: Variables, files: sources.Sources) -> None:
        self._recorder, self._variables, self._sources = recorder, variables, files
        # By module: the variables that it has read, its native libraries, and the changes before.
        self._made: dict[str, tuple[set[str], set[str], set[str]]] = {}
        self._missing: set[str] = set()
        # The one that is to blame for a failure.
        self.latest = END

    @property
    def count(self) -> int:
        return len(self._made)

    def _next(self) -> str | None:
        known, unfinished = self._recorder.read(), sources.half_imported()
        for name in known:
            if CUT + name in known:
                return None
            is_new = name not in sys.modules and name not in self._missing
            if is_new and name.partition(".")[0] not in unfinished and _is_in_loaded_library(name):
                return name
        return None

    def import_next(self) -> bool:
        if (name := self._next()) is None:
            return False
        self.latest, self._variables.reads = name, set()
        changes, libraries = set(self._recorder.changes), doubts.native_libraries()
        states, unfinished = _random_states(), sources.half_imported()
        try:
            needed = _import(name) & unfinished
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise Doubt(f"it has raised {error!r}") from None
            self._missing.add(name)
            return True
        except BaseException as error:
            raise Doubt(f"it has raised {error!r}") from None
        if needed:
            raise Doubt(f"it imports {min(needed)}, whose own import is waiting")
        if any(state != states.get(name, state) for name, state in _random_states().items()):
            raise Doubt("it draws random numbers, or seeds them")
        self._made[name] = (
            set(self._variables.reads),
            doubts.native_libraries() - libraries,
            changes,
        )
        self._recorder.read_ahead.update(dict.fromkeys(self._variables.reads, name))
        self._sources.note()
        return True

    def check(self) -> None:
        """Fails if a cold start would change a variable before one of these imports reads it."""
        known = self._recorder.read()
        for name, (reads, libraries, changes) in self._made.items():
            self.latest = name
            later = variables_of(known.get(name, set()) - changes)
            later |= self._sources.variables_set - variables_of(changes)
            for variable in sorted(later if ALL in reads else later & reads):
                raise Doubt(f"the script sets {variable}, which {name} reads")
            doubts.check_native_reads(libraries, later)
