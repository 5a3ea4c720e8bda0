"""A warm start beside a cold one, in real processes with this one as their agent."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from support import eventually

from _rankstore_probe import IMPORTS_VARIABLE
from rankstore._native import Url
from rankstore.torch._torchrun import standbys
from rankstore.torch._torchrun.guard import Guard
from rankstore.torch._torchrun.lazy_imports import LazyImports
from rankstore.torch._torchrun.witness import Witness

# It notes who has imported a module, and when, where a standby does not wait for that.
LIBRARY = {
    "site-packages/library/__init__.py": """
        import os
        def note(name):
            with open("imported", "a") as file:
                print(name, file=file)
        def work():
            from . import lazy
            return lazy.FOUND
        note("library")
    """,
    "site-packages/library/lazy.py": "import library; library.note('lazy'); FOUND = 1",
}
NATIVE = """
    #include <stdlib.h>
    int found;
    __attribute__((constructor)) static void read(void) {
        found = getenv("%s") ? atoi(getenv("%s")) : -1;
    }
"""
READS_NATIVE = """
    import ctypes
    FOUND = ctypes.c_int.in_dll(ctypes.CDLL("./libnative.so"), "found").value
"""


class Rig:
    """Its methods run one local rank's workers. Each gives an exit code, stdout and stderr."""

    def __init__(self, folder, log, stack):
        self.folder, self.log = folder, log
        self.words = [sys.executable, "-u", "train.py", "an argument"]
        self._imports = LazyImports(Url("hash://"))
        self._guard = stack.enter_context(contextlib.closing(Guard()))
        self._standbys = None
        stack.callback(lambda: (self._standbys or self._imports).close())
        self.write(LIBRARY)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text).lstrip())

    def compile(self, name, source):
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)

    def _run(self, start, attempt):
        with contextlib.closing(Witness()) as witness:
            own = {"RANK": str(4 * attempt), "RANKSTORE_ATTEMPT": str(attempt), "LOCAL_RANK": "0"}
            variables = {**os.environ, **own, **witness.variables}
            variables[IMPORTS_VARIABLE] = self._imports.path
            with open("out", "w+") as out, open("err", "w+") as err:
                code = start(variables, out, err).wait()
                out.seek(0), err.seek(0)
                return code, out.read(), err.read()

    def cold(self, attempt=2):
        def start(variables, out, err):
            options = {"stdout": out, "stderr": err, "start_new_session": True}
            return subprocess.Popen(self.words, env=variables, **options)

        return self._run(start, attempt)

    def start_standbys(self):
        command = standbys.Command(self.words, {"LOCAL_RANK": "0"})
        self._standbys = standbys.Standbys([command], self._imports, self._guard)

    def prepare(self):
        """Runs a first attempt, and gives what the standby after it has imported ahead."""
        self.cold(attempt=1)
        (self.folder / "imported").write_text("")
        self.start_standbys()
        self.logged("is ready|is given up")
        return (self.folder / "imported").read_text().split()

    def warm(self, then=lambda: None):
        def start(variables, out, err):
            standby = self._standbys.take(0, self.words, variables, [out.fileno(), err.fileno()])
            then()
            return standby or subprocess.Popen(self.words, env=variables, stdout=out, stderr=err)

        return self._run(start, attempt=2)

    def logged(self, pattern):
        return eventually(lambda: re.search(pattern, self.log.text), lambda: self.log.text)

    def compare(self):
        """Gives the output, which must be a cold start's, and how the worker has started."""
        warm = self.warm()
        assert warm == self.cold()
        how = self.logged("rank 8 starts (.*)")[1]
        return warm[1], how.replace(f"{self.folder}/", "")


def warm_up_to(place):
    return f"warm up to {place}, and cold from there"


@pytest.fixture
def rig(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=":")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(standbys, "_QUIET", 0)
    with contextlib.ExitStack() as stack:
        # An agent handles SIGINT, so its workers never inherit a background job's SIG_IGN.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, inherited)
        yield Rig(tmp_path, caplog, stack)


