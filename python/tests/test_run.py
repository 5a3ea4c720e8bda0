"""`rankstore run` on one machine."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE

SAYS = "echo $RANK/$WORLD_SIZE $RANKSTORE_ATTEMPT $TORCHELASTIC_RESTART_COUNT"


@pytest.fixture
def run(spawn):
    def start(line, script=SAYS, **environment):
        worker = ["--local-addr=127.0.0.1", "--no-python", "sh", "-c", script]
        return spawn("rankstore", "run", *line.split(), *worker, **environment)

    return start


@pytest.mark.parametrize(
    ("line", "environment"),
    [
        ("--standalone --nproc_per_node=2", {}),
        ("--nproc-per-node 2", {}),
        ("", {"PET_STANDALONE": 1, "PET_NPROC_PER_NODE": 2}),
    ],
)
def test_a_line_for_one_node_needs_no_port_and_says_where_its_store_is(run, line, environment):
    agent = run(line, **environment)
    assert sorted(agent.finish()) == ["0/2 1 0", "1/2 1 0"]
    assert "run: rankstore status tcp://localhost:" in agent.errors()


def test_two_nodes_on_one_machine_need_neither_a_backend_nor_ranks(run, port):
    agents = [run(f"--nnodes 2 --rdzv-endpoint localhost:{port}") for _ in range(2)]
    assert sorted(line for agent in agents for line in agent.finish()) == ["0/2 1 0", "1/2 1 0"]


def test_a_worker_that_always_fails_uses_up_its_restarts(run):
    agent = run("--max-restarts 2", f"{SAYS}; exit 7")
    assert agent.finish(status=1) == ["0/1 1 0", "0/1 2 1", "0/1 3 2"]
    assert "exitcode  : 7" in agent.errors()


def test_a_signal_while_workers_start_leaves_none_behind(run):
    # The output ends only when no worker has it open.
    agent = run("--nproc-per-node 32", "[ $RANK != 0 ] || kill $PPID; exec sleep 100")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(agent.finish, 1).result(timeout=PATIENCE / 2) == []


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("--standalone --nnodes 2", "give all nodes --rdzv-endpoint HOST:29400"),
        ("--rdzv-backend etcd-v2", "--rdzv-endpoint etcd://HOST:2379"),
        ("--standalone --rdzv-conf ttl=1ms", "a ttl of 1ms is outside"),
    ],
)
def test_a_launch_that_cannot_work_says_what_to_write(run, line, remedy):
    agent = run(line)
    assert agent.finish(status=2) == []
    assert remedy in agent.errors() and "Traceback" not in agent.errors()


def test_it_names_the_pytorch_that_it_needs(spawn):
    without = spawn(sys.executable, "-S", "-m", "rankstore", "run", "train.py")
    old = spawn(os.environ["RANKSTORE_TEST_OLD_PYTHON"], "-m", "rankstore", "run", "train.py")
    assert without.finish(status=2) == old.finish(status=2) == []
    assert "needs PyTorch, which" in without.errors()
    assert "needs PyTorch 2.6 or later, not 2.3" in old.errors()
