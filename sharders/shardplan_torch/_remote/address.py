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


def parse_rendezvous(text: object, name: str) -> Address:
    host, _, port = text.rpartition(":") if isinstance(text, str) else ("", "", "")
    bare = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    has_port = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
    if not (bare and has_port) or ":" in host == bare:
        raise InvalidRequestError.at(
            name, f"is HOST:PORT, such as 127.0.0.1:29600 or [::1]:29600, not {shown(text)}"
        )
    return Address(_checked_host(bare, name), int(port))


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
    """One numeric address, chosen alike on every host: IPv4 where the name has both kinds."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min((family, address[0]) for family, *_, address in found)[1])


def listen(rendezvous: Address, bind: str | None) -> socket.socket:
    """Left to itself, torch's store would listen on every interface."""
    try:
        host = own_address(rendezvous.host, "rendezvous")
    except InvalidRequestError as error:
        if bind is None:
            hint = "The launcher listens there. If the name is forwarded to it, also pass bind="
            raise InvalidRequestError.at(
                "rendezvous", f"{error.problems[0].message}. {hint}"
            ) from None
        host = bind
    address = Address(host, rendezvous.port)
    try:
        return socket.create_server(address, family=_family(host), backlog=socket.SOMAXCONN)
    except OSError as error:
        problem = f"cannot listen on {address}: {error.strerror}"
        if error.errno == errno.EADDRINUSE:
            problem = (
                f"{address} is in use. Each launcher needs its own port and its own workers, and "
                "the port cannot be torchrun's. In one process, workers(model).close() frees it"
            )
        raise InvalidRequestError.at("rendezvous", problem) from None


def route_to(rendezvous: Address, timeout_s: float) -> tuple[Address, str]:
    """The rendezvous in numbers, and this host's address on the way there, if it is listening."""
    address = Address(resolve(rendezvous.host), rendezvous.port)
    with socket.create_connection(address, timeout_s) as probe:
        # On one host, TCP can connect a socket to itself at a port where nobody listens.
        if probe.getsockname() == probe.getpeername():
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return address, probe.getsockname()[0]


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
    try:
        *_, address = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0]
    except OSError:
        return False
    return ipaddress.ip_address(address[0]).is_unspecified


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
