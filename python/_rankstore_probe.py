"""Tells rankstore's agent how its worker ends. It starts before the worker's script does.

It is outside the package, so that a worker loads nothing else of rankstore. The agent's end is
`rankstore.torch._torchrun.witness`.
"""

import _thread
import atexit
import contextlib
import functools
import json
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

VARIABLE = "RANKSTORE_PROBE"

_MOST_EXCEPTIONS = 8
# Of a longer text, the middle is left out.
_LONGEST_TEXT = 2000

# A worker whose innermost frame is in one of these is taken to wait in a collective.
_WAITING = ("torch.distributed", "torch.autograd", "torch.nn.parallel")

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
        texts.append(_describe(error))
        error = error.__cause__ or error.__context__
    return texts


def _end_by_exit(code: object, handled: BaseException | None) -> _End:
    if code is None or isinstance(code, int):
        return (code or 0) % 256, _chain(handled)
    return 1, [_describe(SystemExit(code)), *_chain(handled)]


class _Probe:
    def __init__(self, address: str) -> None:
        self._main, self._pid = _thread.get_ident(), os.getpid()
        self._exit: _End = (None, [])
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(1)
        self._socket.connect(f"\0{address}")
        self._socket.settimeout(None)
        self._inode = os.fstat(self._socket.fileno()).st_ino

    def start(self) -> None:
        os.register_at_fork(after_in_child=self._close)
        atexit.register(self._at_exit)
        self._watch_exits()
        # The thread inherits this mask, so the script's signals never go to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # A script that joins all of `threading`'s threads must not find this one.
            _thread.start_new_thread(self._answer, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _watch_exits(self) -> None:
        """Launchers such as Hydra print an exception and exit, and Python then forgets it."""
        stock = sys.exit

        @functools.wraps(stock)
        def exit(code: str | int | None = None, /) -> NoReturn:
            with contextlib.suppress(Exception):
                if _thread.get_ident() == self._main:
                    self._exit = _end_by_exit(code, sys.exc_info()[1])
            stock(code)

        sys.exit = exit

    def _end(self, is_exiting: bool) -> _End:
        if is_exiting:
            uncaught = getattr(sys, "last_value", None)
            return self._exit if uncaught is None else (1, _chain(uncaught))
        found = sys._current_exceptions().get(self._main)
        # Before Python 3.12 it is a triple.
        handled = found[1] if isinstance(found, tuple) else found
        if isinstance(handled, SystemExit):
            return _end_by_exit(handled.code, handled.__context__)
        return None, _chain(handled)

    def _place(self) -> str | None:
        frame = sys._current_frames()[self._main]
        if str(frame.f_globals.get("__name__")).startswith(_WAITING):
            return None
        code = frame.f_code
        return f"{code.co_name} at {os.path.basename(code.co_filename)}:{frame.f_lineno}"

    def _is_connected(self) -> bool:
        """A script may close all descriptors, and this one's number is then another's."""
        with contextlib.suppress(OSError):
            return os.fstat(self._socket.fileno()).st_ino == self._inode
        return False

    def _tell(self, is_exiting: bool) -> None:
        code, exceptions = self._end(is_exiting)
        if self._is_connected():
            place = None if is_exiting else self._place()
            told = json.dumps([time.monotonic(), is_exiting, code, exceptions, place])
            self._socket.send(told.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _answer(self) -> None:
        with contextlib.suppress(Exception):
            while self._is_connected() and self._socket.recv(1):
                self._tell(is_exiting=not threading.main_thread().is_alive())

    def _at_exit(self) -> None:
        with contextlib.suppress(Exception):
            if os.getpid() == self._pid:
                self._tell(is_exiting=True)
        self._close()

    def _close(self) -> None:
        if self._is_connected():
            self._socket.close()
        else:
            self._socket.detach()


def start() -> None:
    """Does nothing in a process that the agent has not started itself."""
    agent, _, address = os.environ.pop(VARIABLE, "").partition(":")
    if agent == str(os.getppid()):
        try:
            _Probe(address).start()
        except Exception as error:
            print(f"rankstore: this worker runs without its probe: {error}", file=sys.stderr)
