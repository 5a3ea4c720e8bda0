import os
import re
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

import torch.distributed as dist

import rankstore
from rankstore import _native
from rankstore._native import Url

from . import _lifetime
from ._attempt import on_attempts_server
from ._port_sharing import CountedHandle
from ._runs import remove_earlier_runs
from ._store import Store, translated
from ._urls import PREFIX, from_pytorch, without_pytorch_options

_STOCK_SCHEMES = ("tcp", "env", "file")
_SERVER_OPTIONS = {"prefix", "timeout", "serve", "reconnect", "protocol"}
# The seconds for which a host that is done serves its peers. PyTorch's host does not wait at all.
_LINGER = 1.0
_LARGEST_WORLD = 1 << 24
_STORE_IS_GONE = (rankstore.ConnectionLostError, rankstore.StoreResetError, rankstore.ClosedError)

# Handles that hold no rank's port stay open, and serve the next process group too.
_handles: dict[tuple[object, ...], rankstore.Store] = {}
_has_joined_before = False
# The runs whose store this process may still be using, as when it has both a group and RPC.
_living_runs: set[str] = set()


def register() -> None:
    for scheme in _native.schemes():
        dist.register_rendezvous_handler(PREFIX + scheme, _rendezvous)


def _rendezvous(
    text: str, timeout: timedelta | None = None, **_: object
) -> Iterator[tuple[object, int, int]]:
    global _has_joined_before
    url = from_pytorch(text)
    rank, world_size = _place(url)
    url = url.with_options(rank=None, world_size=None)
    if url.scheme in _STOCK_SCHEMES:
        url = _without_what_pytorch_ignores(url)
    attempt_url = _on_attempts_server(url)
    url = attempt_url or url
    if _is_agents_store(url) and "serve" not in url.options:
        url = url.with_options(serve="false")
    if "timeout" in url.options:
        timeout = None

    join = partial(_join, url, rank, world_size, timeout)
    try:
        handle, run, release = translated(join)
    except dist.DistNetworkError as error:
        # A quick rank can reach the host of the last process group just before that stops.
        is_gone = isinstance(error.__cause__, _STORE_IS_GONE)
        if not (is_gone and _has_joined_before):
            raise
        handle, run, release = translated(join)
    _has_joined_before = True

    _living_runs.add(run)
    # A server that a rank or an agent hosts goes with the job.
    if rank == 0 and world_size is not None and not (release or attempt_url):
        remove_earlier_runs(handle, "torch/", _living_runs)

    def end() -> None:
        _living_runs.discard(run)
        if release is not None:
            release()

    # The prefix is in the handle, because NCCL keeps keys beneath all of PyTorch's PrefixStores.
    store = Store(_native.prefixed(handle, f"torch/{run}"), timeout)
    # PyTorch reaches no queue through a PrefixStore, so its waits need not look for one.
    store._sees_queues = False
    # Unlike `store`, the wrapper is collected once nobody holds it.
    wrapper = dist.PrefixStore("", store)
    # `init_process_group` drops this generator, and so this token, once it has made its group.
    _in_setup = _lifetime.watch(store, wrapper, end)
    yield wrapper, rank, -1 if world_size is None else world_size


def _join(
    url: Url, rank: int, world_size: int | None, timeout: timedelta | None
) -> tuple[rankstore.Store, str, Callable[[], None] | None]:
    """Gives the handle, an id for this run, and what releases the handle if it must not stay."""
    environment = map(os.environ.get, ("RANKSTORE_URL", "MASTER_ADDR", "MASTER_PORT"))
    key = (os.getpid(), str(url), rank, world_size, *environment)
    handle, release = _handles.get(key), None
    if handle is None:
        counted = _connect(url, lambda url: _native.open_as(url, rank, world_size, timeout))
        handle = counted.handle
        if counted.holds_port or _is_hosted_by_rank_0(Url(handle.url)):
            linger = None if "linger" in url.options else _LINGER
            release = partial(counted.release, partial(_native.leave, linger=linger))
        else:
            _handles[key] = handle
    if world_size is None:
        return handle, "dynamic", release
    try:
        # PyTorch's keys carry no job id, so without this a rerun would read dead peers' addresses.
        return handle, rankstore.Group(handle, "torch", rank, world_size, timeout).id, release
    except BaseException as error:
        if isinstance(error, _STORE_IS_GONE):
            _handles.pop(key, None)
        if release is not None:
            release()
        raise


