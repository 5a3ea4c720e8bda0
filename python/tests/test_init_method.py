"""What works with PyTorch's own `init_method` works with `rankstore+` before it."""

import os
import pickle
import socket
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import PATIENCE, SHARED, eventually

import rankstore.torch

both = pytest.mark.parametrize("ours", ["", "rankstore+"])


@pytest.fixture(autouse=True)
def no_group_stays():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def init(url):
    dist.init_process_group("gloo", init_method=url, rank=0, world_size=1)


def is_free(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True


@both
def test_destroying_the_last_group_frees_the_port(ours, port):
    for prefix in ours, "", ours, ours:
        init(f"{prefix}tcp://127.0.0.1:{port}")
        dist.destroy_process_group(dist.new_group([0]))
        dist.new_group([0])
        assert not is_free(port)
        dist.destroy_process_group()
        assert is_free(port)


@both
def test_a_store_that_the_program_holds_outlives_its_group(ours, port):
    init(f"{ours}tcp://127.0.0.1:{port}")
    store = dist.distributed_c10d._get_default_store()
    store.set("k", "v")
    dist.destroy_process_group()
    assert store.get("k") == b"v"
    del store
    assert is_free(port)


def test_a_host_that_is_done_serves_its_peers_but_takes_no_rank_of_the_next_group(port):
    init(f"rankstore+tcp://127.0.0.1:{port}?linger=none")
    ending = threading.Thread(target=dist.destroy_process_group)
    with rankstore.open(f"tcp://127.0.0.1:{port}") as peer:
        ending.start()
        deadline = time.monotonic() + PATIENCE / 10
        while not is_free(port):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert peer.add("n", 1) == 1
        setter = threading.Timer(0.1, peer.set, ["k", "v"])
        setter.start()
        assert peer.get("k") == b"v"
        setter.join()
    ending.join()


AGAIN = """
import socket, sys, time, torch.distributed as dist, rankstore.torch
rank, port = map(int, sys.argv[1:])
for turn in range(4):
    url = f"rankstore+tcp://127.0.0.1:{port}"
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)
    dist.barrier()
    if rank == turn % 2:
        # So that the other rank begins the next turn before this one has ended the last.
        time.sleep(0.2)
    dist.destroy_process_group()
    if rank == 0:
        socket.create_server(("127.0.0.1", port)).close()
"""


@pytest.mark.parametrize("python", [sys.executable, os.environ["RANKSTORE_TEST_OLD_PYTHON"]])
def test_ranks_that_are_out_of_step_use_one_port_again_and_again(spawn, port, python):
    for rank in [spawn(python, "-c", AGAIN, rank, port) for rank in range(2)]:
        rank.finish()


@both
def test_a_rendezvous_that_times_out_frees_the_port(ours, port):
    with pytest.raises(dist.DistStoreError):
        next(dist.rendezvous(f"{ours}tcp://127.0.0.1:{port}", 0, 2, timeout=timedelta(seconds=1)))
    assert is_free(port)


@both
def test_a_second_rendezvous_shares_the_port_and_keeps_it(ours, port, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", str(port))
    init(f"{ours}tcp://127.0.0.1:{port}")
    store, _, _ = next(dist.rendezvous(f"{ours}env://", 0, 1))
    store.set("k", "v")
    dist.destroy_process_group()
    assert store.get("k") == b"v"


@both
def test_it_shares_a_port_with_a_stock_store_that_is_multi_tenant(ours, port):
    stock = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True)
    init(f"{ours}tcp://127.0.0.1:{port}")
    del stock
    dist.new_group([0])
    dist.destroy_process_group()
    assert is_free(port)


def test_our_stores_share_a_port_as_stock_ones_do(port):
    url = f"tcp://127.0.0.1:{port}?serve=true"
    first = rankstore.torch.Store(f"{url}&multi_tenant=True&use_libuv=False")
    second = rankstore.torch.Store(f"{url}&multi_tenant=True")
    with pytest.raises(dist.DistNetworkError, match="in use"):
        rankstore.torch.Store(url)
    init(f"rankstore+tcp://127.0.0.1:{port}")
    dist.destroy_process_group()
    first.set("k", "v")
    first.close()
    assert second.get("k") == b"v"
    second.close()
    assert is_free(port)


@both
def test_a_port_that_another_program_has_is_refused(ours, port):
    with socket.create_server(("127.0.0.1", port)):
        with pytest.raises(dist.DistNetworkError, match="in use"):
            init(f"{ours}tcp://127.0.0.1:{port}")


@both
@pytest.mark.parametrize(
    ("url", "warning"),
    [
        ("tcp://127.0.0.1:{port}?use_libuv=False", None),
        ("env://?use_libuv=False", None),
        ("file://{folder}/store?use_libuv=0", None),
        ("tcp://127.0.0.1:{port}/", None),
        ("tcp://127.0.0.1:0", None),
        ("tcp://127.0.0.1:{port}?colour=red&size=9", "unknown option"),
        ("tcp://127.0.0.1:{port}/job", "path"),
        ("tcp://me@127.0.0.1:{port}", "user"),
        ("env://127.0.0.1:{port}", "host"),
        ("file://node-0{folder}/store", "host"),
    ],
)
def test_urls_that_pytorch_takes(ours, url, warning, port, tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    init(ours + url.format(port=port, folder=tmp_path))
    assert (tmp_path / "store").exists() == url.startswith("file")
    warnings = [str(found.message) for found in recwarn if "rankstore" in str(found.message)]
    assert bool(warnings) == bool(ours and warning)
    assert all(warning in text for text in warnings)


def test_a_password_is_the_token_of_the_server_that_rank_0_hosts(port):
    url = f"rankstore+tcp://:hunter2@127.0.0.1:{port}"
    _store, *_ = next(dist.rendezvous(url, rank=0, world_size=1))
    with pytest.raises(rankstore.CredentialsRefusedError):
        rankstore.open(f"tcp://127.0.0.1:{port}")


@pytest.mark.parametrize(
    "url",
    ["tcp://127.0.0.1:{port}?ssl=true", "tcp://127.0.0.1:{port}?tls_ca=x", "env://?prefx=job"],
)
def test_a_mistyped_option_that_matters_is_refused(url, port, monkeypatch):
    monkeypatch.setenv("RANKSTORE_URL", "hash://")
    with pytest.raises(ValueError, match="unknown option"):
        init("rankstore+" + url.format(port=port))


def test_a_store_refuses_an_option_that_is_given_twice():
    with pytest.raises(ValueError, match="given twice"):
        rankstore.torch.Store("hash://?use_libuv=0&prefix=a&prefix=b")


@both
def test_a_dynamic_group_has_no_world_size(ours, port):
    # As `init_rpc` asks for the store of a group that ranks may join later.
    url = f"{ours}tcp://127.0.0.1:{port}?rank={{}}&world_size=-1"
    (first, *place), (second, _, _) = (next(dist.rendezvous(url.format(n))) for n in range(2))
    first.set("k", "v")
    assert (second.get("k"), place) == (b"v", [0, -1])


@both
def test_a_file_that_is_deleted_between_two_groups_is_made_again(ours, tmp_path):
    for _ in range(2):
        init(f"{ours}file://{tmp_path}/store")
        dist.destroy_process_group()
        (tmp_path / "store").unlink(missing_ok=True)


def beneath_all_prefixes():
    return dist.distributed_c10d._get_default_store()._underlying_non_prefix_store


@pytest.mark.parametrize("scheme", SHARED)
def test_a_rerun_neither_sees_nor_keeps_the_keys_of_earlier_runs(url_of, scheme):
    url, sizes = url_of(scheme), []
    with rankstore.open(url) as store:
        store.set("torch/notes/1", "the user's")
        for _ in range(3):
            init(f"rankstore+{url}")
            # NCCL sets this key there at a timeout, and aborts every rank that sees it.
            assert not beneath_all_prefixes().check(["exception_dump"])
            beneath_all_prefixes().set("exception_dump", "0")
            dist.destroy_process_group()
            eventually(lambda: sum("exception_dump" in key for key in store.list_keys()) == 1)
            sizes.append(store.num_keys())
        assert sizes == sizes[:1] * 3 and store.check(["torch/notes/1"])


def test_a_second_rendezvous_leaves_the_keys_of_a_group_that_is_in_use(url_of):
    url = f"rankstore+{url_of('tcp')}"
    init(url)
    beneath_all_prefixes().set("k", "v")
    second, _, _ = next(dist.rendezvous(url, 0, 1))
    assert not second._underlying_non_prefix_store.check(["k"])
    assert pickle.loads(pickle.dumps(beneath_all_prefixes())).check(["k"])
