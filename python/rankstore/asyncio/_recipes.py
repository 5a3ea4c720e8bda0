import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from rankstore import RoundResult, _native
from rankstore._errors import wrong_type

from ._bridge import Closing, Wrapper, awaited, result_of
from ._store import Store, Timeout, Value, unwrapped


class Group:
    """As `rankstore.Group`. `await Group(...)` waits until all ranks have joined."""

    def __init__(
        self,
        store: Store,
        name: str,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: Timeout | None = None,
    ) -> None:
        self._arguments = (unwrapped(store), name, rank, world_size, timeout)
        self._joined: _native.Group | None = None

    def __await__(self) -> Generator[Any, None, "Group"]:
        if self._joined is None:
            self._joined = yield from result_of(_native.join_group(*self._arguments)).__await__()
        return self

    @property
    def _inner(self) -> _native.Group:
        if self._joined is None:
            raise RuntimeError("this group has not been joined; write `await Group(...)`")
        return self._joined

    @property
    def rank(self) -> int:
        return self._inner.rank

    @property
    def world_size(self) -> int:
        return self._inner.world_size

    @property
    def id(self) -> str:
        return self._inner.id

    def set_timeout(self, timeout: Timeout) -> None:
        self._inner.set_timeout(timeout)

    barrier = awaited(_native.Group.barrier)
    broadcast = awaited(_native.Group.broadcast)
    gather = awaited(_native.Group.gather)
    all_gather = awaited(_native.Group.all_gather)
    close = awaited(_native.Group.close)


class Generation(Wrapper[_native.Generation]):
    """As `rankstore.Generation`."""

    def __init__(self, inner: _native.Generation) -> None:
        super().__init__(inner)
        self._store = Store(inner.store)

    @property
    def number(self) -> int:
        return self._inner.number

    @property
    def rank(self) -> int:
        return self._inner.rank

    @property
    def size(self) -> int:
        return self._inner.size

    @property
    def store(self) -> Store:
        return self._store

    @property
    def waiting(self) -> int:
        return self._inner.waiting

    members = awaited(_native.Generation.members)
    wait_ended = awaited(_native.Generation.wait_ended)
    abort = awaited(_native.Generation.abort)


class Membership(Closing[_native.Membership]):
    """As `rankstore.Membership`."""

    def __init__(
        self,
        store: Store,
        name: str,
        min_size: int,
        max_size: int | None = None,
        *,
        ttl: Timeout | None = None,
        label: str | None = None,
        settle: Timeout | None = None,
        rejoin: Timeout | None = None,
        rank: int | None = None,
        timeout: Timeout | None = None,
    ) -> None:
        self._inner = _native.Membership(
            unwrapped(store),
            name,
            min_size,
            max_size,
            ttl=ttl,
            label=label,
            settle=settle,
            rejoin=rejoin,
            rank=rank,
            timeout=timeout,
        )

    async def join(self) -> Generation:
        return Generation(await result_of(self._inner.join()))

    leave = awaited(_native.Membership.leave)


class FanIn(Wrapper[_native.FanIn]):
    """As `rankstore.FanIn`."""

    def __init__(
        self,
        store: Store,
        name: str,
        fan_in: int,
        timeout: Timeout | None = None,
        rounds_kept: int | None = None,
    ) -> None:
        self._inner = _native.FanIn(unwrapped(store), name, fan_in, timeout, rounds_kept)

    set_fan_in = awaited(_native.FanIn.set_fan_in)
    open_round = awaited(_native.FanIn.open_round)
    send = awaited(_native.FanIn.send)
    recv = awaited(_native.FanIn.recv)

    async def serve(
        self,
        round: int,
        combine: Callable[[dict[str, dict[str, bytes]]], Value | Awaitable[Value]],
    ) -> RoundResult:
        """`combine` gets, by sender, the values by name. It may be a coroutine function."""
        collected = await result_of(_native.collect_round(self._inner, round))
        if isinstance(collected, RoundResult):
            return collected
        if not callable(combine):
            raise wrong_type("combine must be a function", combine)
        value = combine(collected.values)
        if inspect.isawaitable(value):
            value = await value
        return await result_of(collected.publish(value))


class Ledger(Closing[_native.Ledger]):
    """As `rankstore.Ledger`."""

    @staticmethod
    async def start(store: Store, name: str, items: int, *, ttl: Timeout | None = None) -> "Ledger":
        return Ledger(await result_of(_native.Ledger.start(unwrapped(store), name, items, ttl=ttl)))

    @staticmethod
    async def resume(
        store: Store, name: str, checkpoint: dict[str, Any], *, ttl: Timeout | None = None
    ) -> "Ledger":
        resuming = _native.Ledger.resume(unwrapped(store), name, checkpoint, ttl=ttl)
        return Ledger(await result_of(resuming))

    @staticmethod
    async def join(store: Store, name: str) -> "Ledger":
        return Ledger(await result_of(_native.Ledger.join(unwrapped(store), name)))

    @property
    def items(self) -> int:
        return self._inner.items

    claim = awaited(_native.Ledger.claim)
    finish = awaited(_native.Ledger.finish)
    release = awaited(_native.Ledger.release)
    close = awaited(_native.Ledger.close)
    checkpoint = awaited(_native.Ledger.checkpoint)
