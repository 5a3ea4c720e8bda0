"""Hangs and slow ranks, under real agents. `hanging_train.py` has the faults."""

import os
import re
import signal
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from agents import HERE, Job, python, shell
from support import eventually

SCRIPT = HERE / "hanging_train.py"
PYTHONS = {
    "newest": "RANKSTORE_TEST_TLS_PYTHON",
    "usual": "RANKSTORE_TEST_PYTHON",
    "2.8": "RANKSTORE_TEST_OLD_RECORDER",
    "2.6": "RANKSTORE_TEST_OLD_TORCHRUN",
}
PAUSED = "sleeping at `while not"
FOR_1 = r"ranks 0, 2 wait in \w+ \d+ for rank 1 \(127.0.0.2\), which is "
# Each fault's kind, its culprits, and its verdict, with lines' source in place of their numbers.
VERDICTS = {
    "before_init": ("absent", [1], rf"ranks 0, 2 wait in init_process_group for rank 1 .*{PAUSED}"),
    "checkpoint": ("absent", [1], FOR_1 + PAUSED),
    "loader": ("absent", [1], rf"{FOR_1}{PAUSED}.* \(its DataLoader worker 1\)$"),
    "ddp": ("absent", [1], f"{FOR_1}{PAUSED}.* in pause$"),
    "stopped": ("absent", [1], FOR_1 + "stopped at `signal.raise_signal"),
    "all_hold_the_gil": ("absent", [1], FOR_1 + "sleeping at `ctypes.PyDLL"),
    "late_for_a_subgroup": ("absent", [2], r"rank 0 waits in new_group of ranks 0, 2 for rank 2 "),
    "subgroups": (
        "absent",
        [2],
        rf"rank 1 waits in all_reduce 1 of ranks 1, 2 for rank 2 .*{PAUSED}.*; "
        r"rank 0 waits in all_reduce 1 of ranks 0, 1 for rank 1 ",
    ),
    "receives": (
        "absent",
        [1],
        "rank 2 waits in recv for rank 1 .*; rank 0 waits in recv for rank 2",
    ),
    "waits_for_a_receive": ("absent", [1], "rank 0 waits in recv for rank 1 "),
    "second_init": ("absent", [1], "ranks 0, 2 wait in init_process_group for rank 1 .* in pause"),
    "regex": ("absent", [1], FOR_1 + "running at `re.match"),
    "skip": (
        "mismatch",
        [1],
        r"in collective 20: .* split at collective 12: rank 1 made it at `.*# the loss` in skip, "
        "and rank 0 at `.*# the accuracy`",
    ),
    "other_call": (
        "mismatch",
        [1],
        "ranks 0, 2 call all_reduce.* at `dist.all_reduce.*; rank 1 calls broadcast.* at `dist.b",
    ),
    "ring": ("cycle", [0, 1, 2], r"in a cycle(; rank \d waits in all_reduce 1 of [^;]+){3}; each"),
}
# The last fault of each attempt never passes.
PLANS = {
    "newest": [",".join(list(VERDICTS)[:-3]), "skip", "other_call", "ring"],
    "2.8": ["before_init,loader,receives,all_hold_the_gil,checkpoint,other_call"],
    "2.6": ["before_init,ddp,subgroups,receives,stopped,other_call"],
}


