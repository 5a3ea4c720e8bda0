"""Tells how the worker ends. The agent's end is `rankstore.torch._torchrun.witness`."""

import _thread
import contextlib
import functools
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from .c10d import has_left_group, is_waiting_module
from .channel import Channel

_MOST_EXCEPTIONS = 8
# Of a longer text, the middle is left out.
_LONGEST_TEXT = 2000

# A worker that waits in one of these may be cleaning up after an exception.
_CLEANING_UP = ("barrier", "destroy_process_group")
# An exception that was logged longer ago than this is taken to have nothing to do with an exit.
_LONGEST_CLEAN_UP = 30.0

# An exit code, if the worker is on its way out with one, and the exceptions that led there.
_End = tuple[int | None, list[str]]


def _describe(error: BaseException) -> str:
    kind, text = type(error), ""
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    with contextlib.suppress(Exception):
        text = str(error)
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}...{text[-_LONGEST_TEXT // 2 :]}"
    return f"{module}{kind.__qualname__}{': ' * bool(text)}{text}"


def _chain(error: BaseException | None) -> list[str]:
    texts: list[str] = []
    while error is not None and len(texts) < _MOST_EXCEPTIONS:
        # A group's own text only counts its members.
        while type(error).__name__.endswith("ExceptionGroup") and hasattr(error, "exceptions"):
            error = error.exceptions[0]
        texts.append(_describe(error))
        error = error.__cause__ or error.__context__
    return texts


def _end_by_exit(code: object, handled: BaseException | None) -> _End:
    if code is None or isinstance(code, int):
        return (code or 0) % 256, _chain(handled)
    return 1, [_describe(SystemExit(code)), *_chain(handled)]


class _Exit:
    """Stands for `sys.exit`. A function would not do, since that binds where a class has it."""

    def __init__(self, note: Callable[..., None]) -> None:
        self._note, self._stock = note, sys.exit
        functools.update_wrapper(self, sys.exit)

    def __call__(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            self._note(*arguments)
        self._stock(*arguments)

    def __reduce__(self) -> str:
        return "exit"


class Ends:
    def __init__(self, address: str) -> None:
        self._channel = Channel(address, socket.SOCK_SEQPACKET)
        self._main = self._channel.main_thread
        self._exit: _End = (None, [])
        self._logged: tuple[float, list[str]] = (0.0, [])

    def start(self) -> None:
        # Scripts often print an exception and then exit, and Python has forgotten it by the end.
        sys.exit = _Exit(self._note_exit)  # type: ignore[assignment]
        self._watch_tracebacks()
        self._channel.serve(self._answer, self._at_exit)

    def _note_exit(self, code: object = None) -> None:
        if _thread.get_ident() == self._main:
            self._exit = _end_by_exit(code, sys.exc_info()[1])

    def _watch_tracebacks(self) -> None:
        """All of `traceback`'s and `logging`'s ways to print an exception come by here."""
        stock = traceback.TracebackException.__init__

        @functools.wraps(stock)
        def init(*arguments: Any, **options: Any) -> None:
            with contextlib.suppress(Exception):
                handled = sys.exc_info()[1]
                if _thread.get_ident() == self._main and arguments[2] is handled is not None:
                    self._logged = time.monotonic(), _chain(handled)
            stock(*arguments, **options)

        traceback.TracebackException.__init__ = init  # type: ignore[method-assign]

    def _handled(self) -> BaseException | None:
        found: Any = sys._current_exceptions().get(self._main)
        # Before Python 3.12 it is a triple.
        handled: BaseException | None = found[1] if isinstance(found, tuple) else found
        return handled

    def _state(self, is_exiting: bool) -> tuple[int | None, list[str], str | None]:
        """An exit code, exceptions, and the worker's place unless it waits in a collective."""
        moment, logged = self._logged
        logged = logged if time.monotonic() - moment < _LONGEST_CLEAN_UP else []
        if is_exiting:
            uncaught = getattr(sys, "last_value", None)
            code, exceptions = self._exit if uncaught is None else (1, _chain(uncaught))
            return code, exceptions or logged, None
        frame, handled = self._channel.frames()[0], self._handled()
        if isinstance(handled, SystemExit):
            code, exceptions = _end_by_exit(handled.code, handled.__context__)
            return code, exceptions or logged, None
        if frame is None:
            return None, logged, None
        name, file = frame.f_code.co_name, os.path.basename(frame.f_code.co_filename)
        if not is_waiting_module(frame):
            return None, _chain(handled) or logged, f"{name} at {file}:{frame.f_lineno}"
        return None, (_chain(handled) or logged) if name in _CLEANING_UP else [], None

    def _tell(self, is_exiting: bool) -> None:
        told = json.dumps(
            [time.monotonic(), is_exiting, has_left_group(), *self._state(is_exiting)]
        )
        if self._channel.is_connected():
            self._channel.socket.send(told.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _answer(self) -> None:
        while self._channel.is_connected() and self._channel.socket.recv(1):
            self._tell(is_exiting=not threading.main_thread().is_alive())

    def _at_exit(self) -> None:
        self._channel.stop(socket.SHUT_RD)
        self._tell(is_exiting=True)
