"""The handler in this process, for what needs no agent, or a fault at an exact step."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed.elastic.agent.server.api import _RoleInstanceInfo
from torch.distributed.elastic.rendezvous import RendezvousParameters, RendezvousTimeoutError

from rankstore.torch._torchrun import create_handler
from rankstore.torch._torchrun.settings import Settings


def parameters(endpoint, nodes=1, **conf):
    return RendezvousParameters("rankstore", endpoint, "job-7", nodes, nodes, "127.0.0.1", **conf)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    # A handler sets them, and this puts them back.
    monkeypatch.setenv("RANKSTORE_URL", "")
    monkeypatch.setenv("_RANKSTORE_ATTEMPT_URL", "")


@pytest.mark.parametrize(
    ("endpoint", "conf", "url", "hosts"),
    [
        ("", {}, "tcp://localhost:29400", True),
        (" localhost ", {}, "tcp://localhost:29400", True),
        ("[::1]:7", {}, "tcp://[::1]:7", True),
        ("localhost:7", {"is_host": "0"}, "tcp://localhost:7", False),
        ("localhost:7", {"is_host": "True"}, "tcp://localhost:7?serve=true", False),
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
def test_endpoints(endpoint, conf, url, hosts):
    settings = Settings.read(parameters(endpoint, **conf))
    assert (str(settings.url), settings.hosts_if_free) == (url, hosts)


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
    assert Settings.read(parameters("", **conf)).ttl == ttl


@pytest.mark.parametrize(
    ("endpoint", "conf", "complaint"),
    [
        ("hash://", {}, "processes can share"),
        ("", {"protocol": "https"}, r"\?ca=CA.pem"),
        ("", {"ca_cert": "ca.pem"}, r"\?ca=CA.pem"),
        ("", {"ttl": "soon"}, "ttl=soon"),
        ("", {"is_host": "maybe"}, "is_host"),
        ("", {"store_type": "redis"}, "give a URL"),
    ],
)
def test_mistakes_are_named(endpoint, conf, complaint):
    with pytest.raises(ValueError, match=complaint):
        Settings.read(parameters(endpoint, **conf))


def test_a_join_that_times_out_says_who_has_come(url_of):
    handler = create_handler(parameters(url_of("tcp"), 2, join_timeout="1", read_timeout="900"))
    assert handler._store.timeout == 900
    with pytest.raises(RendezvousTimeoutError, match="1 of at least 2 nodes have come"):
        handler.next_rendezvous()
    assert handler.shutdown()


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_death_while_ranks_are_assigned_only_restarts_the_workers(url_of, survivor):
    url = url_of("tcp")
    handlers = [create_handler(parameters(url, 2)) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        joined = list(pool.map(lambda handler: (handler.next_rendezvous(), handler), handlers))
    joined.sort(key=lambda pair: pair[0].rank)
    (info, handler), (_, lost) = joined[survivor], joined[1 - survivor]
    assert handler.num_nodes_waiting() == 0
    role = _RoleInstanceInfo("default", survivor, 4).serialize()
    info.store.set(f"torchelastic/role_info/{survivor}", role)
    lost._leave("was stopped", ends_job=False)
    assert len(info.store.multi_get(["torchelastic/role_info/0", "torchelastic/role_info/1"])) == 2
    ranks = json.loads(info.store.get(f"torchelastic/assigned_ranks/{survivor}"))
    assert ranks == [4 * survivor, 8] * 2 and handler.num_nodes_waiting() == 1
    handler.shutdown()


def joined_pair(url, **conf):
    handlers = [create_handler(parameters(url, 2, **conf)) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda handler: handler.next_rendezvous(), handlers))
    return handlers


def test_a_loss_beside_a_finished_node_fails_the_job(url_of):
    finished, lost = joined_pair(url_of("tcp"), ttl="1")
    assert not finished._finish(timedelta(0))
    lost._store.close()
    assert finished._finish(timedelta(minutes=1)) and finished.shutdown()
    assert finished.is_closed() and not finished._job.has_succeeded


def test_a_rerun_owes_nothing_to_a_dead_runs_finished_node(url_of):
    url = url_of("tcp")
    dead = joined_pair(url, ttl="1")
    dead[0]._finish(timedelta(0))
    for handler in dead:
        handler._store.close()
    alone = create_handler(parameters(url, 2, ttl="1", join_timeout="4"))
    with pytest.raises(RendezvousTimeoutError, match="1 of at least 2"):
        alone.next_rendezvous()
    alone.shutdown()
