"""`os.environ` in a standby, where the values of the attempt's variables are still unknown."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import VARIABLE
from ..imports import ATTEMPTS_VARIABLES
from .doubts import Doubt

# Among the reads, it stands for a look at all names.
ALL = "*"
# The script will surely find these.
_EXPECTED = sorted(ATTEMPTS_VARIABLES - {VARIABLE, "GLOO_SOCKET_IFNAME", "TORCHELASTIC_TIMER_FILE"})
_TAKEN = "an import has taken RANK, or the like, from a list of all variables"


class _Unknown:
    """Most who take all values, as tqdm and fsspec do, use only those with names of their own."""

    def __init__(self, note_use: Callable[[], None]) -> None:
        self._note_use = note_use

    def _use(self, *_: object) -> Any:
        self._note_use()
        raise Doubt(_TAKEN)

    __getattr__ = __repr__ = __str__ = __format__ = __eq__ = __bool__ = __len__ = _use
    __int__ = __float__ = __add__ = __radd__ = __getitem__ = __contains__ = __hash__ = _use
    __fspath__ = __iter__ = _use


class Variables:
    def __init__(self, wait: Callable[[str], None]) -> None:
        """`wait` is told what an import does, and returns once the attempt is known."""
        self._wait, self._stock = wait, type(os.environ)
        self._are_known = threading.Event()
        self._unknowns: list[weakref.ref[_Unknown]] = []
        self._was_used = False
        self.reads: set[str] = set()

    def withhold(self) -> None:
        variables, stock = self, self._stock

        # These very objects come only from going through all names.
        listed: dict[int, list[Any]] = {
            id(os.environ): _EXPECTED,
            id(os.environb): list(map(os.fsencode, _EXPECTED)),
        }

        class Environment(stock):  # type: ignore[misc, valid-type]
            def __getitem__(self, name: Any) -> Any:
                if any(name is own for own in listed[id(self)]):
                    return variables._unknown()
                variables._on_read(os.fsdecode(name))
                return stock.__getitem__(self, name)

            def __iter__(self) -> Iterator[Any]:
                variables.reads.add(ALL)
                return iter([*listed[id(self)], *stock.__iter__(self)])

            def copy(self) -> Any:
                variables._until_known("copies all variables")
                return stock.copy(self)

        os.environ.__class__ = os.environb.__class__ = Environment

    def _unknown(self) -> _Unknown:
        unknown = _Unknown(self._note_use)
        self._unknowns.append(weakref.ref(unknown))
        return unknown

    def _note_use(self) -> None:
        self._was_used = True

    def _on_read(self, name: str) -> None:
        self.reads.add(name)
        if name in ATTEMPTS_VARIABLES:
            self._until_known(f"reads {name}")

    def _until_known(self, what: str) -> None:
        if threading.current_thread() is threading.main_thread():
            self._wait(what)
        self._are_known.wait()

    def check(self) -> None:
        """An import may have caught the error, or have kept such a value for later."""
        if self._was_used or any(unknown() is not None for unknown in self._unknowns):
            raise Doubt(_TAKEN)

    def reveal(self, values: dict[str, str]) -> None:
        os.environ.__class__ = os.environb.__class__ = self._stock  # type: ignore[assignment]
        os.environ.update(values)
        self._are_known.set()
