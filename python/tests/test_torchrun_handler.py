"""The handler in this process, for what needs no agent, or a fault at an exact step."""

import contextlib
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support import eventually
from torch.distributed import run
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousParameters,
    RendezvousTimeoutError,
)
from torch.distributed.launcher import api as launcher

from rankstore.torch._torchrun import agent, create_handler, plain
from rankstore.torch._torchrun.flags import Flags
from rankstore.torch._torchrun.launch import Launch
from rankstore.torch._torchrun.settings import Settings


def parameters(endpoint, nodes=1, **conf):
    return RendezvousParameters("rankstore", endpoint, "job-7", nodes, nodes, "127.0.0.1", **conf)


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("RANKSTORE_URL", None)
        yield


@pytest.fixture
def handler_for(url_of):
    """Its handlers are shut down before the store of `url_of`."""
    with contextlib.ExitStack() as handlers:

        def create(url, nodes, **conf):
            handler = create_handler(parameters(url, nodes, **conf))
            handlers.callback(handler.shutdown)
            return handler

        yield create


@pytest.mark.parametrize(
    ("endpoint", "conf", "url", "is_bare"),
    [
        ("", {}, "tcp://localhost:29400", True),
        (" localhost ", {}, "tcp://localhost:29400", True),
        ("[::1]:7", {}, "tcp://[::1]:7", True),
        ("fd77::1", {}, "tcp://[fd77::1]:29400", True),
        ("::1:2940", {}, "tcp://[::1]:2940", True),
        ("tcp://localhost:7", {"is_host": "True"}, "tcp://localhost:7?serve=true", False),
        ("tcp://localhost:7", {}, "tcp://localhost:7", False),
        ("rankstore+tcp://localhost:7?rank=1&rank=2", {}, "tcp://localhost:7?rank=2", False),
        (
            "redis://:a%2Fb@[::1]?prefix=a/b-c%26d",
            {},
            "redis://:a%2Fb@[::1]?prefix=a/b-c%26d",
            False,
        ),
        ("/shared/a b", {"store_type": "file"}, "file:///shared/a%20b", False),
    ],
)
def test_endpoints(endpoint, conf, url, is_bare):
    settings = Settings.read(parameters(endpoint, **conf), Flags())
    assert (str(settings.url), settings.is_bare) == (url, is_bare)


@pytest.mark.parametrize(
    ("line", "variables", "url", "node_rank"),
    [
        ("--rdzv-backend rankstore", {}, "tcp://localhost:29400", 0),
        ("--rdzv-backend rankstore --master_addr=head --node_rank 3", {}, "tcp://head:29500", 3),
        ("--rdzv-backend rankstore --master-port 29500", {}, "tcp://127.0.0.1:29500", 0),
        ("--master-addr fd77::1 --master-port 7", {}, "tcp://[fd77::1]:7", 0),
        ("--nnodes 2", {}, "tcp://127.0.0.1:29500", 0),
        ("", {"PET_MASTER_ADDR": " head", "PET_NODE_RANK": "2"}, "tcp://head:29500", 2),
        ("--master-addr head --rdzv-endpoint other", {}, "tcp://other:29400", 0),
        ("--master-addr head", {"RANKSTORE_URL": "redis://cache"}, "redis://cache", 0),
    ],
)
def test_static_flags(monkeypatch, line, variables, url, node_rank):
    monkeypatch.setattr(sys, "argv", ["torchrun", *line.split(), "train.py", "--master-addr", "x"])
    os.environ.update(variables)
    args = run.parse_args(sys.argv[1:])
    settings = Settings.read(parameters(args.rdzv_endpoint), Flags.read(args))
    assert (str(settings.url), settings.node_rank) == (url, node_rank)


def test_only_a_static_line_waits_for_as_long_as_timeout_says():
    given = parameters("head:7", 2, timeout="3600")
    static, dynamic = (Settings.read(given, Flags(is_static=it)) for it in (True, False))
    assert (static.join_timeout, static.read_timeout) == (3600, 3600)
    assert (dynamic.join_timeout, dynamic.read_timeout) == (600, None)