SHOWS_ITS_WORLD = '''
    """A docstring."""
    from __future__ import annotations
    import os, signal, sys, threading, traceback
    try:
        import not_installed
    except ImportError:
        not_installed = None
    import helper, library
    print(__doc__, __name__, __file__, sorted(globals()), sys.argv, sys.path[0], library.work())
    print(sorted(os.environ.items()), type(os.environ), sys.gettrace(), sys.getprofile())
    print(len(os.listdir("/proc/self/fd")), os.getsid(0) == os.getpid(), threading.active_count())
    print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)])
    sys.stdout.reconfigure(encoding="utf-8")
    os.system("env | sort")
    raise KeyError(helper.ROOT.name)
'''
HELPER = """
    import dataclasses, logging, os, pathlib, sys
    ROOT, log = pathlib.Path(__file__).resolve().parent, logging.getLogger(__name__)
    print("helper", sys.argv[1:], [v for k, v in os.environ.items() if k.startswith("LOCAL_")])
    OWN = [name for name in dict(os.environ) if name.startswith("HELPER_")]
    print("is noisy", file=sys.stderr)
    @dataclasses.dataclass
    class Options:
        rate: float = 0.1
"""


@pytest.mark.parametrize("way", [["train.py"], ["-m", "train"], ["-m", "package.train"]])
def test_a_warm_worker_sees_and_prints_what_a_cold_one_does(rig, way):
    rig.words[2:3] = way
    rig.write({"train.py": SHOWS_ITS_WORLD, "helper.py": HELPER})
    rig.write({"package/train.py": SHOWS_ITS_WORLD, "package/__init__.py": "print('package')"})
    assert rig.prepare() == ["library", "lazy"]
    output, how = rig.compare()
    assert how == "warm" and "\nRANK=8\n" in output and output.count("helper [") == 1


def test_a_variable_that_is_set_before_an_import_has_its_effect(rig):
    script = "import os\nos.environ['OMP_NUM_THREADS'] = '2'\nimport torch\n"
    rig.write({"train.py": script + "print(torch.get_num_threads())"})
    rig.prepare()
    assert rig.compare() == ("2\n", warm_up_to("train.py:2, which sets OMP_NUM_THREADS"))


@pytest.mark.parametrize(
    ("read", "what"),
    [
        ("int(os.environ.get('RANK', 0))", "reads RANK"),
        ("int(os.getenvb(b'RANK', b'0'))", "reads RANK"),
        ("8 * ('RANK' in os.environ)", "reads RANK"),
        ("int(os.environ.setdefault('RANK', '0'))", "reads RANK"),
        ("os.environ.update(MASTER_PORT='8') or os.environ['MASTER_PORT']", "reads MASTER_PORT"),
        ("os.environ.copy().get('RANK')", "copies all variables"),
    ],
)
def test_an_import_that_reads_the_rank_waits_for_it(rig, read, what):
    script = "import library, framework\nprint(framework.FOUND); library.work()"
    rig.write({"train.py": script, "site-packages/framework.py": f"import os\nFOUND = {read}"})
    assert rig.prepare() == ["library", "lazy"]
    assert rig.compare() == ("8\n", warm_up_to(f"framework.py:2, which {what}"))


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("FOUND = os.path.exists('checkpoint')", "stat"),
        ("FOUND = os.path.lexists('checkpoint')", "lstat"),
        ("FOUND = bool(pathlib.Path('checkpoint').resolve())", "lstat"),
        ("FOUND = pkgutil.get_data('config', 'imported').count(b'meanwhile') == 1", "open_code"),
        ("FOUND = 'checkpoint' in os.listdir()", "listdir"),
        ("FOUND = open('imported').read().count('meanwhile') == 1", "open"),
        ("FOUND = time.time() > os.stat('checkpoint').st_mtime", "time"),
        ("FOUND = not logging.basicConfig(filename='imported', filemode='w')", "open"),
    ],
)
def test_the_users_module_touches_files_and_clocks_only_in_its_attempt(rig, line, call):
    config = f"import library, logging, os, pathlib, pkgutil, time\n{line}"
    rig.write({"train.py": "import config\nprint(config.FOUND)", "config.py": config})
    assert rig.prepare() == ["library"]
    rig.write({"checkpoint": "", "imported": "meanwhile"})
    assert rig.compare() == ("True\n", warm_up_to(f"config.py:2, which calls {call}"))


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"helper.py": "FOUND = 2"}, "helper.py has changed"),
        ({"train.py": "print(2, 1)"}, "train.py has changed"),
        ({"site-packages/library/lazy.py": "FOUND = 2"}, "library/lazy.py has changed"),
        ({"library.py": "work = lambda: 2"}, "library is new"),
    ],
)
def test_code_that_was_edited_starts_cold(rig, files, why):
    script = "import helper, library\nprint(helper.FOUND, library.work())"
    rig.write({"train.py": script, "helper.py": "FOUND = 1"})
    assert rig.prepare() == ["library", "lazy"]
    rig.write(files)
    output, how = rig.compare()
    assert "2" in output and how.startswith("cold: ") and how.endswith(why)


