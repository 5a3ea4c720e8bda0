"""The package without PyTorch."""

import importlib.metadata
import json
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib import resources

import pytest
from support import SHARED

import rankstore


@pytest.mark.parametrize("scheme", ["hash", *SHARED])
def test_every_method(url_of, scheme):
    with rankstore.open(url_of(scheme)) as store:
        store.set("é", "é")
        assert store.get("é".encode()) == "é".encode()
        assert store.try_get("absent") is None
        assert store.add("n", -(2**63)) == -(2**63)
        assert store.compare_set("c", "old", b"new") is None
        assert store.compare_set("c", "", bytearray(b"\0\xff")) == b"\0\xff"
        store.multi_set({"a": memoryview(b"1")})
        store.multi_set([("b", "")])
        store.wait(key for key in "ab")
        assert (store.check(["a", "b"]), store.check(("a", "z"))) == (True, False)
        store.append("a", "2")
        assert store.multi_get(["b", "a"], timedelta(0)) == [b"", b"12"]
        assert (store.delete_key("b"), store.delete_key("b")) == (True, False)
        assert (store.list_keys(), store.list_keys("n")) == (["a", "c", "n", "é"], ["n"])
        assert store.num_keys() == 4
        assert store.capabilities >= {"KeyCounting", "KeyDeletion", "KeyListing", "Appending"}
        assert ("Queues" in store.capabilities) == (scheme != "file")
        if scheme == "file":
            with pytest.raises(rankstore.UnsupportedError, match="Queues"):
                store.queue_push("q", "")
        else:
            for item in "xyz":
                store.queue_push("q", item)
            assert store.queue_len("q") == 3
            pops = store.queue_pop("q"), store.queue_pop("q", 1), store.queue_try_pop("q")
            assert (*pops, store.queue_try_pop("q")) == (b"x", b"y", b"z", None)
    with pytest.raises(rankstore.ClosedError):
        store.get("a")
    store.close()


@pytest.mark.parametrize("scheme", ["hash", *SHARED])
def test_delete_prefix(url_of, scheme):
    with rankstore.open(url_of(scheme)) as store:
        store.multi_set({"job/1": "", "job/é": "", "jobs": ""})
        assert "PrefixDeletion" in store.capabilities
        assert (store.delete_prefix("job/"), store.delete_prefix(b"job/")) == (2, 0)
        assert store.list_keys() == ["jobs"]
        assert store.delete_prefix("") == 1


def test_errors_of_opening_name_the_option_or_the_address(port):
    def failure(url):
        with pytest.raises(rankstore.StoreError) as raised:
            rankstore.open(url)
        return raised.value.unknown_option, raised.value.address_in_use

    assert failure("hash://?timeout=1&Colour=red") == ("colour", None)
    assert failure("hash://?timeout=soon") == (None, None)
    assert failure(f"redis://127.0.0.1:{port}?password=half&tail=1") == (None, None)
    with rankstore.open(f"tcp://127.0.0.1:{port}?serve=true"):
        hosting = f"tcp://localhost:{port}?serve=true"
        assert failure(hosting) == (None, ("localhost", port))
        assert failure(f"{hosting}&bind=127.0.0.1") == (None, ("127.0.0.1", port))


