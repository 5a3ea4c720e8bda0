"""`Membership`, and the examples on its page of the manual."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import examples_of

import rankstore


def formed(url, *labels):
    members = [
        rankstore.Membership(rankstore.open(url), "set", len(labels), label=label, ttl=3)
        for label in labels
    ]
    with ThreadPoolExecutor() as pool:
        return members, list(pool.map(rankstore.Membership.join, members))


def test_a_generation_and_its_store_end_with_the_cause(url_of):
    members, (second, first) = formed(url_of("tcp"), "node-10", "node-9")
    assert (first.number, first.rank, first.size, first.waiting) == (1, 0, 2, 0)
    assert second.members() == ["node-9", "node-10"] and first.wait_ended(0) is None
    first.store.set("k", "v")
    assert second.store.get("k") == b"v"
    second.abort("the loss is NaN")
    with pytest.raises(rankstore.AbortedError, match=r"rank 1 \(node-10\) aborted it: the loss"):
        first.store.get("never")
    assert isinstance(first.wait_ended(), rankstore.AbortedError)
    for member in members:
        member.leave()


def test_an_exception_or_the_collector_ends_it(url_of):
    members, generations = formed(url_of("tcp"), "a", "b")
    with pytest.raises(KeyError), members[1]:
        raise KeyError("weights")
    cause = generations[0].wait_ended()
    assert "rank 1 (b) failed with KeyError('weights')" in str(cause) and cause.missing_ranks == [1]

    members, generations = formed(url_of("tcp"), "a", "b")
    del members[1], generations[1]
    gc.collect()
    assert "rank 1 (b) was dropped" in str(generations[0].wait_ended())


def test_a_member_stays_while_its_generation_or_that_ones_store_is_in_use():
    store = rankstore.open("hash://")
    generation = rankstore.Membership(store, "set", 1).join()
    assert generation.wait_ended(0.3) is None
    own = generation.store
    del generation
    with pytest.raises(rankstore.StoreTimeoutError):
        own.get("never", 0.3)


HOLDS_THE_GIL = """
import ctypes, sys, rankstore
with rankstore.Membership(rankstore.open(sys.argv[1]), "set", 2, ttl=2) as membership:
    generation = membership.join()
    ctypes.PyDLL(None).sleep(6)
    rankstore.Group(generation.store, "all", generation.rank, 2).barrier()
"""


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_a_member_that_holds_the_gil_is_alive(python, url_of, scheme):
    url = url_of(scheme)
    busy = python(HOLDS_THE_GIL, url)
    idle = python(HOLDS_THE_GIL.replace("sleep(6)", "sleep(0)"), url)
    assert busy.finish() == idle.finish() == []


def test_mistakes_are_named():
    store = rankstore.open("hash://")
    for arguments, options, complaint in [
        ((3, 2), {}, "3 to 2"),
        ((-1,), {}, "size -1"),
        ((1,), {"ttl": 0}, "ttl of 0ns"),
        ((2,), {"rank": 2}, "rank 2 is out of range"),
    ]:
        with pytest.raises(rankstore.InvalidArgumentError, match=complaint):
            rankstore.Membership(store, "set", *arguments, **options).join()


def test_the_manuals_example_carries_on_without_a_killed_member(python, url_of):
    (code,) = examples_of("docs/membership.md")
    url = url_of("tcp")
    members = [python(code, url, f"node-{number}") for number in range(3)]
    assert [member.line() for member in members] == [f"rank {n} of 3" for n in range(3)]
    members.pop(1).process.kill()
    for rank, member in enumerate(members):
        cause, *rest = member.finish()
        assert "rank 1 (node-1) has been silent for 3s" in cause
        assert rest == [f"rank {rank} of 2"]


BUSY = """
import sys, rankstore
generation = rankstore.Membership(rankstore.open(sys.argv[1]), "set", 2, ttl=2).join()
other = rankstore.open(sys.argv[2])
while True:
    other.add("n", 1)
"""


@pytest.mark.parametrize("scheme", ["hash", "tcp"])
def test_a_member_gives_signs_of_life_through_an_endless_series_of_quick_calls(
    python, url_of, scheme
):
    url = url_of("file")
    python(BUSY, url, url_of(scheme))
    with rankstore.Membership(rankstore.open(url), "set", 2, ttl=2) as membership:
        assert membership.join().wait_ended(6) is None
