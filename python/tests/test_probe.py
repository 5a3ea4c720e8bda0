"""The probe in real processes, with this one as their agent."""

import contextlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rankstore
from rankstore.torch._torchrun.witness import Witness, Worker

HOLDS_GIL = "a call that holds the GIL"


@contextlib.contextmanager
def watched(code, interpreter=sys.executable, environment=os.environ):
    with contextlib.closing(Witness()) as witness:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [interpreter, "-X", "dev", "-uc", f"import os, sys, time\n{code}"]
        with subprocess.Popen(command, env={**environment, **witness.variables}, **pipes) as worker:
            witness.watch([Worker(0, worker.pid, worker.poll, "")])
            try:
                yield witness, worker
            finally:
                worker.kill()


def ends_of(witness):
    def status(end):
        return "stopped" if end.is_stopped else end.signal or end.place or end.exit_code

    return [(status(end), *end.exceptions) for end in witness.look()]


@pytest.mark.parametrize(
    ("code", "ends"),
    [
        ("pass", [(0,)]),
        ("try: sys.exit(2)\nexcept SystemExit: pass", [(0,)]),
        ("os._exit(3)", [(3,)]),
        ("os.abort()", [("SIGABRT",)]),
        ("sys.exit('no data')", [(1, "SystemExit: no data")]),
        ("sys.excepthook = lambda *_: None; [][0]", [(1, "IndexError: list index out of range")]),
        ("raise OSError('a') from KeyError", [(1, "OSError: a", "KeyError")]),
        ("try: {}[1]\nexcept KeyError: sys.exit(4)", [(4, "KeyError: 1")]),
        ("raise ValueError('\\udcff é')", [(1, "ValueError: \\udcff é")]),
        ("raise ValueError('x' * 10**7)", [(1, f"ValueError: {'x' * 1000}...{'x' * 1000}")]),
        ("class Odd(Exception): __str__ = None\nraise Odd", [(1, "Odd")]),
        ("if not os.fork(): raise KeyError\nos.wait(); os._exit(5)", [(5,)]),
        ("class Cli: quit = sys.exit\nCli().quit(3)", [(3,)]),
        ("import pickle; pickle.loads(pickle.dumps(sys.exit))(3)", [(3,)]),
        (
            "try: [][0]\nexcept Exception:\n try: sys.exit(2)\n except SystemExit: pass\nexit(9)",
            [(9,)],
        ),
        (
            "import logging\ntry: {}[1]\nexcept KeyError: logging.exception('no')\nexit(2)",
            [(2, "KeyError: 1")],
        ),
        ("os.closerange(3, 99); raise KeyError", [(1,)]),
        ("raise ExceptionGroup('all', [KeyError(1)])", [(1, "KeyError: 1")]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_how_a_worker_ends_is_told_and_is_as_without_the_probe(code, ends):
    with watched(code) as (witness, worker):
        _, errors = worker.communicate()
        assert ends_of(witness) == ends
    alone = subprocess.run(worker.args, capture_output=True, text=True)
    assert worker.returncode == alone.returncode
    assert "abort" in code or "fork" in code or errors == alone.stderr


@pytest.mark.parametrize(
    ("code", "ends"),
    [
        ("print(); time.sleep(600)", [("<module> at <string>:2",)]),
        ("__name__ = 'torch.distributed.distributed_c10d'; print(); time.sleep(600)", []),
        (
            "__name__ = 'torch.distributed'\ntry: {}[1]\nexcept KeyError: print(); time.sleep(600)",
            [],
        ),
        ("import ctypes; c = ctypes.PyDLL(None); c.write(1, b'\\n', 1); c.pause()", [(HOLDS_GIL,)]),
        (
            "try: {}[1]\nfinally: print(); time.sleep(600)",
            [("<module> at <string>:3", "KeyError: 1")],
        ),
        ("try: exit(7)\nfinally: print(); time.sleep(600)", [(7,)]),
        ("import atexit; atexit.register(lambda: print() or time.sleep(1)); exit(7)", [(7,)]),
    ],
)
def test_a_worker_that_still_runs_is_asked(code, ends):
    with watched(code) as (witness, worker):
        worker.stdout.readline()
        assert ends_of(witness) == ends


def test_a_worker_that_is_stopped_need_not_answer():
    with watched("import signal; signal.raise_signal(signal.SIGSTOP)") as (witness, worker):
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
        assert ends_of(witness) == [("stopped",)]


def test_it_starts_where_the_wheel_is_installed_and_only_with_the_variable(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    for name in ("_rankstore_probe.pth", "_rankstore_probe", "rankstore"):
        (site / name).symlink_to(Path(rankstore.__file__).parents[1] / name)
    python, code = tmp_path / "bin" / "python", "raise KeyError('_rankstore_probe' in sys.modules)"
    with watched(code, python, {}) as (witness, worker):
        worker.wait()
        assert ends_of(witness) == [(1, "KeyError: True")]
    alone = subprocess.run(worker.args, env={}, capture_output=True, text=True)
    assert alone.stderr.endswith("KeyError: False\n")
