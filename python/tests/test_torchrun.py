"""Jobs of real torchrun agents, on each backend."""

import json
import os
import signal
import sys

import pytest
from agents import HERE, places
from support import eventually

import rankstore


@pytest.mark.parametrize("scheme", ["tcp", "redis", "etcd", "file"])
def test_a_spare_takes_a_killed_nodes_ranks_and_then_the_job_shrinks(job, url_of, scheme):
    job.url, flags = url_of(scheme), "--nnodes 2:3 --rdzv-id job-7"
    first, second, third = job.agents(3, flags)
    assert places([first, second, third]) == ["0/3", "1/3", "2/3"]
    spare = job.agent(flags, node=4)
    assert "2  127.0.0.3: rank 2, a sign of life" in job.until_status("Spares\n  127.0.0.4")

    second.process.kill()
    assert places([first, spare, third]) == ["0/3", "1/3", "2/3"]
    for agent in (first, spare, third):
        agent.logged("node 1 (127.0.0.2) has died")
    first.freeze()
    assert places([spare, third]) == ["0/2", "1/2"]
    first.process.kill()
    status = json.loads(job.command("status", "--job", "job-7", "--json"))["job"]
    assert (status["attempt"], [ending["attempt"] for ending in status["endings"]]) == (3, [1, 2])
    assert job.command("jobs").startswith("running    job-7  3 attempts  began 2")
    assert job.finish([spare, third]) == [[], []]
    assert job.command("jobs").startswith("succeeded  job-7  3 attempts")
    assert job.causes() == ["node_lost 127.0.0.2", "node_lost 127.0.0.1", None]
    assert job.command("keys") == "membership/v1/record/torchrun/job-7\ntorchrun/history/job-7\n"


@pytest.mark.parametrize("scheme", ["tcp", "redis", "etcd"])
def test_workers_outlast_a_store_that_comes_back_empty(job, restartable, scheme):
    store = restartable(scheme)
    job.url = store.url
    agents = job.agents(3, "--nnodes 2:3 --rdzv-id job-7")
    assert places(agents) == ["0/3", "1/3", "2/3"]
    job.until_status("2  127.0.0.3: rank 2")
    store.restart_empty(away_for=7)
    for node in range(3):
        job.until_status(f"{node}  127.0.0.{node + 1}: rank {node}, a sign", "--job", "job-7")
    assert "running, attempt 1" in job.command("status")
    agents.pop(1).process.kill()
    assert places(agents) == ["0/2", "1/2"]
    assert job.finish(agents) == [[], []]


NEEDS_A_STORE = """
import os, sys, time, torch.distributed as dist, rankstore.torch
def step(name):
    os.write(1, f"{name}\\n".encode())
    while not os.path.exists(f"{sys.argv[1]}/{name}"):
        time.sleep(0.05)
store = rankstore.open("env://")
step("started")
dist.init_process_group("gloo", init_method="rankstore+env://?prefix=own")
loader = rankstore.torch.ResumableLoader(range(12), store, "t", num_workers=1, in_order=False)
batches = iter(loader)
for count in 2, 4:
    next(batches), next(batches)
    dist.barrier(dist.new_group())
    assert loader.state_dict()["unfinished"] == [[2 * count, 12]]
    step(f"saved-{count}")
"""


def test_groups_and_loaders_need_no_job_store_once_their_workers_run(job, restartable, tmp_path):
    store = restartable("tcp")
    job.url, script = store.url, ["--no-python", sys.executable, "-c", NEEDS_A_STORE, tmp_path]
    agent = job.agent("--nproc-per-node 2", *script)
    for step, fault in [
        ("started", store.kill),
        ("saved-2", lambda: store.restart_empty(away_for=0)),
        ("saved-4", lambda: None),
    ]:
        assert places([agent] * 2) == [step] * 2
        fault()
        (tmp_path / step).touch()
    agent.finish()


