"""Keeps what a standby's imports print, until it knows where its output goes."""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from typing import Any

from .doubts import Doubt


class HeldOutput:
    def __init__(self) -> None:
        self._inherited = {number: os.dup(number) for number in (1, 2)}
        # The streams of which an import has been told that they are terminals.
        self._asked: set[int] = set()
        self._streams: dict[int, Any] = {1: sys.stdout, 2: sys.stderr}
        for number, stream in self._streams.items():
            if stream.isatty():
                stream.isatty = functools.partial(self._is_terminal, number)
            with tempfile.TemporaryFile() as held:
                os.dup2(held.fileno(), number)
        # The script may yet choose another folder for its own.
        tempfile.tempdir = None

    def _is_terminal(self, number: int) -> bool:
        self._asked.add(number)
        return True

    def check(self) -> None:
        for other in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2}:
            with contextlib.suppress(OSError):
                if os.path.sameopenfile(other, 1) or os.path.sameopenfile(other, 2):
                    raise Doubt("an import has made a copy of the descriptor of stdout or stderr")

    def discard(self) -> None:
        for number, inherited in self._inherited.items():
            os.dup2(inherited, number)

    def release(self, stdout: int, stderr: int) -> None:
        targets = {1: stdout, 2: stderr}
        if not all(os.isatty(targets[number]) for number in self._asked):
            raise Doubt("an import has taken its output for a terminal")
        for number, target in targets.items():
            with open(f"/proc/self/fd/{number}", "rb") as held, open(target, "wb") as output:
                os.dup2(target, number)
                shutil.copyfileobj(held, output)
            vars(self._streams[number]).pop("isatty", None)
            os.close(self._inherited[number])
