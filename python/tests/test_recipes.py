"""The recipes: arguments that are far larger than memory, keys that stay, and workers that die."""

import itertools
from collections.abc import Iterable

import pytest
from support import SHARED

import rankstore

HUGE = 10**10


@pytest.mark.parametrize(
    ("items", "watermark", "finished"),
    [
        (range(HUGE), HUGE, []),
        (range(HUGE - 1, 4, -1), 0, [[5, HUGE]]),
        (range(0, 5, 2), 1, [[2, 3], [4, 5]]),
        (range(0), 0, []),
        ([7, 3, 4, 4, 2, 0, 8, 3], 1, [[2, 5], [7, 9]]),
    ],
)
def test_finish_takes_ranges_of_any_length(
    items: Iterable[int], watermark: int, finished: list[list[int]]
) -> None:
    ledger = rankstore.Ledger.start(rankstore.open("hash://"), "l", HUGE)
    ledger.finish(items)
    saved = ledger.checkpoint()
    assert (saved["watermark"], saved["finished"]) == (watermark, finished)


@pytest.mark.parametrize(
    ("size", "items", "complaint"),
    [
        (9, range(HUGE), "not among the ledger's 9"),
        (9, itertools.count(), "item 9 is not among"),
        (HUGE, range(0, HUGE, 2), "in batches"),
    ],
)
def test_finish_refuses_early_and_records_nothing(
    size: int, items: Iterable[int], complaint: str
) -> None:
    ledger = rankstore.Ledger.start(rankstore.open("hash://"), "l", size)
    with pytest.raises(ValueError, match=complaint):
        ledger.finish(items)
    saved = ledger.checkpoint()
    assert (saved["watermark"], saved["finished"]) == (0, [])


def test_huge_counts_allocate_nothing() -> None:
    store = rankstore.open("hash://")
    assert len(rankstore.Ledger.start(store, "l", HUGE).claim(HUGE)) == 2**20
    rounds = rankstore.FanIn(store, "f", 2**32 - 1, timeout=0, rounds_kept=HUGE)
    assert rounds.send(2**64 - 1, "a", {})
    with pytest.raises(TimeoutError, match="1 of 4294967295 senders"):
        rounds.serve(2**64 - 1, lambda _: b"")


def test_a_closed_group_leaves_no_key() -> None:
    store = rankstore.open("hash://")
    group = rankstore.Group(store, "g", 0, 1)
    assert group.all_gather("a") == [b"a"]
    group.close()
    group.close()
    assert store.list_keys() == []
    with pytest.raises(rankstore.ClosedError, match="group is closed"):
        group.barrier()


WORKER = """
import sys, rankstore
ledger = rankstore.Ledger.join(rankstore.open(sys.argv[1]), "l")
items = ledger.claim(3)
ledger.finish(items[:1])
print(*items)
sys.stdin.read()
while items:
    ledger.finish(items)
    items = ledger.claim(3)
    print(*items)
"""


@pytest.mark.parametrize("scheme", SHARED)
def test_a_killed_workers_items_go_to_the_others(python, url_of, scheme):
    url = url_of(scheme)
    with rankstore.open(url) as store, rankstore.Ledger.start(store, "l", 6, ttl=3) as ledger:
        killed = python(WORKER, url)
        assert killed.line() == "0 1 2"
        living = python(WORKER, url)
        assert living.line() == "3 4 5"
        killed.process.kill()
        assert ledger.claim(9) == [1, 2]
        ledger.release(range(1, 3))
        assert living.finish() == ["1 2", ""]
        assert ledger.claim() == []


def test_a_ledger_that_is_closed_or_dropped_gives_its_items_back() -> None:
    store = rankstore.open("hash://")
    saved = rankstore.Ledger.start(store, "l", 2).checkpoint()
    with pytest.raises(ValueError, match="outside this store's range"):
        rankstore.Ledger.resume(store, "l", saved, ttl=float("inf"))
    with rankstore.Ledger.resume(store, "l", saved, ttl=3600) as closed:
        assert closed.claim() == [0]
    with pytest.raises(rankstore.ClosedError):
        closed.claim()
    assert rankstore.Ledger.join(store, "l").claim() == [1]
    ledger = rankstore.Ledger.join(store, "l")
    assert sorted(ledger.claim() + ledger.claim()) == [0, 1]


def test_the_open_round_follows_the_server() -> None:
    rounds = rankstore.FanIn(rankstore.open("hash://"), "f", 1)
    assert rounds.open_round() == 0
    assert rounds.send(4, "a", {})
    rounds.serve(4, lambda _: b"")
    assert rounds.open_round() == 5