@pytest.mark.parametrize(
    ("run_id", "command", "variables", "has_waited", "objection"),
    [
        ("7", ["a.py"], {}, True, None),
        ("none", ["a.py"], {}, True, "without an --rdzv-id"),
        ("7", ["a.py", "--lr=2"], {}, True, "another script, other arguments"),
        ("7", ["a.py"], {"SLURM_JOB_ID": "9"}, True, "another job of the scheduler"),
        ("7", None, {}, True, "another script"),
        ("7", ["a.py"], {}, False, "before this node came"),
    ],
)
def test_whose_success_counts(run_id, command, variables, has_waited, objection):
    succeeded = Launch(run_id, ["a.py"]).digest
    os.environ.update(variables)
    found = Launch(run_id, command).objection(succeeded, has_waited)
    assert found is None if objection is None else objection in found


@pytest.mark.parametrize(
    ("conf", "ttl"),
    [
        ({}, 10),
        ({"TTL": "500ms"}, 0.5),
        ({"keep_alive_interval": "1"}, 3),
        ({"keep_alive_max_attempt": "4"}, 20),
        ({"keep_alive_interval": "1", "ttl": "7"}, 7),
    ],
)
def test_the_ttl(conf, ttl):
    assert Settings.read(parameters("", **conf), Flags()).ttl == ttl


@pytest.mark.parametrize(
    ("conf", "limits"),
    [
        ({}, (60, math.inf)),
        ({"stall_restart": "none", "stall_warning": "2m"}, (120, math.inf)),
        ({"stall_restart": "30"}, (30, 30)),
        ({"stall_restart": "10m", "stall_warning": "None"}, (math.inf, 600)),
        ({"probe": "0"}, (math.inf, math.inf)),
    ],
)
def test_the_stall_limits(conf, limits):
    settings = Settings.read(parameters("", **conf), Flags())
    assert (settings.stall_warning, settings.stall_restart) == limits


@pytest.mark.parametrize(
    ("endpoint", "conf", "complaint"),
    [
        ("hash://", {}, "processes can share"),
        ("", {"protocol": "https"}, r"\?ca=CA.pem"),
        ("", {"ca_cert": "ca.pem"}, r"\?ca=CA.pem"),
        ("", {"ttl": "soon"}, "ttl=soon"),
        ("", {"is_host": "maybe"}, "is_host"),
        ("", {"store_type": "redis"}, "give a URL"),
        ("", {"store_type": "file"}, "a path that all nodes share"),
        ("localhost:0", {}, "give all nodes --rdzv-endpoint HOST:29400"),
        ("", {"allow": "10.0.0.0/8+login-1"}, "allow=login-1: write addresses or networks"),
        ("", {"rank": "-1"}, "--node-rank -1"),
        ("", {"stall_restart": "0"}, "write none for never"),
        ("", {"stall_restart": "5m", "stall_warning": "10m"}, "less than stall_warning"),
        ("", {"stall_restart": "5m", "probe": "0"}, "needs the probe"),
    ],
)
def test_mistakes_are_named(endpoint, conf, complaint):
    with pytest.raises(ValueError, match=complaint):
        Settings.read(parameters(endpoint, 2, **conf), Flags())


def test_a_join_that_times_out_says_who_has_come(url_of, handler_for):
    handler = handler_for(url_of("tcp"), 2, join_timeout="1", read_timeout="900")
    assert handler._store.handle.timeout == 900
    with pytest.raises(RendezvousTimeoutError, match="1 of at least 2 nodes have come"):
        handler.next_rendezvous()
    assert handler.shutdown()


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_loss_while_ranks_are_assigned_starts_no_worker_and_costs_no_restart(
    url_of, handler_for, tmp_path, leaver
):
    url, ran = url_of("tcp"), tmp_path / "ran"

    def launch(rank):
        options = {"rdzv_backend": "rankstore", "rdzv_endpoint": url, "local_addr": "127.0.0.1"}
        options |= {"run_id": "job-7", "max_restarts": 0, "rdzv_configs": {"rank": rank}}
        script = f"echo $RANKSTORE_ATTEMPT $RANK >> {ran}"
        return launcher.elastic_launch(launcher.LaunchConfig(2, 2, 1, **options), "sh")(
            "-c", script
        )

    with ThreadPoolExecutor() as pool:
        survivor = pool.submit(launch, 1 - leaver)
        lost = handler_for(url, 2, rank=leaver)
        assert lost.next_rendezvous().rank == leaver
        lost._leave_after_signal()
        assert [launch(leaver), survivor.result()] == [{leaver: None}, {1 - leaver: None}]
    assert sorted(ran.read_text().splitlines()) == ["2 0", "2 1"]