class Hanging:
    """A job of three ranks, on nodes of these `sizes`."""

    def __init__(self, job, folder):
        self.job, self.folder, self.agents = job, folder, []
        os.mkfifo(folder / "all_hold_the_gil.fifo")

    def start(self, version, plan, conf="stall_warning=1", flags="", sizes=(1, 1, 1), **variables):
        self.job.python = os.environ[PYTHONS[version]] if version != "usual" else sys.executable
        flags = f"--rdzv-id hangs --nnodes {len(sizes)} {flags}"
        self.agents = [
            self.job.agent(
                f"{flags} --nproc-per-node {size}",
                *[SCRIPT, self.folder, *plan],
                node=node + 1,
                conf=conf,
                **variables,
            )
            for node, size in enumerate(sizes)
        ]
        for agent in self.agents:
            agent.allow(600)
        return self.agents

    def pid(self, fault, rank):
        file = self.folder / f"{fault}.{rank}"
        return int(eventually(lambda: file.exists() and file.read_text(), self.agents[0].errors))

    def status(self):
        return self.job.json("status", "--job", "hangs")["job"]

    def verdict(self, fault, pattern=None):
        """Other verdicts may come first: the last fault's, or one while a rank is slow to start."""
        source = SCRIPT.read_text().splitlines()

        def has_it():
            stall = self.status()["stall"] or {"verdict": "", "culprits": []}
            stall["verdict"] = re.sub(
                r"hanging_train.py:(\d+)",
                lambda line: f"`{source[int(line[1]) - 1].strip()}`",
                stall["verdict"],
            )
            frames = [frame for culprit in stall["culprits"] for frame in culprit["stack"]]
            is_stale = any(frame["function"] in VERDICTS.keys() - {fault} for frame in frames)
            return (
                not is_stale
                and re.search(pattern or VERDICTS[fault][2], stall["verdict"])
                and stall
            )

        for rank in range(3):
            self.pid(fault, rank)
        return eventually(has_it, lambda: (fault, self.status()["stall"]))

    def release(self, fault):
        (self.folder / fault).touch()
        if fault == "stopped":
            os.kill(self.pid(fault, 1), signal.SIGCONT)
        if fault == "all_hold_the_gil":
            os.close(os.open(self.folder / f"{fault}.fifo", os.O_RDWR))


@pytest.fixture
def job(restartable, spawn, tmp_path):
    """Its store ends after its agents, which would otherwise take long to end."""
    job = Job(spawn, tmp_path)
    job.url = restartable("tcp").url
    return job


@pytest.fixture
def hanging(job, tmp_path):
    return Hanging(job, tmp_path)


@pytest.mark.parametrize("version", PLANS)
def test_each_hang_is_traced_to_its_rank_and_its_line(hanging, version):
    agents = hanging.start(version, PLANS[version], flags="--max-restarts 9")
    for faults in (attempt.split(",") for attempt in PLANS[version]):
        for fault in faults:
            stall, (kind, culprits, _) = hanging.verdict(fault), VERDICTS[fault]
            named = [(culprit["rank"], culprit["host"]) for culprit in stall["culprits"]]
            assert stall["kind"] == kind, stall
            assert named == [(rank, f"127.0.0.{rank + 1}") for rank in culprits], stall
            assert "hunter2" not in str(stall)
            if fault != faults[-1]:
                hanging.release(fault)
        os.kill(hanging.pid(faults[-1], 1), signal.SIGKILL)
    for agent in agents:
        agent.logged("rank 1 calls broadcast")
    eventually(lambda: hanging.job.causes()[0])
    first = hanging.job.json("history")[0]
    assert first["cause"]["signal"] == "SIGKILL" and not first["stall"]["has_cleared"], first


def test_a_healthy_pause_is_reported_then_cleared_and_restarts_nothing(hanging):
    agents, job = hanging.start("usual", ["checkpoint,equal"], sizes=(1, 2)), hanging.job
    hanging.verdict("checkpoint")
    assert re.match(
        r"job hangs: stalled for \d+s, attempt 1, on 2 nodes\n\n"
        r"ranks 0, 2 wait in barrier 1 for rank 1 \(127.0.0.2\), which is \w+ at\n"
        r"  hanging_train.py:\d+ in pause\n",
        job.command("status"),
    )
    odd, common = job.json("stacks")
    assert (odd["ranks"], common["ranks"]) == ([1], [0, 2])
    assert [frame["function"] for frame in odd["stack"][-3:]] == ["pause", "checkpoint", "<module>"]
    assert job.command("stacks", "--rank", "2").startswith("rank 2 (127.0.0.2) is sleeping\n  /")
    assert "has no rank 3: its last is 2" in job.command("stacks", "--rank", "3")

    hanging.release("checkpoint")
    for agent in agents:
        agent.logged("the stall has cleared")
        assert "for rank 1 (127.0.0.2), which is" in agent.errors()
    eventually(lambda: hanging.status()["stall"] is None)
    (hanging.folder / "equal").touch()
    job.finish(agents)
    assert job.causes() == [None]
    assert re.search(
        r"succeeded; it stalled at .*, and went on: ranks 0, 2", job.command("history")
    )
    assert "runs no attempt: succeeded" in job.command("stacks")


