"""A small process that kills an agent's workers when the agent ends, even by SIGKILL."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterable

from .settings import log

# It is a shell, so that `pkill -f torchrun` does not take it along. Each line lists all workers.
_PROGRAM = """
trap '' HUP INT QUIT TERM
while read -r line; do workers=$line; done
[ "$workers" ] || exit
for worker in $workers; do kill -s KILL -- "-$worker" "$worker"; done
for file in /proc/[0-9]*/stat; do
    read -r stat <"$file" || continue
    set -- ${stat##*) }
    case " $workers " in *" $4 "*) kill -s KILL "${stat%% *}" ;; esac
done
"""


class Guard:
    def __init__(self) -> None:
        self._workers: set[int] = set()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        reading, writing = os.pipe()
        self._pipe = open(writing, "wb", buffering=0)  # noqa: SIM115
        # A worker that is a forked function must not keep the pipe open.
        os.register_at_fork(after_in_child=self._pipe.close)
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _PROGRAM],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            log.warning("if this agent is killed, its workers will run on: %s", error)
        finally:
            os.close(reading)

    @property
    def is_on(self) -> bool:
        return self._process is not None

    def add(self, workers: Iterable[int]) -> None:
        with self._lock:
            self._tell(self._workers.union(workers))

    def discard(self, workers: Iterable[int]) -> None:
        """For workers that have been reaped, since their ids may go to strangers."""
        with self._lock:
            self._tell(self._workers.difference(workers))

    def _tell(self, workers: set[int]) -> None:
        if workers != self._workers:
            self._workers = workers
            with contextlib.suppress(OSError, ValueError):
                self._pipe.write(f"{' '.join(map(str, workers))}\n".encode())

    def close(self) -> None:
        """Kills the workers that are left."""
        self._pipe.close()
        if self._process is not None:
            self._process.wait()
