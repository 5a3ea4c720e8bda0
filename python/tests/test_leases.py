import asyncio
import gc
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import PATIENCE, eventually

import rankstore
import rankstore.asyncio

SHARED = ["tcp", "sqlite", "redis", "etcd"]


@pytest.mark.parametrize("scheme", ["hash", *SHARED])
def test_a_lease_is_held_listed_watched_and_released(url_of, scheme):
    with rankstore.open(url_of(scheme)) as store, ThreadPoolExecutor() as threads:
        with store.acquire_lease("job/a", "mine", timedelta(minutes=5)) as first:
            assert store.acquire_lease(b"job/a", b"theirs", 300) is None
            assert not first.lost(0)
            seen = store.leases("job/")
            assert seen == store.leases() == {"job/a": b"mine"}
            with pytest.raises(rankstore.StoreTimeoutError):
                store.leases_changed(seen, 0.01)
            changed, lost = threads.submit(store.leases_changed, seen), threads.submit(first.lost)
        assert (changed.result(), lost.result()) == ({}, True)
        first.release()
        second = store.acquire_lease("job/a", "mine", 300)
        assert second.token > first.token
        # The name and the value are the same, but the holder is not.
        assert store.leases_changed(seen, 0) == seen
    assert second.lost(0)


def test_leases_are_a_mapping():
    store = rankstore.open("hash://")
    with store.acquire_lease("b", "2", 300), store.acquire_lease("a", "1", 300):
        leases = store.leases()
    assert isinstance(leases, Mapping)
    assert (len(leases), list(leases), leases["a"]) == (2, ["a", "b"], b"1")
    assert (list(leases.keys()), list(leases.values())) == (["a", "b"], [b"1", b"2"])
    assert dict(leases.items()) == dict(leases) == {"a": b"1", "b": b"2"}
    assert (leases.get("a"), leases.get("c"), leases.get("c", 0)) == (b"1", None, 0)
    assert "a" in leases and 1 not in leases and leases != store.leases()
    with pytest.raises(KeyError):
        leases["c"]


def test_what_cannot_be_leased_says_why(url_of):
    with pytest.raises(rankstore.UnsupportedError, match="Leasing"):
        rankstore.open(url_of("file")).acquire_lease("a", "", 10)
    store = rankstore.open("hash://")
    for ttl in (0, 0.01, -1, math.inf):
        with pytest.raises(rankstore.InvalidArgumentError):
            store.acquire_lease("a", "", ttl)
    with pytest.raises(TypeError):
        store.leases_changed({})


def stays_held(store, names):
    gc.collect()
    seen = store.leases()
    with pytest.raises(rankstore.StoreTimeoutError):
        store.leases_changed(seen, 0.3)
    return list(seen) == names


def test_a_lease_that_is_not_kept_lasts_until_its_handle_closes(url_of):
    url = url_of("tcp")
    observer = rankstore.open(url)

    async def acquire():
        async with await rankstore.asyncio.open(url) as store:
            assert [bool(await store.acquire_lease("b", "", 300)) for _ in range(2)] == [1, 0]
            assert stays_held(observer, ["a", "b"])

    with rankstore.open(url) as store:
        assert [bool(store.acquire_lease("a", "", 300)) for _ in range(2)] == [1, 0]
        assert stays_held(observer, ["a"])
        asyncio.run(acquire())
    assert observer.leases() == {}


def test_a_lease_keeps_its_handle_open_only_while_it_is_held(url_of):
    url = url_of("tcp")
    assert rankstore.open(url).acquire_lease("a", "", 300)
    assert stays_held(rankstore.open(url), ["a"])

    # A named table goes with its last handle.
    store = rankstore.open("hash://released")
    store.set("k", "")
    store.acquire_lease("a", "", 300).release()
    del store

    def is_gone():
        with rankstore.open("hash://released") as again:
            return not again.check(["k"])

    eventually(is_gone)


def test_a_held_gil_loses_no_lease_and_a_kill_does(python, url_of):
    code = """
import ctypes, sys, rankstore
leases = [rankstore.open(url).acquire_lease("a", "", 3) for url in sys.argv[1:]]
ctypes.PyDLL(None).sleep(9)  # PyDLL keeps the GIL.
print([lease.lost(0) for lease in leases])
sys.stdin.read()
"""
    urls = [url_of(scheme) for scheme in SHARED]
    holder = python(code, "hash://", *urls)
    assert holder.line() == str([False] * 5)
    stores = [rankstore.open(url, timeout=PATIENCE) for url in urls]
    seen = [store.leases() for store in stores]
    assert seen == [{"a": b""}] * 4
    holder.process.kill()
    assert list(map(rankstore.Store.leases_changed, stores, seen)) == [{}] * 4


@pytest.mark.parametrize("scheme", ["tcp", "redis", "etcd"])
def test_a_forked_child_has_leases_of_its_own_and_exit_releases_them(python, url_of, scheme):
    code = """
import os, sys, rankstore
store = rankstore.open(sys.argv[1])
with store.acquire_lease("parent", "", 300) as lease:
    if os.fork() == 0:
        try:
            lease.release()
        except rankstore.ClosedError as error:
            print("fork" in str(error))
        own = store.acquire_lease("child", "", 300)
        print(list(store.leases()))
        sys.exit()
    assert os.wait()[1] == 0
    print(list(store.leases()), lease.lost(0))
"""
    expected = ["True", "['child', 'parent']", "['parent'] False"]
    assert python(code, url_of(scheme)).finish() == expected