def test_a_path_that_the_users_module_gives_a_library_is_read_only_in_the_attempt(rig):
    reader = """
        import ctypes
        c = ctypes.CDLL(None)
        size = lambda path: c.lseek(c.open(path.encode(), 0), 0, 2)
    """
    rig.write({"train.py": "import config", "site-packages/reader.py": reader, "weights": "1"})
    rig.write({"config.py": "import reader\nprint(reader.size('weights'))"})
    rig.prepare()
    rig.write({"weights": "123"})
    assert rig.compare() == ("3\n", warm_up_to("config.py:2, which gives a path to <lambda>"))


def test_a_part_of_a_package_that_was_missing_and_has_come_starts_cold(rig):
    script = "try:\n    import mine.local\nexcept ImportError:\n    pass"
    rig.write({"train.py": script, "mine/__init__.py": ""})
    rig.prepare()
    rig.write({"mine/local.py": "print('local')"})
    assert rig.compare() == ("local\n", "cold: mine/local.py has changed")


def test_a_lazy_import_does_not_see_a_library_that_is_half_imported(rig):
    lazy = "try:\n    from framework import FOUND\nexcept ImportError:\n    FOUND = None"
    rig.write({"train.py": "import library, framework\nprint(library.work())"})
    rig.write({"site-packages/framework.py": "import os; FOUND = os.environ['RANK']"})
    rig.write({"site-packages/library/lazy.py": lazy})
    rig.prepare()
    assert rig.compare() == ("8\n", warm_up_to("framework.py:1, which reads RANK"))
    rig.logged("leaves out library.lazy .*: it imports framework, whose own import is waiting")


def test_a_package_that_starts_a_debugger_does_not_let_the_standby_run_the_script(rig):
    rig.words[2:3] = ["-m", "package.train"]
    rig.write({"package/__init__.py": "import sys; sys.settrace(lambda *_: None)"})
    rig.write({"package/train.py": "import library; print(library.work())"})
    assert rig.prepare() == []
    assert rig.compare() == ("1\n", "cold: an import has called sys.settrace")


