import multiprocessing
import operator
import pickle
import socket

import pytest
from support import SHARED

import rankstore
import rankstore.torch


@pytest.mark.parametrize("scheme", SHARED)
def test_a_pool_of_workers_uses_a_handle(url_of, scheme):
    with (
        rankstore.open(url_of(scheme)) as store,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        assert sorted(pool.map(operator.methodcaller("add", "n", 1), [store] * 4)) == [1, 2, 3, 4]
        assert store.get("n") == b"4"


def test_a_copy_keeps_the_settings_and_is_no_rank(tmp_path):
    path = tmp_path / "store"
    store = rankstore.open(f"file://{path}?world_size=1&prefix=job", timeout=7)
    store.set("k", "v")
    with pickle.loads(pickle.dumps(store)) as copy:
        assert (copy.get("k"), copy.timeout, copy.capabilities) == (b"v", 7, store.capabilities)
    assert path.exists()
    store.close()
    assert not path.exists()


def test_a_copy_needs_none_of_the_variables(url_of, monkeypatch):
    monkeypatch.setenv("RANKSTORE_URL", url_of("tcp"))
    store = rankstore.open("env://?prefix=inner")
    store.set("k", "v")
    monkeypatch.delenv("RANKSTORE_URL")
    assert pickle.loads(pickle.dumps(store)).get("k") == b"v"


def test_a_copy_has_the_password_and_does_not_show_it(restartable):
    server = restartable("redis")
    host, port = server.address.split(":")
    with socket.create_connection((host, port)) as client:
        client.sendall(b"CONFIG SET requirepass s3/cret\r\n")
        assert client.recv(5) == b"+OK\r\n"
    copy = pickle.loads(pickle.dumps(rankstore.open(f"redis://:s3%2Fcret@{server.address}")))
    assert copy.add("n", 1) == 1 and "cret" not in repr(copy) + copy.url


def test_a_copy_of_a_store_that_is_gone_fails_at_its_first_call():
    with rankstore.open("tcp://127.0.0.1:0?serve=true", timeout=0.5) as store:
        pickled = pickle.dumps(store)
    copy = pickle.loads(pickled)
    with pytest.raises((rankstore.StoreTimeoutError, rankstore.UnreachableError), match="refused"):
        copy.add("n", 1)


def test_pytorchs_kind_of_store(url_of):
    store = rankstore.torch.Store(url_of("tcp"))
    copy = pickle.loads(pickle.dumps(store))
    copy.set("k", "v")
    assert isinstance(copy, rankstore.torch.Store) and store.get("k") == b"v"


def test_what_cannot_travel_says_why(url_of):
    store = rankstore.open(url_of("tcp"))
    with rankstore.Membership(store, "set", 1) as membership:
        with pytest.raises(TypeError, match="generation's store"):
            pickle.dumps(membership.join().store)
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(membership)
    store.close()
    with pytest.raises(TypeError, match="closed"):
        pickle.dumps(store)
    with pytest.raises(TypeError, match="hash:// lives in one process"):
        pickle.dumps(rankstore.open("hash://?prefix=p"))