def test_a_torch_that_hides_its_workers_still_runs_them(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(agent, "_poller", lambda context, _: context.renamed)
    url = f"sqlite://{tmp_path}/store"
    options = {"rdzv_backend": "rankstore", "rdzv_endpoint": url, "local_addr": "127.0.0.1"}
    config = launcher.LaunchConfig(1, 1, 1, run_id="7", max_restarts=1, **options)
    launcher.elastic_launch(config, "sh")("-c", '[ "$RANKSTORE_ATTEMPT" = 2 ]')
    assert "a failure is not traced to its worker" in caplog.text
    assert "a worker on 127.0.0.1 failed" in subprocess.getoutput(f"rankstore history {url}")


def test_a_torch_that_lacks_a_private_method_gets_a_plain_rendezvous(monkeypatch, caplog, tmp_path):
    stock = next(
        kind for kind in launcher.LocalElasticAgent.mro() if "torch." in kind.__module__[:6]
    )
    monkeypatch.setattr(launcher, "LocalElasticAgent", stock)
    monkeypatch.setattr(agent, "_OVERRIDDEN", ("_gone",))
    plain.warn_once.cache_clear()
    options = {"rdzv_backend": "rankstore", "rdzv_endpoint": f"sqlite://{tmp_path}/store"}
    options |= {"local_addr": "127.0.0.1", "max_restarts": 1}
    for trial in "ab":
        config = launcher.LaunchConfig(1, 1, 1, run_id=trial, **options)
        launcher.elastic_launch(config, "sh")("-c", '[ "$RANKSTORE_ATTEMPT" = 2 ]')
    history = subprocess.getoutput(f"rankstore history sqlite://{tmp_path}/store --job a")
    assert "worker_failed: a worker on 127.0.0.1 failed" in history
    assert caplog.text.count("rankstore is only its rendezvous") == 1
    assert "RANKSTORE_URL" not in os.environ
    jobs = subprocess.getoutput(f"rankstore jobs sqlite://{tmp_path}/store")
    assert [job.split()[:2] for job in jobs.splitlines()] == [["succeeded", id] for id in "ab"]


def joined_pair(handler_for, url, **conf):
    handlers = [handler_for(url, 2, **conf) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda handler: handler.next_rendezvous(), handlers))
    return handlers


def test_a_loss_beside_a_finished_node_fails_the_job(url_of, handler_for):
    finished, lost = joined_pair(handler_for, url_of("tcp"), ttl="1")
    lost._store.handle.close()
    eventually(lambda: finished._member.job.status().silence)
    with pytest.raises(
        RendezvousClosedError, match=r"has failed: node . \(127.0.0.1\) has been sil"
    ):
        finished.finish(0)
    assert finished.shutdown() and finished.is_closed()


def test_a_rerun_owes_nothing_to_a_dead_runs_finished_node(url_of, handler_for):
    url = url_of("tcp")
    dead = joined_pair(handler_for, url, ttl="1")
    dead[0].finish(0)
    for handler in dead:
        handler._store.handle.close()
    alone = handler_for(url, 2, ttl="1", join_timeout="4")
    with pytest.raises(RendezvousTimeoutError, match="fewer than the 2 that it needs"):
        alone.next_rendezvous()
    alone.shutdown()
    assert all(
        handler.num_nodes_waiting() == 0 for handler in joined_pair(handler_for, url, ttl="1")
    )


def test_a_node_with_another_minimum_is_told_so(url_of, handler_for):
    url = url_of("tcp")
    running = joined_pair(handler_for, url, ttl="1")
    with pytest.raises(RendezvousError, match="has sizes 3 to 3 .* others have sizes 2 to 2"):
        handler_for(url, 3, ttl="1").next_rendezvous()
    assert all(handler.num_nodes_waiting() == 0 for handler in running)
