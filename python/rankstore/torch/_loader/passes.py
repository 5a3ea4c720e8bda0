"""What the loader needs of its data, be that indexed or a stream."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from .fetching import Options
from .peers import Peers

# Only a loader with a sampler or a stream writes the latest. The others' states are of version 1.
STATE_VERSION = 2


@dataclass(frozen=True)
class Settings:
    name: str
    rank: int
    world_size: int
    batch_size: int | None
    drop_last: bool
    seed: int
    workers: int
    keeps_order: bool
    # Whether other processes may have this rank too, as under tensor parallelism.
    has_replicas: bool


class Pass(ABC):
    """One rank's way through an epoch, or through its resumed part."""

    epoch: int
    # All ranks count alike, because a pass that was only looked at leaves its number to the next.
    number: int
    # The batches that were yielded, but that a framework has not trained on yet.
    held: Sized = ()

    @property
    @abstractmethod
    def count(self) -> int:
        """The batches that it has yielded."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """It is equal on ranks that share out the same samples."""

    @property
    @abstractmethod
    def steps_before(self) -> int:
        """The steps that a whole epoch has more than this pass."""

    @property
    @abstractmethod
    def is_at_end(self) -> bool:
        """Whether no batch is left. A stream knows that only once it has given one."""

    @abstractmethod
    def fork(self) -> "Pass":
        """A copy for a new loop, in which the held batches are unfinished."""

    @abstractmethod
    def following(self, number: int) -> "Pass":
        """That of the next epoch, once this one has run to its end."""

    @abstractmethod
    def batches(self, options: Options) -> Iterator[Any]:
        """Counts each batch as finished before it yields it."""

    @abstractmethod
    def report(self) -> None:
        """Tells the other ranks what they need to know of its progress."""

    @abstractmethod
    def pause(self) -> None:
        """Its loop has been left, and this rank may exit before another saves."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What is left once each rank has trained on as many batches as this one has."""


class Source(ABC):
    """Neither a source nor a pass may hold the loader: in a cycle, workers take seconds to stop."""

    settings: Settings
    peers: Peers

    @abstractmethod
    def steps(self) -> int:
        """Those of a whole epoch. It is a `TypeError` if the data has no length."""

    @abstractmethod
    def start(self, number: int, epoch: int) -> Pass: ...

    @abstractmethod
    def resume(self, number: int, epoch: int, state: Mapping[str, Any]) -> Pass:
        """Raises `KeyError`, `TypeError` or `ValueError` for a state that does not fit."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def has_length(thing: Any) -> bool:
    """A wrapper may have `__len__` though what it wraps has none."""
    try:
        len(thing)
    except (TypeError, NotImplementedError):
        return False
    return True
