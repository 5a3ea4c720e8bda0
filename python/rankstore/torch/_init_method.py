import os
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

import rankstore
from rankstore import _native

from ._store import Store, translated
from ._urls import PREFIX, Url

# A process that hosts a store and makes a second process group must not bind its port again.
_handles: dict[tuple[object, ...], rankstore.Store] = {}


def register() -> None:
    for scheme in _native.schemes():
        dist.register_rendezvous_handler(PREFIX + scheme, _rendezvous)


def _number(url: Url, name: str) -> int:
    text = url.pop(name)
    # PyTorch writes -1 for a world size that was not given.
    if text in (None, "-1"):
        text = os.environ.get(name.upper())
    if text is None or not text.strip().isdecimal():
        raise ValueError(f"pass {name}= as a whole number, or set {name.upper()}; it is {text!r}")
    return int(text)


def _is_agents_store(url: Url) -> bool:
    port = os.environ.get("MASTER_PORT")
    is_hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_hosted and url.scheme == "tcp" and url.location.rstrip("/").endswith(f":{port}")


def _rendezvous(
    text: str, timeout: timedelta | None = None, **_: object
) -> Iterator[tuple[object, int, int]]:
    url = Url.parse(text)
    rank, world_size = _number(url, "rank"), _number(url, "world_size")
    # RANKSTORE_URL is taken as it is written: a rank of 0 would make this process host it.
    if url.scheme != "env" or not os.environ.get("RANKSTORE_URL", "").strip():
        url.set("rank", rank)
        url.set("world_size", world_size)
    if _is_agents_store(url) and url.get("serve") is None:
        url.set("serve", "false")
    if url.get("timeout") is not None:
        timeout = None

    environment = map(os.environ.get, ("RANKSTORE_URL", "MASTER_ADDR", "MASTER_PORT"))
    key = (os.getpid(), str(url), *environment)
    if key not in _handles:
        _handles[key] = translated(rankstore.open, str(url), timeout)
    store = Store(_handles[key], timeout)
    # PyTorch's keys carry no job id, so without this a rerun would read dead peers' addresses.
    group = translated(rankstore.Group, store.handle, "torch", rank, world_size, timeout)
    yield dist.PrefixStore(f"torch/{group.id}", store), rank, world_size
