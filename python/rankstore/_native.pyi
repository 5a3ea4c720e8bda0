from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeAlias, final

from ._errors import StoreError

__all__ = [
    "VERSION",
    "Attempt",
    "Call",
    "Collected",
    "FanIn",
    "Generation",
    "Group",
    "Job",
    "JobStatus",
    "Lease",
    "Leases",
    "Ledger",
    "Membership",
    "Probes",
    "RoundResult",
    "Server",
    "Store",
    "Url",
    "Verdicts",
    "Wakeups",
    "check_names",
    "collect_round",
    "hosted_port",
    "interfaces",
    "join_group",
    "leave",
    "open",
    "open_as",
    "open_async",
    "peek",
    "place",
    "prefixed",
    "run_command",
    "schemes",
    "seconds",
    "timeout_seconds",
    "unpickle_store",
    "wait_names",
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
    """A handle that threads share. A timeout of `None` means the handle's.

    Its pickle holds its URL, with any password, and opens that as a visitor.
    """

    @property
    def url(self) -> str:
        """The URL, without its password."""
    @property
    def timeout(self) -> float:
        """The default deadline, in seconds."""
    @property
    def capabilities(self) -> frozenset[str]:
        """The names of the store's capabilities, such as Queues and PrefixDeletion."""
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
        """Gives whether the key existed."""
    def delete_prefix(self, prefix: _Key) -> int:
        """Deletes the keys and queues whose names start with `prefix`, and counts the keys."""
    def list_keys(self, prefix: _Key | None = None) -> list[str]: ...
    def append(self, key: _Key, value: _Value) -> None: ...
    def queue_push(self, queue: _Key, item: _Value) -> None: ...
    def queue_pop(self, queue: _Key, timeout: _Timeout | None = None) -> bytes: ...
    def queue_try_pop(self, queue: _Key) -> bytes | None: ...
    def queue_len(self, queue: _Key) -> int: ...
    def acquire_lease(self, name: _Key, value: _Value, ttl: _Timeout) -> Lease | None:
        """Gives None while the name has a holder."""
    def leases(self, prefix: _Key = "") -> Leases: ...
    def leases_changed(self, seen: Leases, timeout: _Timeout | None = None) -> Leases:
        """Waits until the leases under the prefix of `seen` differ from it."""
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
class Lease:
    """A lease is renewed in the background, kept or not, until released or its store closes."""

    @property
    def token(self) -> int:
        """A number higher than that of every earlier holder of the name."""
    def lost(self, timeout: _Timeout | None = None) -> bool:
        """Waits until the lease ends, or gives False after `timeout`. `None` means no deadline."""
    def release(self) -> None: ...
    def __enter__(self) -> Lease: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        _value: BaseException | None,
        _traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Leases(Mapping[str, bytes]):
    """The value of each lease that was held under a prefix, sorted by name."""

    def __getitem__(self, name: str, /) -> bytes: ...
    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...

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
        """`rank` and `world_size` default to those of torchrun, MPI or Slurm."""
    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    @property
    def id(self) -> str:
        """An id that is the same on all ranks, and new at each join."""
    def set_timeout(self, timeout: _Timeout) -> None: ...
    def barrier(self) -> None: ...
    def broadcast(self, value: _Value | None = None, root: int = 0) -> bytes: ...
    def gather(self, value: _Value, root: int = 0) -> list[bytes] | None: ...
    def all_gather(self, value: _Value) -> list[bytes]: ...
    def close(self) -> None:
        """The last rank to close the group deletes its keys. The store stays open."""

@final
class Membership:
    """One process's part in a set that notices a death, and replaces the dead.

    The end of a `with` block leaves. After an exception, it ends the generation for all.
    """

    def __new__(
        cls,
        store: Store,
        name: str,
        min_size: int,
        max_size: int | None = None,
        *,
        ttl: _Timeout | None = None,
        label: str | None = None,
        settle: _Timeout | None = None,
        rejoin: _Timeout | None = None,
        rank: int | None = None,
        timeout: _Timeout | None = None,
    ) -> Membership: ...
    def join(self) -> Generation:
        """Waits for a generation with this member in it, and ends the one that it gave last."""
    def leave(self) -> None:
        """Finishes in good order. The generation goes on for the others."""
    def __enter__(self) -> Membership: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

@final
class Generation:
    """An agreed list of members, which lasts until one is lost, aborts it or joins again."""

    @property
    def number(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def store(self) -> Store:
        """The store starts empty, and raises `AbortedError` once the generation has ended."""
    @property
    def waiting(self) -> int:
        """How many others wait to join."""
    def members(self) -> list[str]:
        """The labels, by rank."""
    def wait_ended(self, timeout: _Timeout | None = None) -> StoreError | None:
        """Gives the cause once the generation has ended, or `None` after the timeout."""
    def abort(self, reason: str) -> None: ...

@final
class RoundResult:
    @property
    def value(self) -> bytes: ...
    @property
    def senders(self) -> list[str]:
        """The senders whose values counted."""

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
    def open_round(self) -> int:
        """The highest round that the server has begun, or the next if that has closed."""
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
    def start(store: Store, name: str, items: int, *, ttl: _Timeout | None = None) -> Ledger:
        """With a `ttl`, a silent worker's items go to the others, and can be worked on twice."""
    @staticmethod
    def resume(
        store: Store, name: str, checkpoint: dict[str, Any], *, ttl: _Timeout | None = None
    ) -> Ledger: ...
    @staticmethod
    def join(store: Store, name: str) -> Ledger: ...
    @property
    def items(self) -> int: ...
    def claim(self, count: int = 1) -> list[int]:
        """Gives no items once all are handed out. With a `ttl`, waits until all are finished."""
    def finish(self, items: Iterable[int]) -> None: ...
    def release(self, items: Iterable[int]) -> None:
        """Gives items back, to be handed out again. It needs a `ttl`."""
    def close(self) -> None:
        """With a `ttl`, gives back all that this worker holds. The store stays open."""
    def __enter__(self) -> Ledger: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...
    def checkpoint(self) -> dict[str, Any]:
        """Plain numbers and lists, for `torch.save` or JSON."""

@final
class JobStatus:
    @property
    def is_running(self) -> bool: ...
    @property
    def is_full(self) -> bool: ...
    @property
    def max_nodes(self) -> int: ...
    @property
    def is_orderly(self) -> bool: ...
    @property
    def silence(self) -> str | None: ...
    @property
    def is_closed(self) -> bool: ...
    @property
    def failure(self) -> str | None: ...
    @property
    def launch(self) -> str | None: ...
    @property
    def has_taken_part(self) -> bool: ...
    @property
    def came_late(self) -> bool: ...
    @property
    def seconds_out_of_touch(self) -> float: ...
    @property
    def is_drained(self) -> bool: ...

@final
class Verdicts:
    @property
    def last_cause(self) -> str | None: ...
    @property
    def max_restarts(self) -> int | None: ...
    @property
    def is_bad_host(self) -> bool: ...
    @property
    def store_host(self) -> str | None: ...

@final
class Attempt:
    @property
    def id(self) -> str: ...
    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def secret(self) -> str: ...
    @property
    def outer_address(self) -> str | None: ...
    @property
    def look_interval(self) -> float: ...
    def hold(self) -> str | None: ...
    def note_store_has_gone(self) -> None: ...
    def should_restart(self) -> bool: ...
    def is_deadlocked(self) -> bool: ...
    def is_superseded(self) -> bool: ...
    def have_all_finished(self) -> bool: ...
    def wait_until_all_have_stopped(self, timeout: _Timeout) -> bool: ...

@final
class Job:
    def __new__(
        cls,
        store: Store,
        membership: Membership,
        *,
        is_repeatable: bool,
        node_rank: int,
        launch: str,
        grace: _Timeout,
        memory: _Timeout,
        max_restarts: int | None,
        hosts_store: bool,
        has_guard: bool,
        stall_warning: _Timeout,
        stall_restart: _Timeout,
    ) -> Job: ...
    def join(self, timeout: _Timeout) -> Generation | None: ...
    def begin(self, generation: Generation, offer: object | None) -> Attempt: ...
    def progress(self) -> str: ...
    def status(self) -> JobStatus: ...
    def verdicts(self) -> Verdicts: ...
    def abort(self, reason: str) -> None: ...
    def report(self, ends: list[Any]) -> str | None: ...
    def store(self, prefix: str) -> Store: ...
    def set_ranks(self, first: int, last: int) -> None: ...
    def watch(
        self, probes: Probes | None, pids: dict[int, int], port: int, world_size: int
    ) -> None: ...
    def give_notice(self, reason: str) -> None: ...
    def finish(self, timeout: _Timeout) -> bool: ...
    def leave(self, reason: str, fails_job: bool) -> None: ...

@final
class Probes:
    def __new__(cls, address: str) -> Probes: ...

@final
class Server:
    @staticmethod
    def relay(upstream: str) -> Server: ...
    @staticmethod
    def for_agents(ip: str, secret: str) -> Server: ...
    @staticmethod
    def for_workers(ip: str, secret: str, allow: list[str]) -> Server: ...
    @property
    def port(self) -> int: ...
    def stop(self) -> None: ...

@final
class Url:
    """A store's URL. Its parts are decoded, and `str` gives it with its password."""

    def __new__(cls, text: str) -> Url: ...
    @property
    def scheme(self) -> str: ...
    @property
    def has_credentials(self) -> bool: ...
    @property
    def has_user(self) -> bool: ...
    @property
    def password(self) -> str | None: ...
    @property
    def authority(self) -> str:
        """What stands between the credentials and the path."""
    @property
    def path(self) -> str: ...
    @property
    def options(self) -> Mapping[str, str]: ...
    def endpoint(self) -> tuple[str, int]:
        """The first host, without brackets, and its port."""
    def bool_option(self, name: str) -> bool | None: ...
    def with_options(self, **options: str | None) -> Url:
        """`None` removes an option."""
    def with_authority(self, authority: str) -> Url: ...
    def with_password(self, password: str) -> Url: ...
    def without_credentials(self) -> Url: ...
    def without_path(self) -> Url: ...

# The objects of a store from `open_async` give a `Call` wherever they would block.
@final
class Call:
    def poll(self, wakeups: Wakeups, id: int) -> tuple[Any] | None:
        """Gives the result, or `None` after arranging for `wakeups` to give `id`."""
    def close(self) -> None: ...

@final
class Wakeups:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class Collected:
    @property
    def values(self) -> dict[str, dict[str, bytes]]: ...
    def publish(self, value: _Value) -> RoundResult: ...

def open_async(url: str, timeout: _Timeout | None) -> Store: ...
def join_group(
    store: Store, name: str, rank: int | None, world_size: int | None, timeout: _Timeout | None
) -> Group: ...
def collect_round(fan_in: FanIn, round: int) -> Collected | RoundResult: ...
def unpickle_store(
    connection: tuple[str, bool], url: str, timeout: float, capabilities: list[str]
) -> Store: ...
def run_command(arguments: list[str]) -> int: ...
def seconds(text: str) -> float: ...
def timeout_seconds(timeout: _Timeout) -> float: ...
def schemes() -> list[str]: ...
def place(rank: int | None, world_size: int | None) -> tuple[int, int]: ...
def open_as(url: Url, rank: int, world_size: int | None, timeout: _Timeout | None) -> Store: ...
def prefixed(store: Store, prefix: str) -> Store: ...
def interfaces() -> list[tuple[str, str]]: ...
def hosted_port(store: Store) -> int | None: ...
def leave(store: Store, linger: _Timeout | None) -> None: ...
def peek(store: Store, key: object) -> bytes | None: ...
def check_names(store: Store, keys: Iterable[_Key]) -> bool: ...
def wait_names(store: Store, keys: Iterable[_Key], timeout: _Timeout) -> None: ...
