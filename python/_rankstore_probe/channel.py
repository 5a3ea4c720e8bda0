"""A connection to the agent, with a thread that the worker's script does not notice."""

import _thread
import atexit
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType

from . import say_it_is_off

_TIME_FOR_THE_THREAD = 5.0


class Channel:
    def __init__(self, address: str, kind: socket.SocketKind) -> None:
        self.main_thread, self._pid = _thread.get_ident(), os.getpid()
        self._has_started, self._has_ended = threading.Event(), threading.Event()
        self.socket = socket.socket(socket.AF_UNIX, kind)
        os.register_at_fork(after_in_child=self._close)
        atexit.register(self._close)
        self._inode = os.fstat(self.socket.fileno()).st_ino
        self.socket.settimeout(1)
        self.socket.connect(f"\0{address}")
        self.socket.settimeout(None)

    def serve(self, answer: Callable[[], None], at_exit: Callable[[], None]) -> None:
        """`at_exit` must call `stop`. It runs only in this very process."""
        atexit.register(self._at_exit, at_exit)
        # The thread inherits this mask, so the script's signals never go to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            # A script that joins all of `threading`'s threads must not find this one.
            _thread.start_new_thread(self._run, (answer,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # Python can crash if a thread is still starting while the interpreter starts up or ends.
        self._has_started.wait(_TIME_FOR_THE_THREAD)

    def is_connected(self) -> bool:
        """A script may close all descriptors, and this one's number is then another's."""
        with contextlib.suppress(OSError):
            return os.fstat(self.socket.fileno()).st_ino == self._inode
        return False

    def frames(self) -> tuple[FrameType | None, list[FrameType]]:
        """The main thread's frame, which it lacks before and after the script, and the others'."""
        # Python 3.11 can deadlock if it collects garbage while it lists the threads.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            frames = sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()
        main = frames.pop(self.main_thread, None)
        return main, [
            frame for frame in frames.values() if frame.f_globals.get("__package__") != __package__
        ]

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        with contextlib.suppress(OSError):
            if self.is_connected():
                self.socket.shutdown(how)

    def stop(self, how: int = socket.SHUT_RDWR) -> None:
        """A question must not wake the thread while the interpreter is taken down."""
        self.shut_down(how)
        self._has_ended.wait(_TIME_FOR_THE_THREAD)

    def _run(self, answer: Callable[[], None]) -> None:
        self._has_started.set()
        try:
            answer()
        except Exception as error:
            # An agent that has stopped asking is no failure.
            if self.is_connected() and not isinstance(error, ConnectionError):
                self.shut_down()
                with contextlib.suppress(OSError):
                    say_it_is_off(error)
        finally:
            self._has_ended.set()

    def _at_exit(self, at_exit: Callable[[], None]) -> None:
        with contextlib.suppress(Exception):
            if os.getpid() == self._pid and self.is_connected():
                at_exit()

    def _close(self) -> None:
        if self.is_connected():
            self.socket.close()
        else:
            self.socket.detach()
