"""Finds listening workers by their names, which may stand for other addresses as time goes on."""

from collections.abc import Sequence
from threading import Thread

from shardplan_torch._remote.address import Address, is_numeric, resolve_all
from shardplan_torch._remote.connection import cause_of
from shardplan_torch._remote.launcher.links import Found, Links
from shardplan_torch._remote.notes import LOG

_RESOLVE_S = 1.0


def dial_names(links: Links, names: Sequence[Address]) -> None:
    """Has `links` dial all addresses of these names, until the links are closed."""
    found: dict[object, Found] = {}
    for name in names:
        try:
            found[name] = _addresses(name)
        except OSError as error:
            LOG.warning("cannot resolve %s: %s", name.host, cause_of(error))
    links.dial(found)
    for name in (name for name in names if not is_numeric(name.host)):
        Thread(target=_follow, args=(links, name), name="shardplan: DNS", daemon=True).start()


def _follow(links: Links, name: Address) -> None:
    while not links.closed.wait(_RESOLVE_S):
        try:
            links.dial({name: _addresses(name)})
        except OSError:
            continue  # it keeps the addresses that it had


def _addresses(name: Address) -> Found:
    return {Address(host, name.port): [name.host] for host in resolve_all(name.host)}
