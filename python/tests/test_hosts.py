"""Hosts that lose their seats: by failing, or by `rankstore drain`."""

import subprocess

import pytest
from agents import places, shell


def start_with_a_spare(job, flags, script):
    """The workers begin once the third node waits. They say their node and their attempt."""
    gate = f"echo $NODE:$RANKSTORE_ATTEMPT; {job.idles}; "
    agents = [job.agent(flags, *shell(gate + script), node=n, NODE=n) for n in (1, 2)]
    assert places(agents) == ["1:1", "2:1"]
    agents.append(job.agent(flags, *shell(gate + script), node=3, NODE=3))
    job.until_status("Spares\n  127.0.0.3")
    job.stop.touch()
    return agents


@pytest.mark.parametrize(("restarts", "failures"), [(1, 1), (5, 2)])
def test_a_job_with_a_host_that_always_fails_finishes_on_the_spare(job, url_of, restarts, failures):
    job.url, flags = url_of("tcp"), f"--nnodes 2 --rdzv-id 7 --max-restarts {restarts}"
    script = f"[ $NODE = 2 ] && exit 3; until [ -e {job.stop}-2 ]; do sleep 0.1; done"
    agents = start_with_a_spare(job, flags, script)
    assert agents[2].line() == f"3:{failures + 1}"
    job.until_status("Bad hosts, which are a last resort\n  127.0.0.2")
    job.stop.with_name("stop-2").touch()
    assert [agent.finish() for agent in agents][1] == ["2:2"] * (failures - 1)
    assert job.causes() == ["worker_failed 127.0.0.2"] * failures + [None]
    assert all("127.0.0.2 counts as a bad host" in agent.errors() for agent in agents)


def test_a_script_that_always_fails_moves_one_host_and_ends_after_its_budget(job, url_of):
    job.url, flags = url_of("tcp"), "--nnodes 1:2 --rdzv-id 7 --max-restarts 5"
    for agent in start_with_a_spare(job, flags, "[ $RANK = 1 ] && exit 3; exec sleep 600"):
        agent.finish(status=1)
        assert agent.errors().endswith("exited with 3; the job has used up its 5 restarts\n")
    assert job.causes() == ["worker_failed 127.0.0.2"] * 2 + ["worker_failed 127.0.0.3"] * 4
    assert {attempt["nodes"] for attempt in job.json("history")} == {2}


def test_without_a_spare_a_bad_host_is_left_out_until_it_is_needed_or_undrained(job, url_of):
    job.url, flags = url_of("tcp"), "--nnodes 1:2 --rdzv-id 7 --max-restarts 9"
    worker = (
        "case $RANKSTORE_ATTEMPT$RANK in 11|21|41|51) exit 3;; 3?|6?|7?) echo $WORLD_SIZE;; esac"
    )
    idles = f"; {job.idles}"
    good, bad = job.agents(2, flags, *shell(worker + idles))
    assert good.line() == "1"
    bad.logged("this node is a spare of last resort")
    assert job.command("undrain", "127.0.0.2") == "job 7 may use 127.0.0.2\n"
    assert good.line() == "1"
    good.process.kill()
    assert bad.line() == "1"
    job.finish([bad])
    failures = ["worker_failed 127.0.0.2"] * 2
    assert job.causes() == [*failures, "grew 127.0.0.2", *failures, "node_lost 127.0.0.1", None]


@pytest.mark.parametrize("scheme", ["tcp", "sqlite"])
def test_a_drained_host_saves_gives_its_ranks_to_a_spare_and_stays_out(job, url_of, scheme):
    job.url, flags = url_of(scheme), "--nnodes 2 --rdzv-id 7"
    worker = shell(f"trap 'echo saved; exit' TERM; echo $RANK; {job.idles}")
    first, second = job.agents(2, flags, *worker)
    assert places([first, second]) == ["0", "1"]
    for host, complaint in [
        ("127.0.0.1", "would have 1 node, and it needs 2; start a spare first"),
        ("127", 'has no host "127"; it has 127.0.0.1, 127.0.0.2'),
    ]:
        done = subprocess.run(["rankstore", "drain", job.url, host], capture_output=True, text=True)
        assert done.returncode == 2 and complaint in done.stderr

    spare = job.agent(flags, *worker, node=3)
    job.until_status("Spares")
    assert job.command("drain", " 127.0.0.1 ").startswith(
        "127.0.0.1 is drained, and has no workers"
    )
    assert places([first, second, second, spare]) == ["saved", "saved", "1", "0"]
    assert "Spares" not in job.until_status("Drained hosts\n  127.0.0.1")
    assert "start a spare first" in job.command("drain", "127.0.0.2")

    spare.process.kill()
    second.logged("attempt 2 goes on, since too few nodes are there for another")
    first.logged("the job keeps off 127.0.0.1 until `rankstore undrain`")
    assert job.json("undrain", "127.0.0.1")["drained"] == []
    assert places([second, second, first]) == ["saved", "1", "0"]
    job.finish([first, second])
    assert job.causes() == ["drained 127.0.0.1", "node_lost 127.0.0.3", None]


def test_a_head_that_is_drained_by_its_short_name_goes_on_hosting(network):
    head, other = network.cluster("head.example", "other.example")
    line = ["--nnodes=1:2", f"--rdzv-endpoint={head.address}", "--rdzv-id=7"]
    worker = shell("echo $RANK/$WORLD_SIZE; until [ -e stop ]; do sleep 0.1; done")
    agents = [host.spawn("rankstore", "run", *line, *worker) for host in (head, other)]
    assert places(agents) == ["0/2", "1/2"]
    told = other.shell(f"rankstore drain tcp://{head.address}:29400 HEAD")
    assert told.startswith("head.example is drained") and "leave that running" in told
    assert agents[1].line() == "0/1"
    (network.folder / "stop").touch()
    assert [agent.finish() for agent in agents] == [[], []]
