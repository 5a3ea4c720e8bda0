"""`torchrun --rdzv-backend rankstore`: torchrun's own rendezvous, on any shared backend."""

import os
import uuid
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousHandler,
    RendezvousParameters,
    dynamic_rendezvous,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from ._store import Store
from ._urls import Url

_DEFAULT_RUN_ID = "none"
_UNNAMED_RUNS = "torchrun/unnamed-runs"


class _Backend(C10dRendezvousBackend):
    @property
    def name(self) -> str:
        return "rankstore"


class _Handler(RendezvousHandler):
    """torchrun's dynamic handler, which also gives each attempt's workers a URL."""

    def __init__(self, inner: RendezvousHandler, url: Url) -> None:
        self._inner = inner
        self._url = url

    def next_rendezvous(self) -> Any:
        joined = self._inner.next_rendezvous()
        # Not the restart count, which each agent keeps for itself. This store is the round's own.
        attempt = joined.store.compare_set("rankstore/attempt", "", uuid.uuid4().hex[:12]).decode()
        url = Url.parse(str(self._url))
        for option in ("serve", "bind", "linger", "rank", "world_size", "wait_for_workers"):
            url.pop(option)
        url.set("prefix", "/".join(filter(None, [url.get("prefix"), self.get_run_id(), attempt])))
        # Workers inherit the agent's environment.
        os.environ["RANKSTORE_URL"] = str(url)
        return joined

    def get_backend(self) -> str:
        return "rankstore"

    def get_run_id(self) -> str:
        return str(self._inner.get_run_id())

    def is_closed(self) -> bool:
        return bool(self._inner.is_closed())

    def set_closed(self) -> None:
        self._inner.set_closed()

    def num_nodes_waiting(self) -> int:
        return int(self._inner.num_nodes_waiting())

    def shutdown(self) -> bool:
        return bool(self._inner.shutdown())


def _endpoint(parameters: RendezvousParameters) -> Url:
    text = parameters.endpoint.strip()
    if not text or Url.parse(text).scheme == "env":
        text = os.environ.get("RANKSTORE_URL", "")
    url = Url.parse(text)
    if not url.location.startswith("/") or ":" not in text or url.scheme in ("env", "hash"):
        raise ValueError(
            "--rdzv-endpoint, or else RANKSTORE_URL, must be the URL of a store that processes can "
            "share, such as tcp://HOST:PORT or redis://HOST"
        )
    if parameters.get_as_bool("is_host") and url.scheme == "tcp":
        url.set("serve", "true")
    return url


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    url = _endpoint(parameters)
    store = Store(str(url))
    if url.scheme == "tcp":
        # With the real port, if that was 0.
        url.location = Url.parse(store.handle.url).location
    # The agent's TCPStore would outlast a restart, and give the new workers dead peers' addresses.
    # This way, worker 0 hosts a new one for each attempt.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def handler_on(store: dist.Store) -> RendezvousHandler:
        backend = _Backend(store, parameters.run_id)
        return _Handler(dynamic_rendezvous.create_handler(store, backend, parameters), url)

    if parameters.run_id != _DEFAULT_RUN_ID:
        handler = handler_on(store)
        if handler.is_closed():
            raise RendezvousClosedError(
                f"the job {parameters.run_id!r} has ended; give each job a new --rdzv-id"
            )
        return handler
    # Jobs without an id take turns, each under the next number.
    run = store.compare_set(_UNNAMED_RUNS, "", "0")
    while (handler := handler_on(dist.PrefixStore(f"torchrun/{int(run)}", store))).is_closed():
        run = store.compare_set(_UNNAMED_RUNS, run, str(int(run) + 1))
    return handler
