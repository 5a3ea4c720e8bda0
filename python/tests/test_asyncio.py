import asyncio
import contextlib
import inspect
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import rankstore
import rankstore.asyncio as aio

# It has neither queues nor leases.
ALL_BUT_FILE = ["hash", "tcp", "sqlite", "redis", "etcd"]


def on_store(url, body):
    async def main():
        async with await aio.open(url, timeout=60) as store:
            return await body(store)

    return asyncio.run(main())


@pytest.mark.parametrize("name", sorted(set(aio.__all__) - {"open"}))
def test_it_has_the_same_names_and_arguments(name):
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    plain, awaited = getattr(rankstore, name), getattr(aio, name)
    assert public(plain) == public(awaited)
    for method in public(plain):
        if callable(getattr(plain, method)):
            ours, theirs = (inspect.signature(getattr(kind, method)) for kind in (awaited, plain))
            assert list(ours.parameters) == list(theirs.parameters), method


@pytest.mark.parametrize("scheme", ALL_BUT_FILE)
def test_calls_errors_and_leases(url_of, scheme):
    async def body(store):
        getting = asyncio.create_task(store.get("k"))
        assert await store.set("k", "v") is None
        assert await getting == b"v" and await store.add("n", 2) == 2
        with pytest.raises(rankstore.StoreTimeoutError) as caught:
            await store.wait(["k", "never"], timeout=0.01)
        assert caught.value.missing_keys == ["never"]
        async with await store.acquire_lease("leader", "me", ttl=10) as lease:
            assert await store.acquire_lease("leader", "you", ttl=10) is None
            seen, losing = await store.leases(), asyncio.create_task(lease.lost())
            assert dict(seen) == {"leader": b"me"}
        assert await losing and not await store.leases_changed(seen)
        await store.close()
        with pytest.raises(rankstore.ClosedError):
            await store.get("k")

    on_store(url_of(scheme), body)


@pytest.mark.parametrize("scheme", ALL_BUT_FILE)
def test_a_thousand_cancelled_pops_lose_no_item(url_of, scheme):
    async def body(store):
        chance, taken, pushed, cancelled = random.Random(7), [], [], 0
        while cancelled < 1000:
            takers = [asyncio.create_task(store.queue_pop("q")) for _ in range(4)]
            pushed.append(str(len(pushed)).encode())
            pushing = asyncio.create_task(store.queue_push("q", pushed[-1]))
            if chance.random() < 0.7:
                await pushing
            for taker in takers:
                # Each moment between the push and the delivery gets its cancellations.
                for _ in range(chance.choice([0, 1, 2, 5, 30])):
                    await asyncio.sleep(0)
                taker.cancel()
            await asyncio.wait([pushing, *takers])
            cancelled += sum(taker.cancelled() for taker in takers)
            taken += [taker.result() for taker in takers if not taker.cancelled()]
            if chance.random() < 0.5 and len(taken) < len(pushed):
                taken.append(await store.queue_pop("q"))
        while len(taken) < len(pushed):
            taken.append(await store.queue_pop("q"))
        assert sorted(taken) == sorted(pushed) and await store.queue_try_pop("q") is None

    on_store(url_of(scheme), body)


@pytest.mark.parametrize("scheme", ["hash", "tcp"])
def test_ten_thousand_tasks_wait_without_a_thread(url_of, scheme):
    async def body(store):
        names = [str(number) for number in range(5000)]
        threads = len(os.listdir("/proc/self/task"))
        gets = asyncio.gather(*map(store.get, names))
        pops = asyncio.gather(*(store.queue_pop("q") for _ in names))
        await asyncio.sleep(0)
        assert await store.try_get("0") is None
        assert len(os.listdir("/proc/self/task")) <= threads
        await store.multi_set({name: name for name in names})
        for name in names:
            await store.queue_push("q", name)
        assert await gets == await pops == [name.encode() for name in names]

    on_store(url_of(scheme), body)