def test_errors_have_their_class_and_details(port):
    store = rankstore.open("hash://", timeout=timedelta(milliseconds=10))
    assert (store.timeout, rankstore.open("hash://", math.inf).timeout) == (0.01, math.inf)
    store.set("text", "abc")
    with pytest.raises(TimeoutError, match='"never"') as raised:
        store.wait(["text", "never"])
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, rankstore.StoreTimeoutError)
    assert (error.missing_keys, error.outcome_unknown) == (["never"], False)

    down = f"redis://:hunter2@127.0.0.1:{port}"
    for kind, text, call in [
        (rankstore.BadUrlError, "tcp://host:1", lambda: rankstore.open("host:1")),
        (rankstore.UnreachableError, r":\*\*\*@", lambda: rankstore.open(down, 0)),
        (rankstore.StoreIOError, "folder", lambda: rankstore.open("file:///no/such/store")),
        (rankstore.NotAnIntegerError, "text", lambda: store.add("text", 1)),
        (rankstore.InvalidArgumentError, "UTF-8", lambda: store.get(b"\xff")),
        (rankstore.InvalidArgumentError, "math.inf", lambda: store.get("k", -1)),
        (rankstore.InvalidArgumentError, "rank -1", lambda: rankstore.Group(store, "g", -1, 2)),
        (TypeError, "not int", lambda: store.set("k", 5)),
        (TypeError, r"\[key\]", lambda: store.wait("key")),
        (TypeError, "timedelta", lambda: store.get("k", "5s")),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_threads_share_a_handle_and_one_that_waits_holds_up_no_other(url_of):
    store = rankstore.open(url_of("tcp"))
    with ThreadPoolExecutor(12) as pool:
        waiters = [pool.submit(store.get, "done") for _ in range(4)]
        sums = list(pool.map(lambda _: store.add("n", 1), range(2000)))
        store.set("done", "yes")
        assert [waiter.result() for waiter in waiters] == [b"yes"] * 4
    assert sorted(sums) == list(range(1, 2001))


def test_group():
    store = rankstore.open("hash://")

    def run(rank):
        group = rankstore.Group(store, "g", rank, 2)
        group.barrier()
        shared = group.broadcast("id" if rank == 1 else None, root=1)
        return group.id, shared, group.gather(str(rank)), group.all_gather(bytes([group.rank]))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first == (second[0], b"id", [b"0", b"1"], [b"\0", b"\1"])
    assert second[1:] == (b"id", None, [b"\0", b"\1"])
    with pytest.raises(rankstore.StoreTimeoutError) as raised:
        rankstore.Group(store, "g", 1, 3, timeout=0)
    assert raised.value.missing_ranks == [0, 2]


def test_fan_in_whose_function_fails_and_then_uses_the_store():
    store = rankstore.open("hash://")
    rounds = rankstore.FanIn(store, "f", 2)
    assert rounds.send(0, "a", {"w": "1"}) and rounds.send(0, "b", {"w": "2"})
    with pytest.raises(ZeroDivisionError):
        rounds.serve(0, lambda _: 1 / 0)
    served = rounds.serve(0, lambda values: values["b"]["w"] * store.add("n", 3))
    assert (served.value, rounds.recv(0).senders) == (b"222", ["a", "b"])
    assert rounds.serve(0, None).value == b"222"
    assert not rounds.send(0, "c", {})


def test_ledger():
    store = rankstore.open("hash://")
    old = rankstore.Ledger.start(store, "l", 8)
    assert rankstore.Ledger.join(store, "l").claim(6) == [0, 1, 2, 3, 4, 5]
    old.finish({1, 3, 4, 5})
    saved = json.loads(json.dumps(old.checkpoint()))
    assert rankstore.Ledger.resume(store, "l", saved).claim(9) == [0, 2, 6, 7]
    with pytest.raises(rankstore.SupersededError):
        old.claim()
    with pytest.raises(rankstore.InvalidArgumentError, match="version 2"):
        rankstore.Ledger.resume(store, "l", {**saved, "version": 2})


def test_it_does_not_import_pytorch(python):
    code = "import sys, rankstore; rankstore.open('hash://'); print('torch' in sys.modules)"
    assert python(code).finish() == ["False"]


def test_the_stubs_are_shipped_and_match_the_module(spawn, tmp_path, monkeypatch):
    assert (resources.files("rankstore") / "py.typed").is_file()
    monkeypatch.chdir(tmp_path)
    spawn(sys.executable, "-m", "mypy.stubtest", "rankstore._native").finish()


def test_what_is_public_is_listed_and_pickles_by_its_public_name():
    public = {name for name in vars(rankstore) if not name.startswith("_")} - {"torch", "asyncio"}
    assert public == set(rankstore.__all__)
    classes = [getattr(rankstore, name) for name in public - {"open"}]
    assert {kind.__module__ for kind in classes} == {"rankstore"}


def test_the_wheel_has_its_version_and_licence():
    wheel = importlib.metadata.distribution("rankstore")
    assert rankstore.__version__ == wheel.version
    assert "MIT" in wheel.read_text("licenses/LICENSE")


def test_the_wheel_suits_an_index():
    wheel = importlib.metadata.distribution("rankstore")
    assert "-abi3-manylinux_" in wheel.read_text("WHEEL")
    assert "--rdzv-backend rankstore" in wheel.metadata["Description"]
    sections = subprocess.check_output(["readelf", "-SW", rankstore._native.__file__], text=True)
    assert ".text" in sections and ".debug_info" not in sections and ".symtab" not in sections
