from datetime import timedelta

from rankstore import _native
from rankstore._errors import wrong_type

from ._bridge import Closing, awaited, result_of

Timeout = float | timedelta
Value = str | bytes | bytearray | memoryview


async def open(url: str, timeout: Timeout | None = None) -> "Store":
    """Opens the store at `url`. `timeout` replaces the URL's, and `math.inf` means none."""
    return Store(await result_of(_native.open_async(url, timeout)))


class Lease(Closing[_native.Lease]):
    """As `rankstore.Lease`."""

    @property
    def token(self) -> int:
        return self._inner.token

    lost = awaited(_native.Lease.lost)
    release = awaited(_native.Lease.release)


class Store(Closing[_native.Store]):
    """As `rankstore.Store`. Tasks share it, also those of several event loops."""

    @property
    def url(self) -> str:
        return self._inner.url

    @property
    def timeout(self) -> float:
        return self._inner.timeout

    @property
    def capabilities(self) -> frozenset[str]:
        return self._inner.capabilities

    set = awaited(_native.Store.set)
    get = awaited(_native.Store.get)
    try_get = awaited(_native.Store.try_get)
    add = awaited(_native.Store.add)
    compare_set = awaited(_native.Store.compare_set)
    check = awaited(_native.Store.check)
    wait = awaited(_native.Store.wait)
    multi_get = awaited(_native.Store.multi_get)
    multi_set = awaited(_native.Store.multi_set)
    num_keys = awaited(_native.Store.num_keys)
    delete_key = awaited(_native.Store.delete_key)
    delete_prefix = awaited(_native.Store.delete_prefix)
    list_keys = awaited(_native.Store.list_keys)
    append = awaited(_native.Store.append)
    queue_push = awaited(_native.Store.queue_push)
    queue_pop = awaited(_native.Store.queue_pop)
    queue_try_pop = awaited(_native.Store.queue_try_pop)
    queue_len = awaited(_native.Store.queue_len)
    leases = awaited(_native.Store.leases)
    leases_changed = awaited(_native.Store.leases_changed)
    close = awaited(_native.Store.close)

    async def acquire_lease(self, name: str | bytes, value: Value, ttl: Timeout) -> Lease | None:
        lease = await result_of(self._inner.acquire_lease(name, value, ttl))
        return None if lease is None else Lease(lease)


def unwrapped(store: Store) -> _native.Store:
    if not isinstance(store, Store):
        raise wrong_type("store must come from `await rankstore.asyncio.open(url)`", store)
    return store._inner
