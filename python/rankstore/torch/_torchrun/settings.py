"""What the command line asks for, which may be all that `--rdzv-backend c10d` takes."""

import inspect
import logging
import math
import os
import socket
import tempfile
from dataclasses import dataclass
from urllib.parse import quote

from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.utils import (
    _matches_machine_hostname,
    parse_rendezvous_endpoint,
)

from rankstore import _native
from rankstore._native import Url

from .._urls import from_pytorch
from .worker_server import is_hosted_by_agent

log = logging.getLogger("rankstore.torchrun")

_C10D_PORT = 29400
# These keys tune parts of c10d's rendezvous that ours lacks. torchrun itself adds `timeout`.
_WITHOUT_EFFECT = {"heartbeat_timeout", "cas_backoff_max_seconds", "use_libuv", "timeout"}
_TLS_KEYS = {"ca_cert", "cacert", "ca", "ssl_cert", "cert", "ssl_cert_key", "key", "tls"}


class _Conf:
    """`--rdzv-conf`, which remembers what has been read."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        given = parameters.config.items()
        self.unread = {key.strip().lower(): str(value).strip() for key, value in given}

    def seconds(self, key: str) -> float | None:
        if (text := self.unread.pop(key, None)) is None:
            return None
        try:
            return _native.seconds(text)
        except ValueError as error:
            raise ValueError(f"--rdzv-conf {key}={text}: {error}") from None

    def switch(self, key: str) -> bool | None:
        text = self.unread.pop(key, None)
        alone = RendezvousParameters("rankstore", "", "", 1, 1, **{key: text})
        return None if text is None else bool(alone.get_as_bool(key))

    def finish(self) -> None:
        if self.unread.get("protocol", "").lower() == "https" or _TLS_KEYS & self.unread.keys():
            raise ValueError(
                "--rdzv-conf takes no TLS settings here. Put them in the endpoint: "
                "--rdzv-endpoint 'etcd://HOST:PORT?ca=CA.pem&cert=CERT.pem&key=KEY.pem'"
            )
        for key in self.unread.keys() - _WITHOUT_EFFECT:
            log.warning("--rdzv-conf %s is unknown to rankstore, and has no effect", key)


def _either(given: float | None, default: float) -> float:
    return default if given is None else given


def _ttl(conf: _Conf) -> float:
    ttl, interval = conf.seconds("ttl"), conf.seconds("keep_alive_interval")
    attempts = conf.seconds("keep_alive_max_attempt")
    if interval is None and attempts is None:
        return _either(ttl, 10)
    if ttl is not None:
        log.warning("--rdzv-conf has ttl, so its keep_alive settings have no effect")
    return _either(ttl, _either(interval, 5) * _either(attempts, 3))


def _endpoint(text: str, conf: _Conf) -> tuple[Url, bool]:
    """Gives the store's URL, and whether to host the store if its port is free."""
    is_host, store_type = conf.switch("is_host"), conf.unread.pop("store_type", "tcp").lower()
    if store_type not in ("tcp", "file"):
        raise ValueError(f"--rdzv-conf store_type={store_type}: write tcp or file, or give a URL")
    if not text or text.lower().startswith("env://"):
        text = os.environ.get("RANKSTORE_URL", "").strip() or text
    if ":/" in text:
        url = from_pytorch(text)
    elif store_type == "file":
        path = text or os.path.join(tempfile.mkdtemp(), "store")
        url = Url("file://" + quote(os.path.abspath(path)))
    else:
        host, port = parse_rendezvous_endpoint(text, _C10D_PORT)
        url = Url(f"tcp://{bracketed(host)}:{port}")
        if is_host is None:
            return url, _matches_machine_hostname(host)
    if url.scheme in ("env", "hash"):
        raise ValueError(
            "--rdzv-endpoint, or else RANKSTORE_URL, must be HOST:PORT or the URL of a store that "
            "processes can share, such as tcp://HOST:PORT or redis://HOST"
        )
    if is_host and url.scheme == "tcp":
        url = url.with_options(serve="true")
    elif is_host:
        log.warning("--rdzv-conf is_host has no effect on a %s:// store", url.scheme)
    return url, False


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def _max_restarts() -> float:
    """torchrun gives `--max-restarts` to its agent alone, so this reads it from the caller."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "launch_agent":
        frame = frame.f_back
    return getattr(frame and frame.f_locals.get("config"), "max_restarts", math.inf)


@dataclass
class Settings:
    run_id: str
    min_nodes: int
    max_nodes: int
    url: Url
    hosts_if_free: bool
    local_addr: str | None
    ttl: float
    join_timeout: float
    last_call_timeout: float
    close_timeout: float
    read_timeout: float | None
    rejoin: float | None
    has_relay: bool
    max_restarts: float

    @classmethod
    def read(cls, parameters: RendezvousParameters) -> "Settings":
        conf = _Conf(parameters)
        url, hosts_if_free = _endpoint(parameters.endpoint.strip(), conf)
        settings = cls(
            run_id=parameters.run_id,
            min_nodes=parameters.min_nodes,
            max_nodes=parameters.max_nodes,
            url=url,
            hosts_if_free=hosts_if_free,
            local_addr=parameters.local_addr,
            ttl=_ttl(conf),
            join_timeout=_either(conf.seconds("join_timeout"), 600),
            last_call_timeout=_either(conf.seconds("last_call_timeout"), 30),
            close_timeout=_either(conf.seconds("close_timeout"), 30),
            read_timeout=conf.seconds("read_timeout"),
            rejoin=conf.seconds("rejoin"),
            has_relay=bool(conf.switch("relay")),
            max_restarts=_max_restarts(),
        )
        conf.finish()
        if settings.has_relay and not is_hosted_by_agent():
            raise ValueError(
                "--rdzv-conf relay=1 needs the agent to host the workers' store, so unset "
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE and any pre-shared TLS key"
            )
        return settings

    @property
    def label(self) -> str:
        return self.local_addr or socket.gethostname()
