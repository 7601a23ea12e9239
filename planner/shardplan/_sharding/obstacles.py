"""What keeps a table from a sharding type that its constraints permit: its shape, or its ranks.

Each rule is stated once, as an array for the search and as words for the user.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardplan._cost import Bools
from shardplan._schema import width_fault
from shardplan._space.space import Space


class Obstacle(NamedTuple):
    """One rule that keeps some tables from a sharding type in some device groups."""

    #: [table, group]
    applies: Bools
    #: Why, for a table and a group where it applies.
    reason: Callable[[int, int], str | None]


def no_rank(space: Space) -> Obstacle:
    def reason(table: int, group: int) -> str:
        rule, name = space.rules[table], space.cost.ranks.groups[group].name
        if rule.colocate is None:
            return f"constraint {rule.source('ranks')!r} names no rank that {name!r} has"
        return f"the tables with colocate {rule.colocate!r} share no rank in {name!r}"

    return Obstacle(space.group_reach[space.unit] == 0, reason)


def one_rank(space: Space, *, in_all_groups: bool = False) -> Obstacle:
    reach, groups = space.group_reach[space.unit], space.cost.ranks.groups
    return Obstacle(
        in_every_group(space, reach.sum(axis=1) < 2) if in_all_groups else reach < 2,
        lambda _, group: f"the table may use only one rank in {groups[group].name!r}",
    )


def full_width_refused(space: Space) -> Obstacle:
    def reason(table: int, group: int) -> str | None:
        (_, spec), devices = space.cost.tables[table], space.cost.ranks.groups[group]
        dim = spec.embedding_dim
        return width_fault(spec.data_type, dim, dim, devices.compute_device)

    return Obstacle(~space.full_width, reason)


def colocated(space: Space) -> Obstacle:
    return Obstacle(
        in_every_group(space, space.colocated[space.unit]),
        lambda table, _: f"colocate {space.rules[table].colocate!r} keeps the table on one rank",
    )


def in_every_group(space: Space, tables: Bools) -> Bools:
    """[table, group], from [table]."""
    return np.repeat(tables[:, None], len(space.cost.ranks.groups), axis=1)
