"""Each argument of the public API, given a value of the wrong type."""

import asyncio
import inspect
import traceback
from pathlib import Path

import pytest

import rankstore
import rankstore.asyncio
import rankstore.torch

# For each argument, a value that it takes, and some that could pass for one.
TEXT = "k", [5, ["k"]]
NAME = "k", [5, b"k"]
NUMBER = 1, ["1", 1.5]
DURATION = 5, ["5s", True]
SWITCH = False, ["False", [0]]
KEYS = ["k"], ["k", b"k", bytearray(b"k"), 5, [5]]
PAIRS = {"k": ""}, ["kv", "", ["kv"], {"k": 5}]
ARGUMENTS = {
    **dict.fromkeys(["key", "queue", "item", "prefix", "value", "expected", "desired"], TEXT),
    **dict.fromkeys(["expected_value", "desired_value"], TEXT),
    **dict.fromkeys(["sender", "reason", "label"], NAME),
    **dict.fromkeys(["delta", "count", "fan_in", "round", "rounds_kept", "epoch", "seed"], NUMBER),
    **dict.fromkeys(["world_size", "min_size", "max_size", "batch_size"], NUMBER),
    **dict.fromkeys(["timeout", "ttl", "settle", "rejoin"], DURATION),
    **dict.fromkeys(["rank", "root"], (0, ["0", 0.5])),
    **dict.fromkeys(["block", "drop_last"], SWITCH),
    "shuffle": (True, SWITCH[1]),
    "name": ("k", [5]),
    "keys": KEYS,
    "pairs": PAIRS,
    "values": PAIRS,
    "url": ("hash://", [b"hash://", None]),
    "items": ([0], ["0", b"\0", 0, ["0"], [True]]),
    "combine": (str, [b"value"]),
    "dataset": (range(3), [{1, 2}]),
    "state": ({}, ["state.pt", None]),
    "checkpoint": ({}, ["{}", {"items": {1}}]),
}


def complaints(subjects, arguments):
    """Gives each call one wrong argument at a time. Lists what was no TypeError that names it."""
    found = []
    for call, parameters, own in subjects:
        table = {**ARGUMENTS, **arguments, **own}
        right = {name: table[name][0] for name in parameters}
        for name in parameters:
            for wrong in [*table[name][1], Path("k")]:
                try:
                    outcome = settled(call(**{**right, name: wrong}))
                except Exception as error:
                    outcome = "".join(traceback.format_exception_only(error))
                    if isinstance(error, TypeError) and name in outcome:
                        continue
                found.append(f"{call.__qualname__}({name}={wrong!r}): {outcome}")
    return found


def settled(outcome):
    async def wait():
        return await outcome

    return asyncio.run(wait()) if inspect.isawaitable(outcome) else outcome


def subject(call, **own):
    parameters = inspect.signature(call).parameters.values()
    return call, [p.name for p in parameters if p.kind != p.VAR_KEYWORD], own


def methods(thing, **own):
    public = [name for name in vars(type(thing)) if not name.startswith("_")]
    calls = [getattr(thing, name, None) for name in public]
    return [subject(call, **own.get(call.__name__, {})) for call in calls if callable(call)]


@pytest.mark.parametrize("package", [rankstore, rankstore.asyncio])
def test_the_store_and_its_recipes(package):
    store = settled(package.open("hash://", 0.1))
    membership, rounds = package.Membership(store, "m", 1), package.FanIn(store, "f", 1)
    settled(rounds.send(1, "a", {}))
    things = [
        store,
        rounds,
        settled(store.acquire_lease("l", "", 300)),
        settled(package.Group(store, "g", 0, 1)),
        settled(membership.join()),
        settled(package.Ledger.start(store, "l", 3)),
    ]
    subjects = [each for thing in things for each in methods(thing, start={"items": NUMBER})]
    subjects += map(subject, [package.open, package.Group, package.Membership, package.FanIn])
    other = rankstore.open("hash://")
    if package is rankstore:
        other = settled(rankstore.asyncio.open("hash://"))
    stores = store, ["hash://", other, rankstore.torch.Store("hash://")]
    assert complaints(subjects, {"store": stores, "seen": (settled(store.leases()), [{}])}) == []


def test_pytorchs_store_and_the_loader():
    handle, foreign = rankstore.open("hash://", 0.1), settled(rankstore.asyncio.open("hash://"))
    store = rankstore.torch.Store(handle)
    loader = rankstore.torch.ResumableLoader(range(3), store, "t", rank=0, world_size=1)
    own = {"add": {"value": NUMBER}, "multi_set": {"keys": KEYS, "values": KEYS}}
    subjects = methods(store, **own) + methods(loader)
    subjects.append(subject(rankstore.torch.ResumableLoader))
    for url in "hash://", handle:
        subjects.append(subject(rankstore.torch.Store, url=(url, [None, b"hash://", foreign])))
    assert complaints(subjects, {"store": (handle, ["hash://", foreign])}) == []
