"""A process ends soon, whatever its store does, and takes no item with it."""

import signal

import pytest
from support import PATIENCE

import rankstore

OPEN = """
import contextlib, sys, rankstore
store = rankstore.open(sys.argv[1], timeout=3600)
lease = store.acquire_lease("leader", "me", ttl=3600)
print("open")
input()
with contextlib.suppress(TimeoutError):
    store.queue_pop("work", timeout=0)
"""

CANCELS_A_POP = """
import asyncio, sys, rankstore.asyncio

async def main():
    store = await rankstore.asyncio.open(sys.argv[1])
    print("open")
    input()
    popping = asyncio.create_task(store.queue_pop("work"))
    # By its own timeout, this read shows that the pop has been sent.
    await asyncio.gather(store.wait(["key"], timeout=0), return_exceptions=True)
    popping.cancel()
    print("cancelled")
    await store.queue_len("work")
    print("answered")
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def server(spawn):
    child = spawn("rankstore", "serve", "--listen", "127.0.0.1:0")
    child.url = child.line().removeprefix("listening on ")
    yield child
    child.process.send_signal(signal.SIGCONT)


def start_and_freeze(python, code, server):
    child = python(code, server.url)
    assert child.line() == "open"
    server.freeze()
    print(file=child.process.stdin, flush=True)
    return child


def test_a_script_ends_though_its_pop_and_its_lease_get_no_answer(python, server):
    child = start_and_freeze(python, OPEN, server)
    child.finish()
    assert 'no answer came to a pop from the queue "work"' in child.errors()


def test_an_item_that_comes_after_closing_has_given_up_is_returned(python, server):
    closing = """
try:
    store.close()
except TimeoutError as error:
    print(error.outcome_unknown)
input()
"""
    with rankstore.open(server.url) as store:
        store.queue_push("work", "item")
        child = start_and_freeze(python, OPEN + closing, server)
        assert child.line() == "True"
        server.process.send_signal(signal.SIGCONT)
        assert store.queue_pop("work", timeout=60) == b"item"


def test_the_item_of_a_cancelled_pop_goes_to_another_taker(python, server):
    with rankstore.open(server.url) as store:
        store.queue_push("work", "item")
        child = start_and_freeze(python, CANCELS_A_POP, server)
        assert child.line() == "cancelled"
        server.process.send_signal(signal.SIGCONT)
        assert child.line() == "answered"
        assert store.queue_pop("work", timeout=60) == b"item"


FAILS_IN_A_BLOCK = """
import sys, rankstore
store = rankstore.open(sys.argv[1], timeout=3600)
ledger = rankstore.Ledger.start(store, "work", 9, ttl=3600)
with store.acquire_lease("leader", "me", ttl=3600), ledger:
    with rankstore.Membership(store, "set", 1, ttl=3600) as membership:
        membership.join(), ledger.claim(1)
        print("open")
        input()
        raise KeyError("the script's own")
"""


def test_an_exception_soon_leaves_the_blocks_of_a_frozen_store(python, server):
    child = start_and_freeze(python, FAILS_IN_A_BLOCK, server)
    assert child.process.wait(PATIENCE) == 1
    assert "the script's own" in child.errors() and "During handling" not in child.errors()
