"""An agent's workers as processes, with all that they have started."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .settings import log

_TIME_UNTIL_MENTION = 2.0


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int
    state: bytes


def _read(folder: Path) -> _Process | None:
    with contextlib.suppress(OSError, ValueError):
        state, parent, group, session = (
            (folder / "stat").read_bytes().rpartition(b")")[2].split()[:4]
        )
        return _Process(int(folder.name), int(parent), int(group), int(session), state)
    return None


def _all() -> Iterator[_Process]:
    return filter(None, map(_read, Path("/proc").glob("[0-9]*")))


def children() -> set[int]:
    return {process.pid for process in _all() if process.parent == os.getpid()}


def is_reaped(pid: int) -> bool:
    return not Path(f"/proc/{pid}").exists()


def is_dying(pid: int) -> bool:
    """The kernel takes an ending process's memory before it closes its files."""
    with contextlib.suppress(OSError):
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def is_stopped(pid: int) -> bool:
    process = _read(Path(f"/proc/{pid}"))
    return process is not None and process.state == b"T"


def _families(workers: set[int]) -> set[int]:
    """The workers that have not been reaped, with their descendants and their sessions."""
    processes = list(_all())
    by_parent: dict[int, list[int]] = {}
    for process in processes:
        by_parent.setdefault(process.parent, []).append(process.pid)

    def below(roots: Iterable[int]) -> set[int]:
        found = list(roots)
        for pid in found:
            found += by_parent.get(pid, [])
        return set(found)

    # The id of a worker that has been reaped may be a stranger's by now.
    living = workers & below([os.getpid()])
    return below(living | {process.pid for process in processes if process.session in living})


def _kill(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def send(workers: set[int], number: signal.Signals) -> bool:
    """Says whether any was still there."""
    sent: set[int] = set()
    # A process that still runs can start another. One that was just resumed needs nothing.
    while unsent := _families(workers) - sent:
        _kill(unsent, number)
        sent |= unsent
        if number == signal.SIGCONT:
            break
    return bool(sent)


def end_sessions(workers: set[int], signalled: set[int], number: int, deadline: float) -> None:
    """Ends what these workers have left running. The groups of some have been `signalled`."""

    def left() -> list[_Process]:
        return [one for one in _all() if one.session in workers and one.state != b"Z"]

    _kill((process.pid for process in left() if process.group not in signalled), number)
    mention_at = time.monotonic() + _TIME_UNTIL_MENTION
    while remaining := left():
        if time.monotonic() > mention_at:
            mention_at, pids = math.inf, ", ".join(str(process.pid) for process in remaining[:8])
            log.warning(
                "waiting for processes that the workers have left, which may save: %s", pids
            )
        if time.monotonic() > deadline:
            return _kill((process.pid for process in remaining), signal.SIGKILL)
        time.sleep(0.05)
