"""What a job says of why its attempts ended, and what they cost it."""

import json
import os
import signal
import sys

import pytest
from agents import HERE, places, python, shell
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

GLOO_FOREVER = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
os.write(1, f"{os.getpid()}\\n".encode())
while True:
    dist.barrier()
    time.sleep(0.05)
"""


def cause(rank, host, exit_code=None, signal=None, message=None):
    found = {"rank": rank, "host": host, "exit_code": exit_code, "signal": signal}
    return {"kind": "worker_failed", **found, "message": message}


@pytest.mark.parametrize("style", ["plain", "cleans-up", "prints-and-exits"])
def test_a_fault_on_each_rank_in_turn_is_blamed_on_that_rank(network, style):
    hosts = network.cluster("n-0", "n-1", "n-2")
    faults = [(fault, rank) for fault in ("kill", "raise", "exit") for rank in range(3)]
    faults.append(("raise", 1))
    url = f"sqlite://{network.folder}/store"
    line = f"rankstore run --nnodes 3 --max-restarts 9 --rdzv-endpoint {url} --rdzv-conf ttl=30"
    script = [HERE / "failing_train.py", style, *(f"{fault}@{rank}" for fault, rank in faults)]
    agents = [host.spawn(*line.split(), *script) for host in hosts]
    for agent in agents:
        agent.allow(600)
    for agent in agents:
        agent.finish(status=1)

    def expected(fault, rank):
        details = {
            "kill": {"signal": "SIGKILL"},
            "raise": {"exit_code": 1, "message": f"ValueError: corrupt shard {rank}"},
            "exit": {"exit_code": 7},
        }
        return cause(rank, f"n-{rank}", **details[fault])

    history = json.loads(hosts[0].shell(f"rankstore history {url} --json"))
    assert [attempt["cause"] for attempt in history] == [expected(*fault) for fault in faults]
    for log in (agent.errors() for agent in agents):
        assert "attempt 2 of the job has ended: rank 1 (n-1) was killed by SIGKILL" in log
        assert "attempt 9 of the job has ended: rank 2 (n-2) exited with 7" in log
        assert log.splitlines()[-1].endswith(
            "the job has failed: rank 1 (n-1) exited with 1: ValueError: corrupt shard 1; "
            "the job has used up its 9 restarts"
        )


OVERTAKEN = """
import atexit, os, sys, time, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    dist.barrier()
elif os.environ["RANKSTORE_ATTEMPT"] == "1":
    try:
        raise OSError("the disk is full")
    finally:
        dist.destroy_process_group()
        time.sleep(600)
else:
    atexit.register(time.sleep, 600)
    dist.destroy_process_group()
    sys.exit(3)
"""


def test_a_worker_that_was_overtaken_on_its_way_out_is_still_blamed(job, url_of):
    job.url = url_of("tcp")
    job.agent("--nproc-per-node 2 --max-restarts 1", *python(OVERTAKEN)).finish(status=1)
    assert [attempt["cause"] for attempt in job.json("history")] == [
        cause(1, "127.0.0.1", message="OSError: the disk is full"),
        cause(1, "127.0.0.1", exit_code=3),
    ]


FREEZES = """
import datetime, os, signal, time, torch.distributed as dist
dist.init_process_group("gloo")
impatient = dist.new_group(timeout=datetime.timedelta(seconds=5))
if dist.get_rank() == 1 and os.environ["RANKSTORE_ATTEMPT"] == "1":
    os.kill(os.getpid(), signal.SIGSTOP)
if dist.get_rank() == 1:
    time.sleep(600)
