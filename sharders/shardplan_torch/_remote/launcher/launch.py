"""Connects `shard` to the workers that serve a plan's remote ranks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from shardplan import InvalidRequestError, Plan
from shardplan._schema import RankId
from shardplan_torch._layout import RankLayout
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._ranks.protocol import Rank
from shardplan_torch._remote.address import own_address, parse_rendezvous
from shardplan_torch._remote.handshake import Identity
from shardplan_torch._remote.launcher.rendezvous import Rendezvous
from shardplan_torch._remote.launcher.workers import Workers, attach, checked_seconds
from shardplan_torch._weights.source import WeightSource


class RemoteOptions(NamedTuple):
    """The arguments of `shard` that only remote groups use."""

    rendezvous: str | None
    bind: str | None
    timeout: float
    connect_timeout: float


@contextmanager
def remote_ranks(
    plan: Plan,
    layouts: Sequence[RankLayout],
    source: WeightSource,
    options: RemoteOptions,
    engines: Mapping[str, Engine],
) -> Iterator[dict[RankId, Rank]]:
    """Workers join while the body loads the local ranks and fills `engines`, which then own them.

    It ends when all have joined. After any error the rendezvous is free again. It takes `source`
    over: with workers the checkpoint stays open, to undo updates from even if it is replaced.
    """
    timeout_s = checked_seconds(options.timeout, "timeout")
    connect_s = checked_seconds(options.connect_timeout, "connect_timeout")
    if not layouts:
        with closing(source):
            yield {}
        return
    if options.rendezvous is None or source.lineage is None:
        raise InvalidRequestError.at(
            "rendezvous" if options.rendezvous is None else "weights",
            f"is needed, since {layouts[0].place} is remote: pass rendezvous='host:port' and "
            "weights=folder, as given to `shardplan worker`",
        )
    address = parse_rendezvous(options.rendezvous, "rendezvous")
    bind = None if options.bind is None else own_address(options.bind, "bind")
    identity = Identity.of(plan, source.lineage)
    rendezvous = Rendezvous(plan, layouts, identity, address, bind, timeout_s)
    workers = Workers(rendezvous, source)
    try:
        yield {rank.layout.place: rank for rank in rendezvous.ranks}
        workers.wait(connect_s)
    except BaseException:
        workers.close()
        raise
    attach(workers, engines.values())