@pytest.mark.parametrize("scheme", ["hash", "tcp"])
def test_an_item_wakes_one_taker_however_many_wait(url_of, scheme):
    takers, waits = 300, 0

    class CountingLoop(asyncio.SelectorEventLoop):
        # A call makes one future for each time that it is polled in vain.
        def create_future(self):
            nonlocal waits
            waits += 1
            return super().create_future()

    async def main():
        async with await aio.open(url_of(scheme), timeout=60) as store:
            pops = [asyncio.create_task(store.queue_pop("q")) for _ in range(takers)]
            await asyncio.sleep(0)
            for number, pop in enumerate(pops):
                await store.queue_push("q", str(number))
                assert await asyncio.wait_for(pop, 10) == str(number).encode()

    with contextlib.closing(CountingLoop()) as loop:
        loop.run_until_complete(main())
    assert waits < 20 * takers


def test_a_pop_that_times_out_in_line_names_its_queue():
    async def body(store):
        first = asyncio.create_task(store.queue_pop("q"))
        await asyncio.sleep(0)
        with pytest.raises(rankstore.StoreTimeoutError) as caught:
            await store.queue_pop("q", timeout=0.01)
        assert caught.value.missing_keys == ["q"]
        await store.queue_push("q", "item")
        assert await first == b"item"

    on_store("hash://", body)


def test_the_recipes():
    async def combine(values):
        return b"+".join(sender["x"] for sender in values.values())

    async def body(store):
        fan_in = aio.FanIn(store, "sum", 1)
        serving = asyncio.create_task(fan_in.serve(0, combine))
        assert await fan_in.send(0, "a", {"x": "1"})
        assert (await fan_in.recv(0)).value == (await serving).value == b"1"

        async with await aio.Ledger.start(store, "work", 5) as ledger:
            await ledger.finish(await ledger.claim(2))
            checkpoint = await ledger.checkpoint()
        assert await (await aio.Ledger.resume(store, "work", checkpoint)).claim(9) == [2, 3, 4]

        memberships = [aio.Membership(store, "set", 2, label=label) for label in "ab"]
        generations = await asyncio.gather(*(each.join() for each in memberships))
        groups = await asyncio.gather(*(aio.Group(g.store, "all", g.rank, 2) for g in generations))
        gathering = asyncio.create_task(groups[0].all_gather("first"))
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="one at a time"):
            await groups[0].barrier()
        gathering.cancel()
        await asyncio.wait([gathering])
        repeated = await asyncio.gather(groups[0].all_gather("again"), groups[1].all_gather("b"))
        assert repeated == [[b"first", b"b"]] * 2
        await generations[1].abort("enough")
        assert "enough" in str(await generations[0].wait_ended())
        for membership in memberships:
            await membership.leave()

    on_store("hash://", body)


def test_a_store_of_the_other_kind_is_named():
    store = asyncio.run(aio.open("hash://"))
    with pytest.raises(TypeError, match=r"await rankstore.asyncio.open"):
        aio.FanIn(rankstore.open("hash://"), "f", 1)
    with pytest.raises(TypeError, match="Store"):
        rankstore.FanIn(store, "f", 1)


def test_event_loops_and_pickles_share_a_store(url_of):
    store = asyncio.run(aio.open(url_of("tcp")))
    with ThreadPoolExecutor() as pool:
        getting = pool.submit(asyncio.run, store.get("k"))
        asyncio.run(pickle.loads(pickle.dumps(store)).set("k", "v"))
        assert getting.result() == b"v"


FORK_AND_EXIT = """
import asyncio, os, sys, rankstore.asyncio
async def main():
    store = await rankstore.asyncio.open(sys.argv[1])
    waiting, abandoned = map(asyncio.create_task, [store.get("k"), store.get("never")])
    await store.add("n", 1)
    if os.fork() == 0:
        import threading
        child = threading.Thread(target=asyncio.run, args=[store.set("k", "from the child")])
        child.start(), child.join()
        os._exit(0)
    print((await waiting).decode(), os.wait()[1])
asyncio.new_event_loop().run_until_complete(main())
"""


def test_a_fork_and_an_exit_beside_waiting_tasks(python, url_of):
    assert python(FORK_AND_EXIT, url_of("tcp")).finish() == ["from the child 0"]
