"""From a fault to the next attempt, under real agents: noticing, stopping, and standbys."""

import itertools
import json
import os
import re
import select
import signal
import sys
from pathlib import Path

import pytest
from agents import HERE, places, python, shell
from support import PATIENCE, eventually

import rankstore

# With these, a test ends only if nothing waits for a node's silence, or a worker's time to stop.
NO_SILENCE, NO_TIMEOUT = "ttl=1h", "--shutdown-timeout 9999"


def is_alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def children_of(agent):
    lists = Path(f"/proc/{agent.process.pid}/task").glob("*/children")
    return [int(pid) for file in lists for pid in file.read_text().split()]


# Noticing.


def start_on(hosts, url, conf):
    line = ["--nnodes=2", f"--rdzv-endpoint={url}", "--rdzv-id=7", f"--rdzv-conf={conf}"]
    worker = shell("echo $RANKSTORE_ATTEMPT:$RANK; until [ -e stop ]; do sleep 0.1; done")
    return [host.spawn("rankstore", "run", *line, *worker) for host in hosts]


def until_spare(host, url, spare):
    eventually(lambda: f"Spares\n  {spare.name}" in host.shell(f"rankstore status {url}"))


@pytest.mark.parametrize("variables", [{}, {"TORCH_TCPSTORE_TLS_PSK": "00" * 32}], ids=["", "psk"])
def test_killed_agents_are_replaced_without_their_ttl_also_node_0s(network, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hosts, url = network.cluster("a", "b", "c", "d"), f"sqlite://{network.folder}/store"
    agents = start_on(hosts[:2], url, NO_SILENCE)
    assert places(agents) == ["1:0", "1:1"]
    # One of the two is the watcher.
    for rank, spare in enumerate(hosts[2:]):
        lost, agents[rank : rank + 1] = agents[rank], start_on([spare], url, NO_SILENCE)
        # A store without leases would be watched for half a `ttl`.
        agents[rank].logged("this node is a spare")
        lost.process.kill()
        assert places(agents) == [f"{rank + 2}:0", f"{rank + 2}:1"]
    (network.folder / "stop").touch()
    assert [agent.finish() for agent in agents] == [[], []]
    history = json.loads(hosts[0].shell(f"rankstore history {url} --json"))
    assert [entry["cause"] and entry["cause"]["message"] for entry in history] == [
        "node 0 (a) has died",
        "node 1 (b) has died",
        None,
    ]


def test_a_hundred_cuts_of_all_connections_under_load_replace_nobody(network, python):
    server, *hosts = network.cluster("server", "a", "b", "spare")
    server.spawn("rankstore", "serve", "--listen", "0.0.0.0:29400").line()
    url = f"tcp://{server.address}:29400"
    agents = start_on(hosts[:2], url, "ttl=10")
    assert places(agents) == ["1:0", "1:1"]
    agents += start_on(hosts[2:], url, "ttl=10")
    until_spare(server, url, hosts[2])
    for _ in range(2 * os.cpu_count()):
        python("while True: pass")
    for cut in range(100):
        host, peer = hosts[cut % 2], hosts[1 - cut % 2]

        # Each cut is of the store's connection and of both beacons', so it waits for those.
        def is_connected(host=host, peer=peer):
            listed = host.shell("ss --no-header --tcp --numeric state established")
            return server.address in listed and listed.count(f"{peer.address}:") >= 2

        eventually(is_connected)
        assert peer.address in host.shell("ss --kill --tcp --numeric state established")
    assert "running, attempt 1, on 2 nodes" in server.shell(f"rankstore status {url}")
    (network.folder / "stop").touch()
    assert [agent.finish() for agent in agents] == [[], [], []]


# Stopping.

HOLDS_ON = """
import ctypes, os, signal, subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp)
os.write(1, f"{os.getpid()} {child.pid}\\n".encode())
signal.raise_signal(signal.SIGSTOP) if os.environ["RANK"] == "0" else ctypes.PyDLL(None).pause()
"""


@pytest.mark.parametrize("way", ["script", "shell"])
def test_no_worker_or_standby_outlives_an_agent_that_is_killed(job, url_of, tmp_path, way):
    (script := tmp_path / "train.py").write_text(HOLDS_ON)
    job.url, wrapped = url_of("tcp"), [*shell('"$0" "$1"; true'), sys.executable, script]
    worker = [script] if way == "script" else wrapped
    agent = job.agent("--nproc-per-node 2", *worker, conf="standby=1")
    pids = " ".join(places([agent] * 2)).split()
    agent.logged("local rank 1 is ready" if way == "script" else "and not --no-python")
    pids += children_of(agent)
    os.killpg(agent.process.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, pids)), lambda: list(filter(is_alive, pids)))


