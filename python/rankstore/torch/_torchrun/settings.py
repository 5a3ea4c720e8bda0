"""What the command line asks for, which may be all that `--rdzv-backend c10d` takes."""

import contextlib
import ipaddress
import logging
import math
import os
import re
import socket
import string
import tempfile
from dataclasses import dataclass, field
from urllib.parse import quote

from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from rankstore import _native
from rankstore._native import Url

from .._urls import from_pytorch
from .addresses import bracketed
from .flags import Flags

log = logging.getLogger("rankstore.torchrun")

_C10D_PORT = 29400
# These keys tune parts of c10d's rendezvous that ours lacks. torchrun itself adds `timeout`.
_WITHOUT_EFFECT = {"heartbeat_timeout", "cas_backoff_max_seconds", "use_libuv", "timeout"}
_TLS_KEYS = {"ca_cert", "cacert", "ca", "ssl_cert", "cert", "ssl_cert_key", "key", "tls"}
_PRE_SHARED_KEY = ("TORCH_TCPSTORE_TLS_PSK", "TORCH_TCPSTORE_TLS_PSK_FILE")


def has_pre_shared_key() -> bool:
    return any(os.environ.get(name) for name in _PRE_SHARED_KEY)


def is_hosted_by_agent() -> bool:
    """Whether the agent hosts the workers' store. If not, worker 0 hosts PyTorch's own server."""
    is_declined = os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    return not is_declined and not has_pre_shared_key()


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


def _stall_limits(conf: _Conf, has_probe: bool) -> tuple[float, float]:
    """`stall_warning` and `stall_restart`. `none` is infinite."""
    given = {key: conf.seconds(key) for key in ("stall_warning", "stall_restart")}
    for key, seconds in given.items():
        if seconds == 0:
            raise ValueError(f"--rdzv-conf {key}=0: give a time, or write none for never")
        if not has_probe and seconds not in (None, math.inf):
            raise ValueError(f"--rdzv-conf {key} needs the probe, which probe=0 turns off")
    warning, restart = given["stall_warning"], _either(given["stall_restart"], math.inf)
    if warning is not None and restart < warning < math.inf:
        raise ValueError("--rdzv-conf stall_restart is less than stall_warning, which never comes")
    return _either(warning, min(60, restart) if has_probe else math.inf), restart


def _node_rank(conf: _Conf, flags: Flags) -> int:
    """`rank` is the static backend's key, by which a `LaunchConfig` can give it."""
    text = conf.unread.pop("rank", str(flags.node_rank))
    if not (text.isascii() and text.isdigit() and int(text) < 2**32):
        raise ValueError(f"--node-rank {text}: give a number from 0")
    return int(text)


def _allow(conf: _Conf, flags: Flags) -> list[str]:
    """Commas part the keys of `--rdzv-conf`, so a plus parts networks."""
    given = [*flags.allow, conf.unread.pop("allow", "")]
    networks = []
    for text in re.findall(r"[^\s+,;'\"\[\]]+", " ".join(given)):
        try:
            networks.append(str(ipaddress.ip_network(text, strict=False)))
        except ValueError:
            hint = "write addresses or networks, as in allow=10.0.0.5+10.1.0.0/16"
            raise ValueError(f"--rdzv-conf allow={text}: {hint}") from None
    if networks and not is_hosted_by_agent():
        log.warning("--rdzv-conf allow has no effect, since PyTorch's own server admits everyone")
    return networks


def _token(url: Url) -> str | None:
    """That of the variable, if it is the one for the endpoint."""
    token = os.environ.get("RANKSTORE_TOKEN", "").strip(string.whitespace + "\"'\ufeff")
    if token and url.scheme != "tcp":
        log.warning("RANKSTORE_TOKEN does not close a %s:// store", url.scheme)
    return token if token and url.scheme == "tcp" and not url.has_credentials else None