dist.barrier(impatient)
"""


def test_a_worker_that_freezes_is_blamed_and_not_the_peer_that_times_out(job, url_of):
    job.url, flags = url_of("tcp"), "--nnodes 3 --max-restarts 1 --shutdown-timeout 1"
    for agent in job.agents(3, flags, *python(FREEZES)):
        agent.finish(status=1)
    asleep = "its peers timed out in a collective, while it was in <module> at <string>:8"
    assert [attempt["cause"] for attempt in job.json("history")] == [
        cause(1, "127.0.0.2", message="its process was stopped, as by SIGSTOP"),
        cause(1, "127.0.0.2", message=asleep),
    ]


def test_a_missing_interface_is_blamed_beside_a_peer_that_trains_in_an_except_block(job, url_of):
    job.url = url_of("tcp")
    worker = python(
        "import torch.distributed as dist\n"
        "try: open('no-checkpoint')\nexcept OSError: dist.init_process_group('gloo')"
    )
    for agent in [
        job.agent("--nnodes 2", *worker, node=node, GLOO_SOCKET_IFNAME=interface)
        for node, interface in [(1, "lo"), (2, "none9")]
    ]:
        agent.finish(status=1)
    (attempt,) = job.json("history")
    assert attempt["cause"]["rank"] == 1 and "none9" in attempt["cause"]["message"]


def test_workers_without_the_probe_get_an_exit_code_and_the_first_to_end_is_blamed(job, url_of):
    job.url = url_of("tcp")
    # The agent looks at its workers too rarely to see which ended first.
    ends = (
        "[ $RANK = 1 ] && echo $$$$ > $0 && exit 5; "
        "until [ -s $0 ] && grep -q ') Z' /proc/$(cat $0)/stat; do sleep 0.1; done; "
        "sleep 0.2; exit 6"
    )
    flags = "--nproc-per-node 2 --monitor-interval 2"
    job.agent(flags, *shell(ends), job.stop).finish(status=1)
    assert job.json("history")[0]["cause"] == cause(1, "127.0.0.1", exit_code=5)


def fail_on_rank_1():
    if os.environ["RANK"] == "1":
        raise KeyError("label")
    signal.pause()


def test_a_function_that_raises_is_blamed_and_its_caller_gets_torchs_error(job, url_of):
    job.url = url_of("tcp")
    options = {"rdzv_backend": "rankstore", "rdzv_endpoint": job.url, "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, 2, run_id="7", max_restarts=0, start_method="fork", **options)
    with pytest.raises(ChildFailedError, match="the job has failed: rank 1 ") as raised:
        elastic_launch(config, fail_on_rank_1)()
    assert raised.value.get_first_failure()[0] == 1
    assert job.json("history")[0]["cause"] == cause(1, "127.0.0.1", 1, message="KeyError: 'label'")


def test_a_killed_node_costs_no_restart_though_its_peers_fail_first(job, url_of):
    job.url, flags = url_of("tcp"), "--nnodes 2 --rdzv-id 7"
    survivor, lost = job.agents(2, flags, *python(GLOO_FOREVER))
    places([survivor, lost])
    spare = job.agent(flags, *python(GLOO_FOREVER), node=3)
    job.until_status("Spares")
    lost.process.kill()
    places([survivor, spare])

    spare.process.kill()
    survivor.finish(status=1)
    assert job.causes() == ["node_lost 127.0.0.2", "node_lost 127.0.0.3"]
    last = survivor.errors().splitlines()[-1]
    assert last.startswith("the job has failed: node 1 (127.0.0.3) has died")


def test_without_restarts_a_job_that_loses_its_head_names_it(network):
    head, other = network.cluster("head", "other")
    line = ["--nnodes=2", "--rdzv-endpoint=head", "--rdzv-conf=ttl=3", *python(GLOO_FOREVER)]
    first, second = [host.spawn("rankstore", "run", *line) for host in (head, other)]
    places([first, second])
    first.process.kill()
    second.finish(status=1)
    assert "the job has failed: head, which hosts its store" in second.errors().splitlines()[-1]


def test_status_says_which_node_is_slow_to_stop(job, url_of, tmp_path):
    job.url, flags = url_of("tcp"), "--nnodes 2 --rdzv-id 7 --max-restarts 1 --shutdown-timeout 99"
    worker = f"""
        [ $RANKSTORE_ATTEMPT = 2 ] && exit; trap '' TERM; echo up
        until [ -e {tmp_path}/$RANK ]; do sleep 0.1; done; exit 9"""
    agents = job.agents(2, flags, *shell(worker))
    assert places(agents) == ["up", "up"]
    job.agent(flags, *shell(worker), node=3)
    job.until_status("Spares")
    (tmp_path / "0").touch()
    status = job.until_status("forming; waiting for node 1 (127.0.0.2) to stop its workers\n")
    assert "127.0.0.2: rank 1, is stopping its workers" in status
    job.until_status("1: rank 0 (127.0.0.1) exited with 9")
    agents[0].logged("it waits for node 1 (127.0.0.2) to stop")
    (tmp_path / "1").touch()
    agents[1].finish()
    assert job.causes() == ["worker_failed 127.0.0.1", None]


def test_all_nodes_spend_one_budget_which_is_the_greatest_that_any_gives(job, url_of):
    job.url = url_of("tcp")
    worker = shell("[ $((RANKSTORE_ATTEMPT % 2)) = $RANK ] && exit 3; exec sleep 600")
    agents = [job.agent(f"--nnodes 2 --max-restarts {n + 1}", *worker, node=n) for n in (1, 2)]
    assert [agent.finish(status=1) for agent in agents] == [[], []]
    assert job.causes() == ["worker_failed 127.0.0.2", "worker_failed 127.0.0.1"] * 2
    assert "another node's --max-restarts gives the job 3 restarts" in agents[0].errors()


def test_a_program_that_no_node_has_fails_the_job_after_its_budget(job, url_of):
    job.url = url_of("tcp")
    for agent in job.agents(2, "--nnodes 2 --max-restarts 1", "--no-python", "/no/such/program"):
        agent.finish(status=1)
        last = agent.errors().splitlines()[-1]
        assert last.endswith(
            "failed: it could not start: [Errno 2] No such file or directory: '/no/such/program'; "
            "the job has used up its 1 restart"
        )
    assert [cause.split()[0] for cause in job.causes()] == ["worker_failed"] * 2


def test_a_host_that_cannot_start_workers_gives_its_seat_to_a_spare(job, url_of, tmp_path):
    job.url, flags = url_of("tcp"), "--nnodes 2 --rdzv-id 7 --max-restarts 2"
    worker = f"""
        [ $RANKSTORE_ATTEMPT = 3 ] && exit; echo up; [ $RANK = 0 ] && exec sleep 600
        {job.idles}; exit 9"""

    def start(node):
        (tmp_path / f"sh-{node}").symlink_to("/bin/sh")
        return job.agent(flags, "--no-python", tmp_path / f"sh-{node}", "-c", worker, node=node)

    agents = [start(1), start(2)]
    assert places(agents) == ["up", "up"]
    agents.append(start(3))
    job.until_status("Spares")
    (tmp_path / "sh-2").unlink()
    job.finish(agents[::2])
    assert job.causes() == ["worker_failed 127.0.0.2"] * 2 + [None]
    assert "it could not start: [Errno 2]" in job.json("history")[1]["cause"]["message"]


LEAVES_EARLY = """
import signal, sys, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() != 1:
    dist.barrier()