# Rank 2 fails when it is told to. The others trap SIGTERM, and meet in a group of their own.
TRAPS = """
import asyncio, multiprocessing, os, signal, sys, threading, time, torch.distributed as dist
def until(name):
    while not os.path.exists(f"{sys.argv[1]}/{name}"):
        time.sleep(0.05)
def save():
    until("saved")
    os.write(1, b"saved\\n")
async def upload():
    while not os.path.exists(f"{sys.argv[1]}/saved"):
        await asyncio.sleep(1)
    save()
if os.environ["RANKSTORE_ATTEMPT"] == "2":
    sys.exit(print("again"))
signal.signal(signal.SIGTERM, lambda *_: None)
dist.init_process_group("gloo")
pair, other = dist.new_group([0, 1]), dist.new_group([0, 1])
rank, way = dist.get_rank(), sys.argv[2]
os.write(1, b"up\\n")
if rank == 2:
    until("fail"), os._exit(3)
elif rank == 1:
    dist.barrier(pair)
    os.write(1, b"met\\n")
elif way == "stopped":
    signal.raise_signal(signal.SIGSTOP)
elif way == "main":
    work = dist.barrier(other, async_op=True)
    save(), dist.barrier(pair)
else:
    {
        "waiting": threading.Thread(target=threading.Event().wait, daemon=True),
        "thread": threading.Thread(target=lambda: asyncio.run(upload())),
        "child": multiprocessing.get_context("fork").Process(target=save),
    }[way].start()
    dist.barrier(other)
os._exit(0)
"""


