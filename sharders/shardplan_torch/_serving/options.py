"""The options of `shard`, checked. A `reload` keeps them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from shardplan import InvalidRequestError, Plan
from shardplan._documents.messages import shown
from shardplan_torch._arguments import OnBadId
from shardplan_torch._layout import remote_ranks
from shardplan_torch._remote.address import Address, parse_address
from shardplan_torch._remote.tls import Tls
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.folder import not_our_format

_LONGEST_S = 1e6  # a lock's clock overflows on much more


class Options(NamedTuple):
    """The options of `shard`. `follow` is also set by `connect`, and `is_pinned` by `version`."""

    emulate: bool
    sharded: bool
    on_bad_id: OnBadId
    threads: int | None
    mmap: bool
    follow: bool | Literal["checkpoints"]
    is_pinned: bool
    connect: tuple[Address, ...]
    rendezvous: str | None
    bind: str | None
    tls: Tls
    timeout_s: float
    connect_timeout_s: float

    @property
    def follows(self) -> bool:
        return bool(self.follow) and not self.is_pinned


def checked_connect(connect: object) -> tuple[Address, ...]:
    listed = [connect] if isinstance(connect, str) else connect
    if not isinstance(listed, Iterable) or not (names := list(listed)):
        problem = f'is a list of workers, such as ["10.0.0.6:29700"], not {shown(connect)}'
        raise InvalidRequestError.at("connect", problem)
    return tuple(dict.fromkeys(parse_address(name, "connect") for name in names))


def checked_tls(tls: object) -> Tls:
    if tls is None or tls is False:
        return tls
    if not (isinstance(tls, str | os.PathLike) and os.fspath(tls)):
        problem = f"is a folder with ca.crt, tls.crt and tls.key, or False, not {shown(tls)}"
        raise InvalidRequestError.at("tls", problem)
    return Path(tls).absolute()


def checked_seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise InvalidRequestError.at(name, f"is a number of seconds above 0, not {shown(value)}")
    return min(value, _LONGEST_S)


def check_source(source: WeightSource, weights: object, options: Options, plan: Plan) -> None:
    """Refuses a source that this plan or these options cannot use."""
    uses = {
        "a plan with remote groups": remote_ranks(plan),
        "a disk group": plan.disk_shards(),
        "follow": options.follow,
        "mmap": options.mmap,
        "version": options.is_pinned,
    }
    if not source.is_shared and (user := next((x for x in uses if uses[x]), None)):
        if weights is None:
            problem = (
                f"is needed for {user}: pass the folder that save_weights(model, folder) writes"
            )
            raise InvalidRequestError.at("weights", problem)
        raise not_our_format(weights, user)
