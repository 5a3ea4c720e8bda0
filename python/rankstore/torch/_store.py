from collections.abc import Callable, Mapping, Sequence, Sized
from datetime import timedelta
from typing import ParamSpec, TypeVar

import torch.distributed as dist

import rankstore
from rankstore import _native
from rankstore._errors import wrong_type
from rankstore._native import Url

from ._port_sharing import CountedHandle
from ._urls import without_pytorch_options

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Text = str | bytes
_TEXT_TYPES = (str, bytes, bytearray, memoryview)

# PyTorch's timeouts have no value for "never".
_FOREVER = timedelta(days=36500)
_QueueEmptyError = getattr(dist, "QueueEmptyError", dist.DistStoreError)
_NETWORK_ERRORS = (
    ConnectionError,
    rankstore.AbortedError,
    rankstore.ClosedError,
    rankstore.CredentialsRefusedError,
    rankstore.StoreResetError,
)

# PyTorch's C++ does not keep a store's Python object alive, and never says when it is done with it.
_instances: list["Store"] = []


def translated(
    call: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Makes a call, and raises what PyTorch's own stores would, which is what it catches."""
    try:
        return call(*args, **kwargs)
    except rankstore.UnsupportedError as error:
        raise NotImplementedError(str(error)) from error
    except rankstore.BadUrlError:
        raise
    except rankstore.StoreError as error:
        kind = dist.DistNetworkError if isinstance(error, _NETWORK_ERRORS) else dist.DistStoreError
        raise kind(str(error)) from error


def _check_text(name: str, given: object) -> None:
    """Checks an argument that the handle knows by another name."""
    if not isinstance(given, _TEXT_TYPES):
        raise wrong_type(f"{name} must be str or bytes", given)


def _connect(text: str, timeout: float | timedelta | None) -> CountedHandle:
    """Opens a URL, which may have the options of `TCPStore` that only PyTorch needs."""
    url = Url(text)
    return CountedHandle.open(
        without_pytorch_options(url),
        lambda url: rankstore.open(str(url), timeout),
        is_multi_tenant=bool(url.bool_option("multi_tenant")),
    )


class Store(dist.Store):
    """A `torch.distributed.Store` on the backend at a URL, or on a handle that is already open."""

    # Each method must be a plain function: C++ takes a native one for not defined.

    def __init__(
        self, url: str | rankstore.Store, timeout: float | timedelta | None = None
    ) -> None:
        super().__init__()
        if not isinstance(url, str | rankstore.Store):
            expected = 'url must be a str, such as "file:///PATH", or come from rankstore.open(url)'
            raise wrong_type(expected, url)
        # Clones share this list, and the first to close empties it.
        self._opened = [translated(_connect, url, timeout)] if isinstance(url, str) else []
        self._owns_handle = isinstance(url, str)
        self._sees_queues = True
        self.handle = self._opened[0].handle if isinstance(url, str) else url
        seconds = self.handle.timeout if timeout is None else _native.timeout_seconds(timeout)
        self.set_timeout(timedelta(seconds=min(seconds, _FOREVER.total_seconds())))
        _instances.append(self)

    @property
    def host(self) -> str:
        """The server's host, as on `TCPStore`. Only `tcp://` has one."""
        return self._url("tcp").endpoint()[0]

    @property
    def port(self) -> int:
        """The server's real port, as on `TCPStore`. Only `tcp://` has one."""
        return self._url("tcp").endpoint()[1]

    @property
    def path(self) -> str:
        """The file's path, as on `FileStore`. Only `file://` has one."""
        return self._url("file").path

    def _url(self, scheme: str) -> Url:
        url = Url(self.handle.url)
        if url.scheme != scheme:
            raise AttributeError(f"only a {scheme}:// store has this attribute")
        return url

    def set(self, key: _Text, value: _Text) -> None:
        translated(self.handle.set, key, value)

    def get(self, key: _Text) -> bytes:
        return _native.peek(self.handle, key) or translated(self.handle.get, key, self.timeout)

    def add(self, key: _Text, value: int) -> int:
        if not hasattr(value, "__index__"):
            raise wrong_type("value must be an int", value)
        return translated(self.handle.add, key, value)

    def compare_set(self, key: _Text, expected_value: _Text, desired_value: _Text) -> bytes:
        _check_text("expected_value", expected_value)
        _check_text("desired_value", desired_value)
        after = translated(self.handle.compare_set, key, expected_value, desired_value)
        if after is not None:
            return after
        # For a key that is still missing, TCPStore gives back what was expected.
        return expected_value.encode() if isinstance(expected_value, str) else bytes(expected_value)

    def check(self, keys: Sequence[_Text]) -> bool:
        check = _native.check_names if self._sees_queues else rankstore.Store.check
        return translated(check, self.handle, keys)

    def wait(self, keys: Sequence[_Text], timeout: timedelta | None = None) -> None:
        wait = _native.wait_names if self._sees_queues else rankstore.Store.wait
        translated(wait, self.handle, keys, self.timeout if timeout is None else timeout)

    def multi_get(self, keys: Sequence[_Text]) -> list[bytes]:
        return translated(self.handle.multi_get, keys, self.timeout)

    def multi_set(self, keys: Sequence[_Text], values: Sequence[_Text]) -> None:
        for name, given in ("keys", keys), ("values", values):
            # Text would pass for a list of its letters.
            if isinstance(given, (*_TEXT_TYPES, Mapping)) or not isinstance(given, Sized):
                raise wrong_type(f"{name} must be a list", given)
            for text in given:
                _check_text(f"each of {name}", text)
        if len(keys) != len(values):
            raise dist.DistStoreError(f"multi_set got {len(keys)} keys and {len(values)} values")
        translated(self.handle.multi_set, zip(keys, values, strict=True))

    def append(self, key: _Text, value: _Text) -> None:
        translated(self.handle.append, key, value)

    def has_extended_api(self) -> bool:
        return "Appending" in self.handle.capabilities

    def delete_key(self, key: _Text) -> bool:
        return translated(self.handle.delete_key, key)

    def num_keys(self) -> int:
        return translated(self.handle.num_keys)

    # The names under which C++ looks for `delete_key` and `num_keys`.
    deleteKey = delete_key
    getNumKeys = num_keys

    def list_keys(self) -> list[str]:
        return translated(self.handle.list_keys)

    def queue_push(self, key: _Text, value: _Text) -> None:
        translated(self.handle.queue_push, key, value)

    def queue_pop(self, key: _Text, block: bool = True) -> bytes:
        if block not in (True, False):
            raise wrong_type("block must be True or False", block)
        if block:
            return translated(self.handle.queue_pop, key, self.timeout)
        item = translated(self.handle.queue_try_pop, key)
        if item is None:
            raise _QueueEmptyError(f"the queue {key!r} is empty")
        return item

    def queue_len(self, key: _Text) -> int:
        return translated(self.handle.queue_len, key)

    def clone(self) -> "Store":
        """A clone has its own timeout. The handle is shared, since no wait holds up another."""
        clone = Store(self.handle, self.timeout)
        clone._opened, clone._owns_handle = self._opened, self._owns_handle
        clone._sees_queues = self._sees_queues
        return clone

    def close(self) -> None:
        """Closes the handle, for its clones too. Otherwise that happens at exit."""
        if not self._owns_handle:
            translated(self.handle.close)
        elif self._opened:
            translated(self._opened.pop().release, rankstore.Store.close)

    def __reduce__(self) -> tuple[type["Store"], tuple[object, ...], dict[str, bool]]:
        return Store, (self.handle, self.timeout), {"_sees_queues": self._sees_queues}

    def __repr__(self) -> str:
        return f"<rankstore.torch.Store {self.handle.url}>"
