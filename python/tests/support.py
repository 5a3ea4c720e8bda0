import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

PATIENCE = 120
SHARED = ["tcp", "file", "sqlite", "redis", "etcd"]
ROOT = Path(__file__).parents[2]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@contextlib.contextmanager
def reserve_port():
    """A port that nobody else is given, but that a server with SO_REUSEADDR can bind."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder, holder.getsockname()[1]


def eventually(has_happened, describe=str):
    deadline = time.monotonic() + PATIENCE
    while not (found := has_happened()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)
    return found


class Child:
    """A process that is killed, with its children, if it hangs or when the test ends."""

    def __init__(self, command, environment):
        self._errors = tempfile.TemporaryFile("a+")
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **{name: str(value) for name, value in environment.items()}},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
            # A shell's background job, as CI may be, passes on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._watchdog = None
        self.allow(PATIENCE)

    def allow(self, seconds):
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._watchdog = threading.Timer(seconds, self.kill)
        self._watchdog.start()

    def freeze(self):
        """One thread takes the signal, and the others go on working until it has had its turn."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def errors(self):
        self._errors.seek(0)
        return self._errors.read()

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.errors()
        return line.rstrip("\n")

    def logged(self, text):
        eventually(lambda: text in self.errors(), self.errors)

    def finish(self, status=0):
        self.process.stdin.close()
        output = self.process.stdout.read()
        assert self.process.wait() == status, output + self.errors()
        return output.splitlines()

    def kill(self):
        self._watchdog.cancel()
        if self.process.returncode is None:
            # torchrun's workers have sessions of their own, and it stops them on this signal.
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
