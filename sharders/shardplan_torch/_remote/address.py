"""Parses, checks and resolves the addresses that launchers and workers listen on."""

import errno
import ipaddress
import socket
from typing import NamedTuple

from shardplan import InvalidRequestError
from shardplan._documents.messages import shown


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: object, name: str, anywhere: bool = False) -> Address:
    """Reads `HOST:PORT`. With `anywhere`, the host may be one that stands for every network, such
    as 0.0.0.0."""
    host, _, port = text.rpartition(":") if isinstance(text, str) else ("", "", "")
    bare = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    has_port = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
    if not (bare and has_port) or ":" in host == bare:
        raise InvalidRequestError.at(
            name, f"is HOST:PORT, such as 127.0.0.1:29600 or [::1]:29600, not {shown(text)}"
        )
    return Address(
        bare if anywhere and _is_wildcard(bare) else _checked_host(bare, name), int(port)
    )


def own_address(host: object, name: str) -> str:
    """The numeric form of `host`, which must be this machine's."""
    host = _checked_host(host, name)
    try:
        address = resolve(host)
        with socket.socket(_family(address)) as trial:
            trial.bind((address, 0))
    except OSError as error:
        problem = f"{host} is not an address of this machine: {error.strerror}"
        raise InvalidRequestError.at(name, problem) from None
    return address


def resolve(host: str) -> str:
    """One numeric address, chosen alike on every host."""
    return resolve_all(host)[0]


def resolve_all(host: str) -> list[str]:
    """A host's numeric addresses: those of IPv4 where the name has both kinds."""
    found = {(x[0], str(x[4][0])) for x in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    return sorted(address for family, address in found if family == min(found)[0])


def is_numeric(host: str) -> bool:
    return _numeric(host) is not None


def bound(address: Address, name: str, if_taken: str = "") -> socket.socket:
    """A socket at this address, which does not listen yet."""
    listener = None
    try:
        host = resolve(address.host)
        listener = socket.socket(_family(host))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, address.port))
    except OSError as error:
        if listener is not None:
            listener.close()
        problem = f"cannot listen on {address}: {error.strerror}"
        if error.errno == errno.EADDRINUSE:
            problem = f"{address} is in use{if_taken}"
        raise InvalidRequestError.at(name, problem) from None
    return listener


def reserved(address: Address, name: str, if_taken: str = "") -> socket.socket:
    """A socket that keeps the port from any other process, and refuses connections."""
    reservation = bound(address, name, if_taken)
    if address.port:
        # Linux lets others bind beside a socket with SO_REUSEADDR, unless that has listened.
        reservation.listen()
        reservation.shutdown(socket.SHUT_RD)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return reservation


def reserved_rendezvous(rendezvous: Address, bind: str | None) -> socket.socket:
    try:
        host = own_address(rendezvous.host, "rendezvous")
    except InvalidRequestError as error:
        if bind is None:
            hint = "The launcher listens there. If the name is forwarded to it, also pass bind="
            raise InvalidRequestError.at(
                "rendezvous", f"{error.problems[0].message}. {hint}"
            ) from None
        host = bind
    if_taken = (
        ". Each launcher needs its own port and its own workers, and the port cannot be "
        "torchrun's. In one process, workers(model).close() frees it. Launchers share workers that "
        "listen, through connect="
    )
    return reserved(Address(host, rendezvous.port), "rendezvous", if_taken)


def own_address_towards(other: Address) -> str:
    """This machine's address on the way to a numeric one. Nothing is sent."""
    with socket.socket(_family(other.host), socket.SOCK_DGRAM) as trial:
        trial.connect(other)
        return str(trial.getsockname()[0])


def _checked_host(host: object, name: str) -> str:
    try:
        if not isinstance(host, str) or not host.isprintable() or not host.encode("idna"):
            raise ValueError
    except ValueError:
        raise InvalidRequestError.at(name, f"{shown(host)} is not a host") from None
    if _is_wildcard(host):
        raise InvalidRequestError.at(
            name, f"{host} would listen on every network. Give one address that the others reach"
        )
    return host


def _is_wildcard(host: str) -> bool:
    return (address := _numeric(host)) is not None and ipaddress.ip_address(address).is_unspecified


def _numeric(host: str) -> str | None:
    try:
        return str(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except (OSError, ValueError):
        return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