def test_healthy_training_reports_nothing_and_a_slow_rank_is_named(hanging):
    phases = ["idle", "evaluation", "uneven", "equal", "slow"]
    agents = hanging.start("newest", [",".join(phases)], "stall_restart=4")
    for phase in phases:
        for rank in range(3):
            hanging.pid(phase, rank)
        if phase == "slow":
            eventually(lambda: hanging.status()["slow_ranks"] == [1], hanging.status)
            assert "steadily come last\n  rank 1 (127.0.0.2): " in hanging.job.command("status")
        else:
            # The length of the phase is what is tested.
            time.sleep(6)
            assert hanging.status()["slow_ranks"] == [], phase
        (hanging.folder / phase).touch()
    hanging.job.finish(agents)
    assert hanging.job.causes() == [None]
    assert not any("no progress" in agent.errors() for agent in agents)


def test_a_job_that_names_no_backend_is_seen_to_make_progress(hanging):
    (agent,) = hanging.start("2.6", ["equal,checkpoint"], sizes=(3,), BACKEND="")
    hanging.pid("equal", 0)
    # The length of the training is what is tested.
    time.sleep(4)
    (hanging.folder / "equal").touch()
    hanging.verdict("checkpoint", rf"for rank 1 .*{PAUSED}")
    assert (
        "wait in all_reduce" not in agent.errors() and "waits in all_reduce" not in agent.errors()
    )


def test_stall_restart_spends_the_budget_and_moves_the_job_off_the_host(hanging):
    conf, plan = "stall_warning=1,stall_restart=4", ["gate,checkpoint", "ring"]
    agents = hanging.start("usual", plan, conf, "--max-restarts 1", sizes=(1, 2))
    hanging.pid("gate", 1)
    flags = "--rdzv-id hangs --nnodes 2 --max-restarts 1 --nproc-per-node 2"
    spare = hanging.job.agent(flags, SCRIPT, hanging.folder, *plan, node=3, conf=conf)
    hanging.job.until_status("Spares")
    hanging.release("gate")
    for agent in (*agents, spare):
        agent.finish(1)
    assert hanging.job.causes() == ["stalled 127.0.0.2", "stalled None"]
    first, second = (attempt["cause"] for attempt in hanging.job.json("history"))
    assert first["rank"] == 1 and re.search(r"hanging_train.py:\d+ in pause", first["message"])
    assert "in a cycle" in second["message"] and "127.0.0.3" in second["message"]
    assert "the job has used up its 1 restart" in agents[0].errors()


def test_unequal_sizes_are_a_failure_and_no_stall(hanging):
    for agent in hanging.start("newest", ["unequal_sizes"], "stall_warning=30", sizes=(3,)):
        agent.finish(1)
    (attempt,) = hanging.job.json("history")
    assert attempt["cause"]["kind"] == "worker_failed" and "stall" not in attempt


def test_a_frozen_node_is_named_and_the_stall_shows_on_the_dashboard(hanging, spawn):
    agents = hanging.start("usual", ["equal"], "stall_warning=1,ttl=600", sizes=(2, 1))
    worker = hanging.pid("equal", 2)
    page = spawn("rankstore", "dashboard", hanging.job.url, "--listen", "127.0.0.1:0").line()
    page = page.removeprefix("listening on ").rstrip("/")

    def read(path):
        with urllib.request.urlopen(page + path) as response:
            return response.read().decode()

    def seconds():
        return float(re.search(r'job_stalled_seconds{job_id="hangs"} (.*)', read("/metrics"))[1])

    agents[1].freeze()
    os.kill(worker, signal.SIGSTOP)
    hanging.verdict("equal", r"for rank 2 \(127.0.0.2\), .*its agent does not answer")
    eventually(lambda: seconds() >= 1 and "ranks 0, 1 wait in " in read("/"))
    for pid in (worker, agents[1].process.pid):
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: seconds() == 0)