def _connect(url: Url, open_url: Callable[[Url], rankstore.Store]) -> CountedHandle:
    while True:
        try:
            return CountedHandle.open(url, open_url, is_multi_tenant=True)
        except rankstore.BadUrlError as error:
            unknown = error.unknown_option
            if unknown is None or unknown not in url.options or not _is_stock(url):
                raise
            # An option that was meant to turn TLS on must not be dropped.
            if re.search("ssl|tls|tsl|cert", unknown):
                raise
            _warn(f"an {error}")
            url = url.with_options(**{unknown: None})


def _is_stock(url: Url) -> bool:
    """Whether PyTorch's own handlers would open the same store."""
    is_redirected = url.scheme == "env" and bool(os.environ.get("RANKSTORE_URL", "").strip())
    return url.scheme in _STOCK_SCHEMES and not is_redirected


def _place(url: Url) -> tuple[int, int | None]:
    """The rank and the world size. A group of `init_rpc` that ranks can join later has no size."""
    is_dynamic = url.options.get("world_size") == "-1" and not os.environ.get("WORLD_SIZE")
    rank, world_size = _number(url, "rank"), _number(url, "world_size")
    if is_dynamic:
        return _native.place(rank, _LARGEST_WORLD)[0], None
    return _native.place(rank, world_size)


def _number(url: Url, name: str) -> int | None:
    text = url.options.get(name)
    # PyTorch writes -1 for a world size that was not given.
    if text is None or text == "-1":
        return None
    if not text.strip().isdecimal():
        raise ValueError(f"pass {name}= as a whole number; it is {text!r}")
    return int(text)


def _without_what_pytorch_ignores(url: Url) -> Url:
    has_host = url.authority not in ("", "localhost" if url.scheme == "file" else "")
    if url.scheme == "tcp" and url.has_user:
        _warn("the user in a tcp:// URL")
    elif url.scheme != "tcp" and (url.has_credentials or has_host):
        _warn(f"the host, which is what follows the two slashes of {url.scheme}://")
        url = url.with_authority("")
    if url.scheme != "file" and url.path:
        _warn(f"the path in {url.scheme}://; for a namespace write ?prefix=NAME")
        url = url.without_path()
    token, url = url.password if url.scheme == "tcp" else None, url.without_credentials()
    # An `init_method` shares its port whatever `multi_tenant` says.
    return without_pytorch_options(url if token is None else url.with_password(token))


def _warn(what: str) -> None:
    warnings.warn(f"as PyTorch does, rankstore ignores {what}", stacklevel=2)


def _on_attempts_server(url: Url) -> Url | None:
    """A process group needs its store for each later group, and the job's may go away."""
    # Any other option is meant for the job's store.
    if url.scheme != "env" or url.options.keys() - _SERVER_OPTIONS:
        return None
    server = on_attempts_server(os.environ.get("RANKSTORE_URL", ""))
    if server is None:
        return None
    options = {**url.options, **server.options}
    if (prefix := url.options.get("prefix")) is not None:
        # An empty prefix stays empty, for `open` to refuse.
        options["prefix"] = prefix and f"{options['prefix']}/{prefix}"
    return server.with_options(**options)


def _is_agents_store(url: Url) -> bool:
    port = os.environ.get("MASTER_PORT")
    is_hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_hosted and url.scheme == "tcp" and url.authority.endswith(f":{port}")


def _is_hosted_by_rank_0(url: Url) -> bool:
    return url.scheme == "tcp" and "rank" in url.options and "serve" not in url.options