def _is_ipv6(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(text).version == 6
    return False


def _host_and_port(text: str) -> Url:
    # torchrun's parser would quote the token in its error.
    if "@" in text:
        raise ValueError("--rdzv-endpoint HOST:PORT takes no token; set RANKSTORE_TOKEN instead")
    # torchrun's parser would take the end of a bare IPv6 address for a port.
    if _is_ipv6(text) and not _is_ipv6(text.rpartition(":")[0]):
        text = f"[{text}]"
    host, port = parse_rendezvous_endpoint(text, _C10D_PORT)
    return Url(f"tcp://{bracketed(host)}:{port}")


def _endpoint(text: str, conf: _Conf, min_nodes: int) -> tuple[Url, bool]:
    """Gives the store's URL, and whether it was given as a bare `HOST:PORT`."""
    store_type = conf.unread.pop("store_type", "tcp").lower()
    if store_type not in ("tcp", "file"):
        raise ValueError(f"--rdzv-conf store_type={store_type}: write tcp or file, or give a URL")
    if ":/" in text:
        url = from_pytorch(text)
    elif store_type == "file":
        if not text and min_nodes > 1:
            raise ValueError("store_type=file needs a path that all nodes share as --rdzv-endpoint")
        path = text or os.path.join(tempfile.mkdtemp(), "store")
        url = Url("file://" + quote(os.path.abspath(path)))
    else:
        url = _host_and_port(text)
    if url.scheme in ("env", "hash"):
        raise ValueError(
            "--rdzv-endpoint, or else RANKSTORE_URL, must be HOST:PORT or the URL of a store that "
            "processes can share, such as tcp://HOST:PORT or redis://HOST"
        )
    if url.scheme == "tcp" and url.authority.endswith(":0") and min_nodes > 1:
        raise ValueError(
            f"--nnodes is at least {min_nodes}, but no other node can find a port that is picked "
            "here, as with port 0 or --standalone; give all nodes --rdzv-endpoint HOST:29400"
        )
    return url, ":/" not in text and store_type == "tcp"


@dataclass
class Settings:
    run_id: str
    min_nodes: int
    max_nodes: int
    url: Url
    token: str | None = field(repr=False)
    # The networks that the attempt's server admits, beside the job's machines.
    allow: list[str]
    # Whether the endpoint is a `HOST:PORT`, which the agent on that machine hosts if it can.
    is_bare: bool
    is_host: bool | None
    # Whether the endpoint is a static line's master, which is node 0 whatever its address.
    is_static: bool
    node_rank: int
    local_addr: str | None
    ttl: float
    join_timeout: float
    last_call_timeout: float
    close_timeout: float
    read_timeout: float | None
    rejoin: float | None
    has_relay: bool
    has_probe: bool
    has_standby: bool
    stall_warning: float
    stall_restart: float

    @classmethod
    def read(cls, parameters: RendezvousParameters, flags: Flags) -> "Settings":
        conf, text, is_static = _Conf(parameters), parameters.endpoint.strip(), flags.is_static
        if not text or text.lower().startswith("env://"):
            text = os.environ.get("RANKSTORE_URL", "").strip() or text
        if not text and flags.master and conf.unread.get("store_type", "tcp").lower() == "tcp":
            text, is_static = flags.master, True
        url, is_bare = _endpoint(text, conf, parameters.min_nodes)
        is_host = conf.switch("is_host")
        if is_host and url.scheme != "tcp":
            log.warning("--rdzv-conf is_host has no effect on a %s:// store", url.scheme)
        elif is_host and not is_bare:
            url = url.with_options(serve="true")
        # Only the static backend reads `timeout`, which torchrun always gives.
        timeout = conf.seconds("timeout") if is_static and is_bare else None
        has_probe = conf.switch("probe") is not False
        stall_warning, stall_restart = _stall_limits(conf, has_probe)
        settings = cls(
            run_id=parameters.run_id,
            min_nodes=parameters.min_nodes,
            max_nodes=parameters.max_nodes,
            url=url,
            token=_token(url),
            allow=_allow(conf, flags),
            is_bare=is_bare,
            is_host=is_host,
            is_static=is_static and is_bare,
            node_rank=_node_rank(conf, flags),
            local_addr=(parameters.local_addr or "").strip().strip("[]") or None,
            ttl=_ttl(conf),
            join_timeout=_either(conf.seconds("join_timeout"), _either(timeout, 600)),
            last_call_timeout=_either(conf.seconds("last_call_timeout"), 30),
            close_timeout=_either(conf.seconds("close_timeout"), 30),
            read_timeout=conf.seconds("read_timeout") or timeout,
            rejoin=conf.seconds("rejoin"),
            has_relay=bool(conf.switch("relay")),
            has_probe=has_probe,
            has_standby=bool(conf.switch("standby")),
            stall_warning=stall_warning,
            stall_restart=stall_restart,
        )
        conf.finish()
        if settings.has_standby and not has_probe:
            raise ValueError("--rdzv-conf standby=1 needs the probe, which probe=0 turns off")
        if settings.has_relay and not is_hosted_by_agent():
            raise ValueError(
                "--rdzv-conf relay=1 needs the agent to host the workers' store, so unset "
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE and any pre-shared TLS key"
            )
        return settings

    @property
    def label(self) -> str:
        return self.local_addr or socket.gethostname()

    @property
    def endpoint_host(self) -> str | None:
        """The store's first host, if it has one."""
        first = self.url.without_credentials().authority.partition(",")[0]
        with contextlib.suppress(ValueError):
            return str(parse_rendezvous_endpoint(first, 0)[0]) if first else None
        return None