def start_trapping(job, url_of, tmp_path, way, nodes=3):
    job.url = url_of("tcp")
    flags = f"--nnodes {nodes} --nproc-per-node {3 // nodes} --rdzv-id 7 --max-restarts 1"
    agents = job.agents(nodes, f"{flags} {NO_TIMEOUT}", *python(TRAPS), tmp_path, way)
    assert places(agents * (3 // nodes)) == ["up"] * 3
    (tmp_path / "fail").touch()
    return agents


@pytest.mark.parametrize(("way", "nodes"), [("stopped", 3), ("waiting", 3), ("waiting", 1)])
def test_workers_that_are_stopped_or_wait_in_vain_are_killed(job, url_of, tmp_path, way, nodes):
    agents = start_trapping(job, url_of, tmp_path, way, nodes)
    assert "".join(line for agent in agents for line in agent.finish()) == "again" * 3
    assert "the workers are killed: all are stopped, or wait in vain" in agents[0].errors()
    assert job.json("history")[0]["cause"]["rank"] == 2


@pytest.mark.parametrize("way", ["main", "thread", "child"])
def test_nobody_is_killed_while_one_worker_of_any_node_may_be_saving(job, url_of, tmp_path, way):
    agents = start_trapping(job, url_of, tmp_path, way)
    store = rankstore.open(job.url)

    def looks():
        return [int(store.get(key)) for key in store.list_keys() if key.endswith("busy")]

    # That is four times what it takes to give workers up.
    eventually(lambda: sum(looks()) > 30)
    assert not any("killed" in agent.errors() for agent in agents)
    (tmp_path / "saved").touch()
    expected = [["saved", "again"], ["met"] * (way == "main") + ["again"], ["again"]]
    assert [agent.finish() for agent in agents] == expected


def test_what_a_shell_has_started_may_save_before_the_next_attempt_begins(job, url_of, tmp_path):
    (saver := tmp_path / "saver").write_text(
        f"trap 'echo saving; {job.idles}; echo saved; exit' TERM; echo up; sleep 600"
    )
    worker = f"""
        [ $RANKSTORE_ATTEMPT = 2 ] && echo again && exit
        [ $RANK = 0 ] && sh {saver}; until [ -e {tmp_path}/fail ]; do sleep 0.1; done; exit 3"""
    job.url, flags = url_of("tcp"), f"--nnodes 2 --rdzv-id 7 --max-restarts 1 {NO_TIMEOUT}"
    agents = job.agents(2, flags, *shell(worker))
    assert agents[0].line() == "up"
    (tmp_path / "fail").touch()
    assert agents[0].line() == "saving"
    agents[1].logged("it waits for node 0 (127.0.0.1) to stop")
    assert job.finish(agents) == [["saved", "again"], ["again"]]


def test_the_shutdown_timeout_holds_after_a_failure_on_the_same_node(job, url_of):
    worker = f"""
        [ $RANK = 0 ] && trap '' TERM && touch {job.stop} && sleep 25 && echo outlasted
        {job.idles}; exit 3"""
    job.url = url_of("tcp")
    assert job.agent("--nproc-per-node 2 --shutdown-timeout 1", *shell(worker)).finish(1) == []


# Standbys.

FAILS_ONCE = """
import os, sys, time, torch
print("imported", flush=True)
torch.optim.SGD([torch.zeros(1)], lr=1)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print(sys.argv[2], [os.environ[name] for name in ("RANK", "LOCAL_RANK", "RANKSTORE_ATTEMPT")])
sys.exit(os.environ["RANKSTORE_ATTEMPT"] == "1")
"""


@pytest.mark.parametrize("variable", ["RANKSTORE_TEST_OLD_TORCHRUN", "RANKSTORE_TEST_TLS_PYTHON"])
def test_the_oldest_and_the_newest_torchrun_start_warm_into_their_logs(job, tmp_path, variable):
    (script := tmp_path / "train.py").write_text(FAILS_ONCE)
    job.url, job.python = "localhost:0", os.environ[variable]
    flags = f"--max-restarts 1 --tee 1 --log-dir {tmp_path}/logs"
    agent = job.agent(flags, script, job.stop, "${local_rank}", conf="standby=1")
    eventually(lambda: re.search("is ready, with [1-9]", agent.errors()), agent.errors)
    (output,) = job.finish([agent])
    assert output[-2:] == ["[default0]:imported", "[default0]:0 ['0', '0', '2']"]
    assert "rank 0 starts warm" in agent.errors()


@pytest.mark.parametrize(
    ("flag", "why"),
    [
        ("--run-path", "a standby needs a script or --module"),
        ("--virtual-local-rank", "a standby does not work with --virtual-local-rank"),
    ],
)
def test_a_launch_that_can_have_no_standby_says_so(job, tmp_path, flag, why):
    (script := tmp_path / "train.py").write_text("import os; print(os.environ['RANK'])")
    job.url = "localhost:0"
    agent = job.agent(flag, script, conf="standby=1")
    assert agent.finish() == ["0"] and f"start cold, despite standby=1: {why}" in agent.errors()


FAULTS = [
    "worker",
    "node",
    "signal",
    "worker",
    "stopped",
    "agent",
    "frozen",
    "drain",
    "node",
    "worker",
]


def test_ddp_ends_with_the_same_weights_through_ten_faults_with_standbys(
    job, restartable, tmp_path
):
    job.url, agents = restartable("tcp").url, {}
    calm, rough = tmp_path / "calm", tmp_path / "rough"

    nodes = itertools.count(1)

    def start(folder, node, conf="ttl=10"):
        flags = f"--nnodes 2 --max-restarts 9 --shutdown-timeout 2 --rdzv-id {folder.name}"
        script = [HERE / "resuming_train.py", folder]
        agent = job.agent(flags, *script, node=node, conf=conf, STEPS=2 * len(FAULTS) + 2)
        agent.allow(1200)
        return agent

    def add_node():
        node = next(nodes)
        agents[start(rough, node, "ttl=10,standby=1")] = node

    def paused_at(step):
        """The two workers' ids, by their agents."""
        found, outputs = {}, {agent.process.stdout: agent for agent in agents}
        while len(found) < 2:
            ready, _, _ = select.select(list(outputs), [], [], PATIENCE)
            assert ready, logs()
            output = ready[0]
            _, number, _, pid = outputs[output].line().split()
            assert int(number) == step
            found[outputs[output]] = int(pid)
        return dict(sorted(found.items(), key=lambda item: agents[item[0]]))

    def logs():
        return "\n".join(agent.errors() for agent in agents)

    def is_ready(agent):
        return re.search("ready, with [1-9]", agent.errors().rpartition(" starts ")[2])

    calm.mkdir(), rough.mkdir()
    (expected,), _ = [agent.finish() for agent in [start(calm, 1), start(calm, 2)]]
    for step in range(len(FAULTS)):
        (rough / f"pause-{2 * step + 1}").touch()
    for _ in range(3):
        add_node()
    for count, fault in enumerate(FAULTS):
        workers = list(paused_at(2 * count + 1).items())
        (victim, worker), (_, peer) = workers[::-1] if count % 2 else workers
        eventually(lambda: all(map(is_ready, agents)), logs)
        if fault == "drain":
            job.command("drain", f"127.0.0.{agents[victim]}", "--job", "rough")
        for pid, number in {
            "worker": [(worker, signal.SIGKILL)],
            "stopped": [(worker, signal.SIGSTOP), (peer, signal.SIGKILL)],
            "node": [(worker, signal.SIGKILL), (victim.process.pid, signal.SIGKILL)],
            "agent": [(victim.process.pid, signal.SIGKILL)],
            "signal": [(victim.process.pid, signal.SIGTERM)],
            "frozen": [(worker, signal.SIGSTOP), (victim.process.pid, signal.SIGSTOP)],
        }.get(fault, []):
            os.kill(pid, number)
        is_lost = fault not in ("worker", "stopped")
        if is_lost:
            del agents[victim]
        for agent in paused_at(2 * count + 1):
            eventually(lambda agent=agent: " starts " in agent.errors())
            assert agent.errors().rpartition(" starts ")[2].startswith("warm"), agent.errors()
        if is_lost:
            victim.process.kill()
            add_node()
        (rough / f"pause-{2 * count + 1}").unlink()
    assert sorted(agent.finish() for agent in agents) == [[], [expected], [expected]]
    assert len(job.causes("--job", "rough")) == len(FAULTS) + 1
