"""What a handler needs under an agent that is not ours, which tells it nothing."""

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import rankstore

from .._store import Store, _Text
from .settings import log

_EXIT_BARRIER = "torchelastic/agent/terminal_state"


@functools.cache
def warn_once() -> None:
    log.warning(
        "this launcher's agent is not one that rankstore knows, so rankstore is only its "
        "rendezvous: workers of a node that is cut off are not paused, a signal gives other "
        "nodes no time to save, jobs without an --rdzv-id are not told apart, each node counts "
        "its own restarts, a failure is not traced to its worker, no stall is noticed, and workers "
        "outlive an agent that is killed"
    )


class BarrierWatch(Store):
    """The agent enters its exit barrier only once its workers have succeeded."""

    def __init__(self, store: rankstore.Store, on_success: Callable[[], object]) -> None:
        super().__init__(store)
        self._on_success = on_success

    def add(self, key: _Text, value: int) -> int:
        if isinstance(key, str) and key.startswith(_EXIT_BARRIER):
            # The job knows who has finished, and deletes this store when all have.
            self._on_success()
            return 0
        return super().add(key, value)

    def wait(self, keys: Sequence[_Text], timeout: timedelta | None = None) -> None:
        if not any(isinstance(key, str) and key.startswith(_EXIT_BARRIER) for key in keys):
            super().wait(keys, timeout)


class Environment:
    """Variables that workers inherit from this process, until they are taken back."""

    def __init__(self) -> None:
        self._before: dict[str, str | None] = {}

    def update(self, variables: dict[str, str]) -> None:
        self._before = {name: os.environ.get(name) for name in variables} | self._before
        os.environ.update(variables)

    def restore(self) -> None:
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
