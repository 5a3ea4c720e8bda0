"""`rankstore.torch.Store`, against PyTorch's own."""

import gc
import random
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import SHARED

import rankstore.torch

BRIEF = timedelta(milliseconds=1)


def random_call(rng, has_queues, is_wrapped):
    def key():
        return rng.choice(["a", "b", "a//b", "", "é"])

    def keys():
        return [key() for _ in range(rng.randint(1, 3))]

    def value():
        return rng.choice(["", "x", b"x", b"\0\xff", "é"])

    # Counters and queues have names of their own, as the documented differences need.
    counter, queue, names = f"n{rng.randrange(2)}", f"q{rng.randrange(2)}", keys()
    calls = [
        ("set", key(), value()),
        ("set", counter, str(rng.randint(-9, 9))),
        ("get", rng.choice([key(), counter])),
        ("add", counter, rng.randint(-(2**40), 2**40)),
        ("compare_set", key(), value(), value()),
        ("check", keys()),
        ("wait", keys()),
        ("wait", keys(), BRIEF),
        ("delete_key", rng.choice([key(), counter])),
        ("append", key(), value()),
        ("multi_get", sorted(set(keys()))),
        ("multi_set", names, [value() for _ in names]),
        ("multi_set", names, []),
        ("has_extended_api",),
        ("num_keys",),
    ]
    if not is_wrapped:
        calls += [("list_keys",)]
    if has_queues and not is_wrapped:
        calls += [
            ("queue_push", queue, value()),
            ("queue_pop", queue, False),
            ("queue_len", queue),
        ]
    return rng.choice(calls)


def outcome(store, method, *arguments):
    try:
        result = getattr(store, method)(*arguments)
    except Exception as error:
        return type(error)
    return (type(result), sorted(result) if method == "list_keys" else result)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("scheme", ["hash", *SHARED])
def test_random_calls_give_what_tcpstore_gives(url_of, scheme, is_wrapped):
    theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    stores = [theirs, rankstore.torch.Store(url_of(scheme))]
    if is_wrapped:
        stores = [dist.PrefixStore("p", store) for store in stores]
    rng = random.Random(f"{scheme} {is_wrapped}")
    kinds = set()
    for step in range(1000):
        call = random_call(rng, scheme != "file", is_wrapped)
        # Only a wait that must fail is brief, so that a slow machine fails no other.
        if call[0] in ("get", "wait", "multi_get"):
            is_there = stores[0].check([call[1]] if call[0] == "get" else call[1])
            for store in stores:
                store.set_timeout(timedelta(seconds=60) if is_there else BRIEF)
            call = call[:2] if is_there else call
        expected, found = (outcome(store, *call) for store in stores)
        assert found == expected, (step, call)
        kinds.add(expected if isinstance(expected, type) else expected[0])
        theirs.set_timeout(timedelta(seconds=60))
    assert kinds >= {bytes, int, bool, list, type(None), dist.DistStoreError}


def test_it_outlives_its_last_reference_and_so_do_its_clones():
    wrapped = dist.PrefixStore("p", rankstore.torch.Store("hash://"))
    clone = wrapped.clone()
    gc.collect()
    clone.set_timeout(BRIEF)
    wrapped.set("k", "v")
    assert clone.get("k") == b"v"
    with pytest.raises(dist.DistStoreError, match="p/never"):
        clone.get("never")
    assert wrapped.underlying_store.timeout == timedelta(seconds=300)


def test_the_timeout_comes_from_the_url_or_the_argument():
    assert rankstore.torch.Store("hash://?timeout=7").timeout == timedelta(seconds=7)
    assert rankstore.torch.Store("hash://?timeout=7", 2).timeout == timedelta(seconds=2)
    assert rankstore.torch.Store("hash://?timeout=none").timeout > timedelta(days=3650)


def test_a_call_blocked_in_cpp_holds_up_no_other_thread():
    store = dist.PrefixStore("p", rankstore.torch.Store("hash://"))
    waiter = threading.Thread(target=store.barrier, args=("b", 2))
    waiter.start()
    store.barrier("b", 2)
    waiter.join()
    assert store.get("b/num_members") == b"2"


def test_exceptions_are_pytorchs(spawn, url_of):
    server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0")
    url = server.line().removeprefix("listening on ") + "?reconnect=0"
    store = dist.PrefixStore("p", rankstore.torch.Store(url))
    server.kill()
    with pytest.raises(dist.DistNetworkError):
        store.get("k")
    with pytest.raises(dist.DistNetworkError, match="refused"):
        rankstore.torch.Store(url, timeout=0)
    with pytest.raises(NotImplementedError, match="Queues"):
        rankstore.torch.Store(url_of("file")).queue_len("q")
    with pytest.raises(dist.DistStoreError, match='"q"'):
        rankstore.torch.Store("hash://", BRIEF).queue_pop("q")
    with pytest.raises(NotImplementedError):
        dist.PrefixStore("p", rankstore.torch.Store("hash://")).queue_len("q")


def test_a_server_in_this_process_answers_calls_that_hold_the_gil():
    with rankstore.open("tcp://127.0.0.1:0?serve=true&linger=0") as host:
        host.set("k", "")
        port = int(host.url.split("?")[0].rpartition(":")[2])
        stock = dist.TCPStore("127.0.0.1", port, wait_for_workers=False)
        assert (stock.list_keys(), stock.queue_len("q")) == (["k"], 0)


@pytest.mark.parametrize("scheme", ["stock", "hash", "tcp", "sqlite", "redis", "etcd"])
def test_check_and_wait_see_the_items_of_a_queue(url_of, scheme):
    if scheme == "stock":
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    else:
        store = rankstore.torch.Store(url_of(scheme))
    names = ["a", "q", "b", "r", "c"]
    store.multi_set(["a", "b", "c"], ["", "", ""])
    store.queue_push("q", "item")
    assert store.check(["q"]) and not store.check(names)
    store.wait(["q"], timedelta(seconds=10))
    with pytest.raises(dist.DistStoreError):
        store.wait(names, BRIEF)

    pusher = threading.Timer(0.2, store.clone().queue_push, ["r", "item"])
    pusher.start()
    store.wait(["r"], timedelta(seconds=60))
    pusher.join()
    assert store.check(names)
    store.wait(names, timedelta(seconds=10))
    assert store.queue_pop("q") == b"item"
    assert not store.check(["q"]) and not store.check(names)


def test_it_has_the_address_attributes_of_the_stock_stores(tmp_path):
    ours = rankstore.torch.Store("tcp://127.0.0.1:0?serve=true")
    theirs = dist.TCPStore(ours.host, ours.port)
    assert (theirs.host, theirs.port, theirs.add("n", 1)) == ("127.0.0.1", ours.port, 1)
    path = str(tmp_path / "a b%")
    url = "file://" + path.replace("%", "%25")
    assert rankstore.torch.Store(url).path == dist.FileStore(path).path
    assert not hasattr(ours, "path") and not hasattr(rankstore.torch.Store(url), "port")
    del theirs
    ours.close()
