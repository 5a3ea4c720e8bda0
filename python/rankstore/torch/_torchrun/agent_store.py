"""The store that torchrun's agent is given, through which it assigns ranks and then finishes."""

import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

import rankstore

from .._store import Store, _Text

_ROLE = "torchelastic/role_info/"
_RANKS = "torchelastic/assigned_ranks/"
_EXIT_BARRIER = "torchelastic/agent/terminal_state"

_Result = TypeVar("_Result")


def _is(key: _Text, kind: str) -> bool:
    return isinstance(key, str) and key.startswith(kind)


class AgentStore(Store):
    """The agent dies of any exception while it assigns ranks.

    So if a peer or the store fails just then, this answers as if all nodes were like this one.
    `has_guessed` then makes the agent restart its workers at its next look.
    """

    def __init__(
        self,
        generation: rankstore.Generation,
        on_ranks: Callable[[int, int], None],
        finish: Callable[[timedelta], bool],
    ) -> None:
        super().__init__(generation.store)
        self.has_guessed = False
        self._generation, self._on_ranks, self._finish = generation, on_ranks, finish
        self._role = b""

    def _or_guess(self, call: Callable[[], _Result], guess: _Result) -> _Result:
        try:
            return guess if self.has_guessed else call()
        except dist.DistError:
            self.has_guessed = True
            return guess

    def set(self, key: _Text, value: _Text) -> None:
        if not _is(key, _ROLE):
            return super().set(key, value)
        self._role = value.encode() if isinstance(value, str) else value
        self._or_guess(lambda: Store.set(self, key, value), None)

    def multi_get(self, keys: Sequence[_Text]) -> list[bytes]:
        if not (keys and _is(keys[0], _ROLE)):
            return super().multi_get(keys)
        return self._or_guess(lambda: Store.multi_get(self, keys), [self._role] * len(keys))

    def multi_set(self, keys: Sequence[_Text], values: Sequence[_Text]) -> None:
        if not (keys and _is(keys[0], _RANKS)):
            return super().multi_set(keys, values)
        self._or_guess(lambda: Store.multi_set(self, keys, values), None)

    def get(self, key: _Text) -> bytes:
        if not _is(key, _RANKS):
            return super().get(key)
        workers = json.loads(self._role)["local_world_size"]
        guess = [self._generation.rank * workers, self._generation.size * workers] * 2
        ranks = self._or_guess(lambda: Store.get(self, key), json.dumps(guess).encode())
        first = json.loads(ranks)[0]
        self._on_ranks(first, first + workers - 1)
        return ranks

    # The membership knows who has finished, and unlike a counter it outlasts the store's data.

    def add(self, key: _Text, value: int) -> int:
        return 0 if _is(key, _EXIT_BARRIER) else super().add(key, value)

    def wait(self, keys: Sequence[_Text], timeout: timedelta | None = None) -> None:
        if not (keys and _is(keys[0], _EXIT_BARRIER)):
            return super().wait(keys, timeout)
        if not self._finish(self.timeout if timeout is None else timeout):
            raise dist.DistStoreError("other nodes have not finished in time, or the store is away")