def test_an_edit_that_keeps_the_size_and_the_time_starts_cold(rig):
    rig.write({"train.py": "import helper\nprint(helper.FOUND)", "helper.py": "FOUND = 1"})
    rig.prepare()
    before = os.stat("helper.py")
    rig.write({"helper.py": "FOUND = 2"})
    os.utime("helper.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rig.compare() == ("2\n", "cold: helper.py has changed")


READS_MODE = "import os; FOUND = os.environ.get('MODE')"
SETS_MODE = "os.environ['MO' + 'DE'] = '7'"


@pytest.mark.parametrize(
    ("line", "lazy", "why"),
    [
        (SETS_MODE, READS_MODE, "the script sets MODE, which library.lazy reads"),
        (
            "if os.environ['RANK'] == '8': os.environ['MODE'] = '7'",
            READS_MODE,
            "the script sets MODE, which library.lazy reads",
        ),
        (SETS_MODE, READS_NATIVE, "libnative.so may have read MODE"),
        ("pass", "import os; FOUND = int(os.environ['RANK']) - 1", "lazy.py:1, which reads RANK"),
        ("random.seed(9)", "import random; FOUND = random.randrange(9)", "it draws random numbers"),
        ("library.FOUND = 7", "from library import FOUND", "it has raised ImportError"),
    ],
)
def test_a_lazy_import_that_depends_on_the_script_is_left_to_it(rig, line, lazy, why):
    script = f"import library, os, random\n{line}\nprint(library.work())"
    rig.write({"train.py": script, "site-packages/library/lazy.py": lazy})
    rig.compile("libnative.so", NATIVE % ("MODE", "MODE"))
    rig.prepare()
    assert rig.compare() == ("7\n", "warm")
    rig.logged(f"leaves out library.lazy and later lazy imports: .*{why}")


def test_a_variable_that_is_set_after_a_lazy_import_does_not_keep_that_out(rig):
    script = f"import library, os\nprint(library.work())\n{SETS_MODE}"
    rig.write({"train.py": script, "site-packages/library/lazy.py": READS_MODE})
    rig.prepare()
    rig.logged("ready, with 1 of")
    assert rig.compare() == ("None\n", "warm")


def test_a_variable_that_nothing_has_foretold_is_reported(rig):
    script = f"import library, os\nif os.environ['RANK'] == '8': {SETS_MODE}\nlibrary.work()"
    rig.write({"train.py": script, "site-packages/library/lazy.py": READS_MODE})
    rig.prepare()
    assert "MODE is set for the first time" in rig.warm()[2]
    rig.logged("leaves out library.lazy")


def test_only_parts_of_loaded_libraries_are_imported_ahead(rig):
    notes = "import library; library.note(__name__)"
    script = """
        import importlib.util, library, mine
        def main():
            import mine.part, other.part
            importlib.util.find_spec("library.lazy")
            try:
                import library.missing
            except ImportError:
                import library.part
        main()
    """
    rig.write({"train.py": script, "mine/__init__.py": "", "mine/part.py": notes})
    rig.write({f"site-packages/{name}/part.py": notes for name in ("library", "other")})
    assert rig.prepare() == ["library", "library.part"]
    assert rig.compare() == ("", "warm")


# There is no GPU here, so this stands for the driver.
DRIVER = "int cuCtxGetCurrent(void **context) { *context = context; return 0; }"


@pytest.mark.parametrize(
    ("framework", "why"),
    [
        ("import ctypes; ctypes.CDLL('./libcuda.so.1'); FOUND = 8", "has made a CUDA context"),
        (READS_NATIVE, "libnative.so may have read RANK"),
        ("import os; FOUND = dict(os.environ)['RANK']", "from a list of all variables"),
        ("import os; FOUND = 8 * ('8' in list(os.environ.values()))", "a list of all variables"),
        (
            "import threading, time; FOUND = 8\n"
            "threading.Thread(target=time.sleep, args=[600], name='x', daemon=True).start()",
            "has started the thread 'x'",
        ),
        ("import os; FOUND = 8; out = os.dup(1)", "a copy of the descriptor of stdout or stderr"),
        (
            "import os; FOUND = 8\nif os.path.exists('out') and not os.path.exists('free'): 1 / 0",
            "its imports have raised ZeroDivisionError('division by zero')",
        ),
    ],
    ids=["cuda", "getenv", "kept", "compared", "thread", "descriptor", "exception"],
)
def test_a_standby_that_is_unfit_to_wait_is_given_up(rig, framework, why):
    script = "import framework\nprint(framework.FOUND)"
    rig.write({"train.py": script, "site-packages/framework.py": framework})
    rig.compile("libnative.so", NATIVE % ("RANK", "RANK"))
    rig.compile("libcuda.so.1", DRIVER)
    rig.prepare()
    rig.write({"free": ""})
    output, how = rig.compare()
    assert output == "8\n" and how.startswith("cold: ") and how.endswith(why)


def test_a_variable_that_the_agent_did_not_foresee_starts_cold(rig, monkeypatch):
    rig.write({"train.py": "import framework", "framework.py": READS_MODE + "; print(FOUND)"})
    rig.prepare()
    monkeypatch.setenv("MODE", "7")
    assert rig.compare() == ("7\n", "cold: its standby has another MODE")


def test_an_import_that_was_told_of_a_terminal_starts_cold_if_the_output_is_a_file(rig):
    rig.write(
        {"train.py": "import colours", "colours.py": "import sys; print(sys.stdout.isatty())"}
    )
    ends, own = pty.openpty(), os.dup(1)
    try:
        os.dup2(ends[1], 1)
        rig.prepare()
    finally:
        os.dup2(own, 1)
    assert rig.compare() == ("False\n", "cold: an import has taken its output for a terminal")
    for descriptor in (*ends, own):
        os.close(descriptor)


def test_a_standby_that_is_still_importing_becomes_the_worker(rig):
    slow = "import os, time; open('began', 'w')\nwhile os.path.exists('slow'): time.sleep(0.01)"
    script = "import slow, os\nprint(os.environ['RANK'])"
    rig.write({"train.py": script, "site-packages/slow.py": slow, "slow": ""})
    rig.start_standbys()
    eventually((rig.folder / "began").exists)
    assert rig.warm(then=(rig.folder / "slow").unlink) == rig.cold() == (0, "8\n", "")
    rig.logged("rank 8 starts warm")


def test_a_python_that_would_run_the_script_at_once_gets_no_standby(tmp_path):
    for body, can_wait in [
        ('exec "$P" "$@"', True),
        ('exec "$P" -S "$@"', False),
        ('"$P" "$@"; exit', False),
    ]:
        (wrapper := tmp_path / "python").write_text(f"#!/bin/sh\n{body}\n")
        wrapper.chmod(0o755)
        assert standbys.Command([wrapper], {"P": sys.executable}).can_wait() == can_wait
