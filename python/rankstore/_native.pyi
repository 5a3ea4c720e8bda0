from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeAlias, final

__all__ = [
    "VERSION",
    "FanIn",
    "Group",
    "Ledger",
    "RoundResult",
    "Store",
    "close_all",
    "open",
    "run_command",
    "schemes",
]

VERSION: str

_Key: TypeAlias = str | bytes
_Value: TypeAlias = str | bytes | bytearray | memoryview
_Pairs: TypeAlias = Mapping[str, _Value] | Mapping[bytes, _Value] | Iterable[tuple[_Key, _Value]]
_Timeout: TypeAlias = float | timedelta

def open(url: str, timeout: _Timeout | None = None) -> Store:
    """Opens the store at `url`. `timeout` replaces the URL's, and `math.inf` means none."""

@final
class Store:
    """A handle that threads share. A timeout of `None` means the handle's."""

    @property
    def url(self) -> str:
        """Without its password."""
    @property
    def timeout(self) -> float:
        """The default deadline, in seconds."""
    @property
    def capabilities(self) -> frozenset[str]:
        """Those of KeyCounting, KeyDeletion, KeyListing, Appending and Queues that it has."""
    def set(self, key: _Key, value: _Value) -> None: ...
    def get(self, key: _Key, timeout: _Timeout | None = None) -> bytes:
        """Waits for the key."""
    def try_get(self, key: _Key) -> bytes | None: ...
    def add(self, key: _Key, delta: int) -> int:
        """Gives the sum. A missing key counts as 0."""
    def compare_set(self, key: _Key, expected: _Value, desired: _Value) -> bytes | None:
        """Gives the value afterwards. An empty `expected` also matches a missing key."""
    def check(self, keys: Iterable[_Key]) -> bool: ...
    def wait(self, keys: Iterable[_Key], timeout: _Timeout | None = None) -> None: ...
    def multi_get(self, keys: Iterable[_Key], timeout: _Timeout | None = None) -> list[bytes]: ...
    def multi_set(self, pairs: _Pairs) -> None: ...
    def num_keys(self) -> int: ...
    def delete_key(self, key: _Key) -> bool:
        """Gives whether it existed."""
    def list_keys(self, prefix: _Key | None = None) -> list[str]: ...
    def append(self, key: _Key, value: _Value) -> None: ...
    def queue_push(self, queue: _Key, item: _Value) -> None: ...
    def queue_pop(self, queue: _Key, timeout: _Timeout | None = None) -> bytes: ...
    def queue_pop_for(self, queue: _Key, timeout: _Timeout) -> bytes: ...
    def queue_try_pop(self, queue: _Key) -> bytes | None: ...
    def queue_len(self, queue: _Key) -> int: ...
    def close(self) -> None:
        """A handle that hosts the server waits here for its peers to leave."""
    def __enter__(self) -> Store: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        _value: BaseException | None,
        _traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Group:
    """Waits until all ranks have joined. They then make the same calls, in the same order."""

    def __new__(
        cls,
        store: Store,
        name: str,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: _Timeout | None = None,
    ) -> Group:
        """`rank` and `world_size` default to those in the environment."""
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def id(self) -> str:
        """The same on all ranks, and new at each join."""
    def set_timeout(self, timeout: _Timeout) -> None: ...
    def barrier(self) -> None: ...
    def broadcast(self, value: _Value | None = None, root: int = 0) -> bytes: ...
    def gather(self, value: _Value, root: int = 0) -> list[bytes] | None: ...
    def all_gather(self, value: _Value) -> list[bytes]: ...

@final
class RoundResult:
    @property
    def value(self) -> bytes: ...
    @property
    def senders(self) -> list[str]:
        """Those whose values counted."""

@final
class FanIn:
    """Rounds in which one server waits for `fan_in` distinct senders, and publishes a result."""

    def __new__(
        cls,
        store: Store,
        name: str,
        fan_in: int,
        timeout: _Timeout | None = None,
        rounds_kept: int | None = None,
    ) -> FanIn: ...
    def set_fan_in(self, fan_in: int) -> None: ...
    def send(self, round: int, sender: str, values: _Pairs) -> bool:
        """Gives False if the round was missed."""
    def recv(self, round: int) -> RoundResult: ...
    def serve(
        self, round: int, combine: Callable[[dict[str, dict[str, bytes]]], _Value]
    ) -> RoundResult:
        """`combine` gets, by sender, the values by name."""

@final
class Ledger:
    """Hands out the indices below `items` to workers, who finish them in any order."""

    @staticmethod
    def start(store: Store, name: str, items: int) -> Ledger: ...
    @staticmethod
    def resume(store: Store, name: str, checkpoint: dict[str, Any]) -> Ledger: ...
    @staticmethod
    def join(store: Store, name: str) -> Ledger: ...
    @property
    def items(self) -> int: ...
    def claim(self, count: int = 1) -> list[int]:
        """Gives none once all are handed out."""
    def finish(self, items: Iterable[int]) -> None: ...
    def checkpoint(self) -> dict[str, Any]:
        """Plain numbers and lists, for `torch.save` or JSON."""

def close_all(is_dying: bool) -> None: ...
def run_command(arguments: list[str]) -> int: ...
def schemes() -> list[str]: ...
