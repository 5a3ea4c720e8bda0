"""Process groups, in real processes."""

import os
import sys
from pathlib import Path

import pytest
from support import SHARED, reserve_port

TRAIN = Path(__file__).with_name("train.py")


def run_ranks(spawn, *command, **environment):
    ranks = [spawn(*command, RANK=rank, WORLD_SIZE=2, **environment) for rank in range(2)]
    return [rank.finish() for rank in ranks]


def test_ddp_ends_with_the_weights_of_pytorchs_own_store_on_every_backend(spawn, url_of, port):
    urls = [url_of(scheme) for scheme in SHARED]
    # Each init_method comes twice, as a rerun on a store that has the last run's keys.
    ways = [way for url in urls for way in (f"store={url}", *[f"rankstore+{url}"] * 2)]
    with reserve_port() as (_, hosted):
        ways += [f"rankstore+tcp://127.0.0.1:{hosted}"] * 2
        command = [sys.executable, TRAIN, "env://", *ways]
        first, second = run_ranks(spawn, *command, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert first == second == [first[0]] * (1 + len(ways))


@pytest.mark.parametrize("has_url", [False, True])
def test_rankstore_env(spawn, url_of, port, has_url):
    url = url_of("tcp").removesuffix("?serve=false") if has_url else ""
    environment = {"RANKSTORE_URL": url, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    first, second = run_ranks(spawn, sys.executable, TRAIN, "rankstore+env://", **environment)
    assert first == second != []


GROUPS = """
import gc, os, sys, torch, torch.distributed as dist, rankstore.torch
rank = int(os.environ["RANK"])
def init():
    store = rankstore.torch.Store(sys.argv[1])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
init()
gc.collect()
total = torch.ones(1)
dist.all_reduce(total, group=dist.new_group([0, 1]))
dist.all_reduce(total)
print(total.item())
dist.destroy_process_group()
"""


@pytest.mark.parametrize("switch", ["UNUSED", "TORCH_GLOO_LAZY_INIT", "TORCH_DIST_INIT_BARRIER"])
def test_a_store_made_in_a_function_serves_later_groups(spawn, url_of, switch):
    outputs = run_ranks(spawn, sys.executable, "-c", GROUPS, url_of("redis"), **{switch: 1})
    assert [output[-1] for output in outputs] == ["4.0"] * 2


def test_split_group_clones_the_store(spawn, url_of):
    # Groups of one: gloo's split of two ranks can hang under load, on PyTorch's FileStore too.
    split = "dist.group.WORLD.split_group([rank])"
    code = GROUPS.replace("dist.new_group([0, 1])", split)
    outputs = run_ranks(spawn, sys.executable, "-c", code, url_of("redis"))
    assert [output[-1] for output in outputs] == ["2.0"] * 2


def test_no_worker_hosts_where_the_agent_does(spawn, url_of):
    address = url_of("tcp").removesuffix("?serve=false")
    agent = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": address.rpartition(":")[2]}
    command = [sys.executable, TRAIN, "rankstore+env://", f"rankstore+{address}"]
    first, second = run_ranks(spawn, *command, **agent, TORCHELASTIC_USE_AGENT_STORE=True)
    assert first == second == [first[0]] * 2


def test_pytorch_2_3(spawn, url_of):
    url, python = url_of("redis"), os.environ["RANKSTORE_TEST_OLD_PYTHON"]
    first, second = run_ranks(spawn, python, TRAIN, f"store={url}", f"rankstore+{url}")
    assert first == second == [first[0]] * 2


def test_init_method_urls_as_pytorch_rebuilds_them(tmp_path, monkeypatch):
    import torch.distributed as dist

    import rankstore.torch  # noqa: F401

    for url in [
        "rankstore+hash://",
        f"rankstore+file://{tmp_path}/a b?prefix=t%3Da",
        f"RankStore+sqlite:///{tmp_path}/db?timeout=9",
    ]:
        store, *place = next(dist.rendezvous(url, 0, 1))
        assert (store.add("n", 1), place) == (1, [0, 1])
    assert store.underlying_store.timeout.seconds == 9
    assert next(dist.rendezvous("rankstore+hash://?rank=0&world_size=1", -1, -1))[1:] == (0, 1)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="RANK"):
        next(dist.rendezvous("rankstore+hash://"))
    with pytest.raises(dist.DistStoreError, match="ranks 1, 2 are missing"):
        next(dist.rendezvous("rankstore+hash://?timeout=0", 0, 3))