def test_a_newcomer_grows_the_job_a_signalled_node_goes_and_a_spare_ends_well(job, url_of):
    job.url, flags = url_of("tcp"), "--nnodes 1:2 --rdzv-id job-7 --shutdown-timeout 1"
    # Nobody is found silent in this test's time.
    conf = "ttl=1h,last_call_timeout=0"
    first = job.agent(flags, conf=conf)
    assert first.line() == "0/1"
    second = job.agent(flags, node=2, conf=conf)
    eventually(lambda: "127.0.0.2" in job.command("status"))
    assert places([first, second]) == ["0/2", "1/2"]
    spares = [job.agent(flags, node=node, conf=conf) for node in (3, 4)]
    job.until_status("127.0.0.3, 127.0.0.4")
    second.process.terminate()
    assert first.line() == "0/2"
    first.logged("node 1 (127.0.0.2) was stopped")
    assert sorted(job.finish([first, *spares])) == [[], [], ["1/2"]]
    assert job.causes() == ["grew 127.0.0.2", "node_left 127.0.0.2", None]


def test_ddp_ends_with_the_same_weights_through_a_kill_a_freeze_and_a_restarted_store(
    job, restartable, tmp_path
):
    store = restartable("tcp")
    job.url, calm, rough = store.url, tmp_path / "calm", tmp_path / "rough"

    def start(folder, node):
        folder.mkdir(exist_ok=True)
        flags = f"--nnodes 2 --max-restarts 1 --rdzv-id {folder.name}"
        return job.agent(flags, HERE / "resuming_train.py", folder, node=node)

    (expected,), _ = [agent.finish() for agent in [start(calm, 1), start(calm, 2)]]
    rough.mkdir()
    for step in (2, 4, 6):
        (rough / f"pause-{step}").touch()
    agents = [start(rough, 1), start(rough, 2)]

    def paused_at(step):
        lines = [agent.line().split() for agent in agents]
        assert [line[1] for line in lines] == [str(step)] * 2
        return [int(line[3]) for line in lines]

    for step, victim, fault in [(2, 1, signal.SIGKILL), (4, 0, signal.SIGSTOP)]:
        lost = [paused_at(step)[victim], agents[victim].process.pid]
        try:
            for process in lost:
                os.kill(process, fault)
            agents[victim] = start(rough, 2 + step)
            paused_at(step)
        finally:
            for process in lost if fault == signal.SIGSTOP else []:
                os.kill(process, signal.SIGKILL)
        (rough / f"pause-{step}").unlink()
    paused_at(6)
    store.restart_empty(away_for=4)
    (rough / "pause-6").unlink()
    assert [agent.finish() for agent in agents] == [[expected]] * 2


HANGS = """
import os, sys, time
if os.environ["RANK"] == "1":
    time.sleep(600)
import torch.distributed as dist, rankstore.torch
dist.init_process_group("gloo", init_method=sys.argv[1])
"""


@pytest.mark.parametrize(
    ("way", "scheme", "conf"),
    [
        ("env://", "tcp", "ttl=3"),
        ("rankstore+env://", "redis", "ttl=3,relay=1"),
    ],
)
def test_status_names_the_node_that_is_missing_and_then_the_rank(job, url_of, way, scheme, conf):
    job.url, script = url_of(scheme), ["--no-python", sys.executable, "-c", HANGS, way]
    first = job.agent("--nnodes 2 --rdzv-id job-7", *script, conf=conf)
    status = job.until_status("1 of at least 2 nodes have come")
    assert "Nodes that have come\n  127.0.0.1" in status
    if way == "env://":
        first.logged("1 of at least 2 nodes have come: 127.0.0.1")
    job.agent("--nnodes 2 --rdzv-id job-7", *script, node=2, conf=conf)
    assert "Nobody is waiting" not in job.until_status("waiting for rank 1 (127.0.0.2)\n")
    assert "still has agents" in job.command("jobs", "--remove", "job-7")


OUTLIVES_RANK_0 = """
import os, sys, time, torch.distributed as dist
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
if dist.get_rank() == 0:
    store.set("pid", str(os.getpid()))
else:
    while os.path.exists(f"/proc/{int(store.get('pid'))}/fd/1"):
        time.sleep(0.05)
    library = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    print(store.add("n", 1), library.add("n", 2))
"""


