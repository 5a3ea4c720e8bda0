"""Tells when PyTorch is done with the store of an `init_method`.

PyTorch's C++ gives no sign, so this module follows the Python objects of the store's users.
"""

import weakref
from collections.abc import Callable

import torch.distributed as dist


class _Token:
    """An object whose end is watched."""


# The tokens of stores whose users cannot be seen. Such stores stay open until the process ends.
_kept: list[_Token] = []


def watch(store: dist.Store, wrapper: dist.Store, release: Callable[[], None]) -> object:
    """Calls `release` once `wrapper` and the process groups on `store` are gone.

    The groups are looked for when the result is dropped, so keep that until they have been made.
    """
    in_use, in_setup = _Token(), _Token()
    _when_gone(in_use, release)
    _keep_with(wrapper, in_use)
    _when_gone(in_setup, lambda: _follow_groups(store, in_use))
    return in_setup


def _follow_groups(store: dist.Store, in_use: _Token) -> None:
    # The token is kept first, so the store stays open if a later PyTorch keeps groups elsewhere.
    _kept.append(in_use)
    groups = list(dist.distributed_c10d._world.pg_map.items())
    users = [(group, wrapper) for group, (_, wrapper) in groups if _innermost(wrapper) is store]
    for group, wrapper in users:
        _keep_with(group, in_use)
        _keep_with(wrapper, in_use)
    if users:
        _kept.remove(in_use)


def _innermost(store: dist.Store) -> object:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _keep_with(owner: object, token: _Token) -> None:
    _when_gone(owner, lambda: token)


def _when_gone(watched: object, call: Callable[[], object]) -> None:
    # At exit, stores are closed by a hook that also knows whether the process has failed.
    weakref.finalize(watched, call).atexit = False