dist.destroy_process_group()
if sys.argv[1] == "lingers":
    signal.pause()
"""


@pytest.mark.parametrize(("nodes", "way"), [(1, "exits"), (2, "exits"), (2, "lingers")])
def test_a_worker_that_leaves_early_is_blamed(job, url_of, nodes, way):
    job.url, flags = url_of("tcp"), f"--nnodes {nodes} --nproc-per-node {2 // nodes}"
    for agent in job.agents(nodes, flags, *python(LEAVES_EARLY), way):
        agent.finish(status=1)
    (attempt,) = job.json("history")
    assert (attempt["cause"]["rank"], attempt["cause"]["host"]) == (1, f"127.0.0.{nodes}")
    assert attempt["cause"]["message"].endswith("while its peers needed it")


SAYS_WHAT_IT_HAS = """
import os, subprocess, sys, threading
says = "import os, sys; print(len(os.listdir('/proc/self/task')), 'threads')"
exec(says)
print("RANKSTORE_PROBE" in os.environ, "rankstore" in sys.modules, threading.active_count())
subprocess.run([sys.executable, "-c", says])
"""


def test_the_probe_runs_only_in_the_worker_itself(job, url_of):
    job.url = url_of("tcp")
    direct = job.agent("--rdzv-id 1", *python(SAYS_WHAT_IT_HAS), PYTHONUNBUFFERED=1)
    assert direct.finish() == ["4 threads", "False False 1", "1 threads"]
    wrapped = [*shell('"$0" -uc "$1"; true'), sys.executable, SAYS_WHAT_IT_HAS]
    assert job.agent("--rdzv-id 2", *wrapped).finish() == [
        "1 threads",
        "False False 1",
        "1 threads",
    ]