def test_the_same_line_as_under_c10d_needs_no_server(job, port):
    job.url = f"localhost:{port}"
    conf = "read_timeout=900,join_timeout=100,close_timeout=9,heartbeat_timeout=5,colour=red"
    script = ["--no-python", sys.executable, "-c", OUTLIVES_RANK_0]
    agents = job.agents(2, "--nnodes 2", *script, conf=conf)
    assert [agent.finish()[-1:] for agent in agents][1] == ["1 2"]
    assert agents[0].errors().count("unknown to rankstore") == 1 and "colour" in agents[0].errors()


def test_the_job_ends_if_the_node_that_hosts_does_not_come_back(job, port):
    job.url = f"tcp://127.0.0.1:{port}"
    host, other = [
        job.agent("--nnodes 1:2", node=node, conf=f"ttl=3,join_timeout=20,is_host={2 - node}")
        for node in (1, 2)
    ]
    assert places([host, other]) == ["0/2", "1/2"]
    host.process.kill()
    other.finish(status=1)
    assert "the node that hosts the store" in other.errors()


def test_a_failed_job_runs_again_and_one_that_succeeded_is_refused_until_removed(job, url_of):
    job.url, flags = url_of("redis"), "--nnodes 2 --rdzv-id job-7"
    failing, other = job.agent(flags, "--no-python", "false"), job.agent(flags, node=2)
    failing.finish(status=1)
    other.finish(status=1)
    assert "the job has failed: rank 0 (127.0.0.1) exited with 1" in other.errors()
    assert job.command("jobs").startswith("failed     job-7  1 attempt  began")

    marker = job.stop.with_name("crashed")
    options = {"CRASH_ONCE": marker, "REPORT_URL": 1}
    agents = job.agents(2, f"{flags} --max-restarts 3", HERE / "train.py", **options)
    first, second = (agent.finish() for agent in agents)
    assert marker.exists() and first == second
    *urls, weights = first
    assert weights.startswith("weights") and len(set(urls)) == len(urls) >= 2
    assert all(line.startswith(f"url {job.url}/job-7/") for line in urls)

    assert [attempt["attempt"] for attempt in job.json("history")] == [1, 1, 2]

    again = job.agent(flags)
    again.finish(status=1)
    assert "give each job a new --rdzv-id" in again.errors() and "--remove" in again.errors()
    assert job.command("jobs", "--remove", "job-7") == job.command("keys") == ""


@pytest.mark.parametrize("scheme", ["tcp", "sqlite"])
def test_jobs_without_an_id_take_turns_and_their_workers_get_a_fresh_url(job, url_of, scheme):
    job.url, worker = url_of(scheme), ["--no-python", "rankstore", "add", "env://", "n", "1"]
    for _ in range(2):
        assert sorted(job.agent("--nproc-per-node 2", *worker).finish()) == ["1", "2"]
    assert len(rankstore.open(job.url).list_keys()) == 2


@pytest.mark.parametrize(
    "environment", [{}, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}], ids=["agent", "worker"]
)
def test_on_a_free_port_either_the_agent_or_worker_0_hosts(job, environment):
    job.url = "localhost:0"
    hosts = 'rankstore add "tcp://$MASTER_ADDR:$MASTER_PORT?timeout=1s" n 1; '
    joins = (
        'rankstore gather "tcp://$MASTER_ADDR:$MASTER_PORT?rank=0" g $TORCHELASTIC_USE_AGENT_STORE'
    )
    agent = job.agent("", "--no-python", "sh", "-c", hosts + joins, **environment)
    assert agent.finish() == (["False"] if environment else ["1", "True"])


def test_workers_train_through_a_relay_in_each_agent(job, url_of, tmp_path):
    job.url, script = url_of("tcp"), [HERE / "resuming_train.py", tmp_path]
    (tmp_path / "pause-0").touch()
    agents = job.agents(2, "--nnodes 2 --nproc-per-node 2", *script, conf="relay=1")
    assert all(agent.line().startswith("step 0") for agent in agents * 2)
    server = json.loads(job.command("status", "--json"))["job"]["server_status"]
    assert [relay["ranks"] for relay in server["relays"]] == [2, 2]
    (tmp_path / "pause-0").unlink()
    first, second = (agent.finish() for agent in agents)
    assert first == second and len(first) == 2