# Root may read any process, unless CAP_SYS_PTRACE is dropped, as it is in a container.
NO_PTRACE = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(24, 19, 0, 0, 0)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def test_without_ptrace_the_probe_gives_the_stack(hanging, monkeypatch, tmp_path):
    confined = tmp_path / "confined"
    confined.write_text(f"#!{sys.executable}{NO_PTRACE}")
    confined.chmod(0o755)
    monkeypatch.setitem(PYTHONS, "confined", "CONFINED")
    monkeypatch.setenv("CONFINED", str(confined))
    hanging.start("confined", ["forbid_ptrace,checkpoint,loader,regex"], sizes=(1, 2))
    hanging.verdict("checkpoint", rf"{FOR_1}{PAUSED}.*` in pause$")
    hanging.release("checkpoint")
    missing = r"\(no stack of its DataLoader worker 1: ptrace is refused\)"
    hanging.verdict("loader", f"{FOR_1}sleeping at `for batch in DataLoader.* {missing}")
    hanging.release("loader")
    hanging.verdict("regex", FOR_1 + r"running \(no stack: ptrace is refused, and its probe does")


def test_with_a_pre_shared_key_the_agents_use_the_jobs_store(hanging, url_of):
    hanging.job.url = url_of("redis")
    hanging.start("newest", ["checkpoint"], sizes=(1, 2), TORCH_TCPSTORE_TLS_PSK="a1" * 32)
    hanging.verdict("checkpoint")
    assert [place["ranks"] for place in hanging.job.json("stacks")] == [[1], [0, 2]]


# PyTorch cannot write a thread's name that is no UTF-8 as JSON, and throws.
BREAKS_THE_RECORDER = """
import ctypes, os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
ctypes.CDLL(None).prctl(15, b"\\xff")
dist.barrier()
library = ctypes.CDLL(None)
if dist.get_rank() == 0:
    print(os.getpid(), flush=True)
    library = ctypes.PyDLL(None)
library.open(os.fsencode(sys.argv[1]), os.O_RDONLY)
dist.barrier()
dist.destroy_process_group()
"""


def test_a_probe_that_fails_says_so_once_and_the_job_goes_on(job, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    script = python(BREAKS_THE_RECORDER)
    agent = job.agent("--nproc-per-node 2", *script, fifo, conf="stall_warning=1")
    agent.logged("the probe of rank 1 is off")
    # Rank 0 holds the GIL. The thread that has read its recorder stays where the exception left it.
    threads = Path(f"/proc/{agent.line()}/task")
    eventually(
        lambda: any(name.read_bytes() == b"rankstore-probe\n" for name in threads.glob("*/comm"))
    )
    with open(fifo, "r+b", buffering=0):
        agent.finish()
    assert agent.errors().count("the probe of") == 2


def test_stacks_need_no_probe_and_are_found_below_a_shell(job):
    code = "import sys, time; print('_rankstore_probe' in sys.modules, flush=True); time.sleep(600)"
    plain = job.agent("--rdzv-id plain", *python(code), conf="probe=0")
    wrapped = shell(f'"{sys.executable}" -c "{code}"; true')
    wrapped = job.agent("--rdzv-id wrapped", *wrapped, conf="stall_restart=1")
    assert plain.line() == "False"
    wrapped.line()
    wrapped.logged("stall_restart cannot see the waits of rank 0")
    expected = "rank 0 (127.0.0.1) is sleeping\n  <string>:1 in <module>\n"
    for name in ("plain", "wrapped"):
        eventually(lambda name=name: job.command("stacks", "--job", name) == expected)


NEVER_STARTS = """
import os, sys, time
if os.environ["RANK"] == "1" and sys.argv[1] != "subgroup": time.sleep(600)
import torch.distributed as dist
if sys.argv[1] == "nccl":
    # As NCCL's rank 0 does, which then waits outside the store.
    store = next(dist.rendezvous("env://"))[0]
    store.set("id", "0")
    time.sleep(600)
dist.init_process_group("gloo")
time.sleep(600) if dist.get_rank() == 1 else dist.new_group([0, 1])
"""


@pytest.mark.parametrize("case", ["nccl", "identical", "subgroup"])
def test_status_names_a_rank_that_is_late_for_a_group_at_once(job, case):
    identical = {"TORCH_ELASTIC_WORKER_IDENTICAL": int(case == "identical")}
    job.agent(
        "--nproc-per-node 2", *python(NEVER_STARTS), case, conf="stall_warning=none", **identical
    )
    if case == "subgroup":
        job.until_status("/1//cpu//")
    assert "of 2 have connected" in job.until_status("\nwaiting for rank 1 (127.0.0.1)\n")
