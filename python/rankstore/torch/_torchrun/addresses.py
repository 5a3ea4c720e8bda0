"""This machine's names and addresses, as they are and not as `/etc/hosts` has them."""

import contextlib
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from rankstore import _native

Address = IPv4Address | IPv6Address

EVERY_INTERFACE = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def resolve(host: str) -> list[Address]:
    """It is empty for a name that is unknown."""
    try:
        found = socket.getaddrinfo(host, None, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError):
        return []
    return [ip_address(address[0]) for *_, address in found]


def _interfaces() -> dict[Address, str]:
    return {ip_address(address): name for name, address in _native.interfaces()}


def _is_outer(address: Address) -> bool:
    """Whether it can mean this machine on another."""
    return not (address.is_loopback or (address.version == 6 and address.is_link_local))


def _own(addresses: list[Address]) -> list[Address]:
    interfaces = _interfaces()
    return [one for one in addresses if one.is_loopback or one.is_unspecified or one in interfaces]


def is_this_machine(host: str, addresses: list[Address]) -> bool:
    """Whether `host`, which has these `addresses`, is this machine, or is where its name leads."""
    if _own(addresses) or host.lower() in ("localhost", socket.gethostname().lower()):
        return True
    # As c10d does, for a machine behind address translation.
    return not set(addresses).isdisjoint(resolve(socket.gethostname()))


def own_networks() -> list[str]:
    """Those that admit this machine alone."""
    return ["127.0.0.0/8", *map(str, _interfaces())]


def _source_towards(addresses: list[Address]) -> Address | None:
    for address in addresses:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This only picks a route, and sends nothing.
            probe.connect((str(address), 9))
            return ip_address(probe.getsockname()[0])
    return None


def outer_addresses(peer: str | None = None) -> list[str]:
    """This machine's addresses, the one that leads to `peer` first, and then those of IPv4."""
    source = _source_towards(resolve(peer)) if peer else None
    addresses = sorted(filter(_is_outer, _interfaces()), key=lambda a: (a != source, a.version))
    return [str(address) for address in addresses]


def interface_for_gloo(peer: str) -> str | None:
    """The interface that leads to `peer`, if the host's name, which gloo goes by, is of no use."""
    named = _own(resolve(socket.gethostname()))
    source = _source_towards([ip_address(peer)])
    if source is None or (named and _is_outer(named[0])):
        return None
    return _interfaces().get(source)
