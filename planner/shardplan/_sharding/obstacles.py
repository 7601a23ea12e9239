"""What keeps a table from a sharding type that its constraints permit: its shape, or its ranks.

Each rule is stated once, as an array for the search and as words for the user.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardplan._cost import Bools, Ints
from shardplan._schema import Module, Table, width_fault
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


def too_many_rows(space: Space) -> Obstacle:
    return Obstacle(
        space.cost.rows[:, None] > space.max_count,
        lambda table, _: rows_limit_fault(space.cost.tables[table], space.cost.rows.item(table)),
    )


def output_too_large(space: Space, elements: Ints) -> Obstacle:
    """`elements[table, group]`: the output of the smallest shard that the type can give it."""
    cost, elements = space.cost, np.broadcast_to(elements, space.full_width.shape)

    def reason(table: int, group: int) -> str:
        module, spec = cost.tables[table]
        return output_limit_fault(cost.batch_size, module, [spec], elements.item(table, group))

    return Obstacle(elements > space.max_count, reason)


def full_output_too_large(space: Space) -> Obstacle:
    return output_too_large(space, (space.output_rows * space.cost.dim)[:, None])


def rows_limit_fault(where: tuple[Module, Table], rows: int) -> str:
    module, table = where
    return (
        f"a cuda rank takes fewer than 2^31 rows of a table, not {rows:,} of {table.name!r} in "
        f"module {module.path!r}: cut it row_wise over enough ranks, or put it in a cpu group"
    )


def output_limit_fault(
    batch_size: int, module: Module, tables: Sequence[Table], elements: int
) -> str:
    others = f" and {len(tables) - 1:,} more" if len(tables) > 1 else ""
    return (
        f"a kernel call on a cuda rank gives fewer than 2^31 elements, not {elements:,} for "
        f"{tables[0].name!r}{others} in module {module.path!r} at a batch_size of {batch_size:,}: "
        "lower batch_size or max_pooling_factors, or use more ranks or a cpu group"
    )


def colocated(space: Space) -> Obstacle:
    return Obstacle(
        in_every_group(space, space.colocated[space.unit]),
        lambda table, _: f"colocate {space.rules[table].colocate!r} keeps the table on one rank",
    )


def in_every_group(space: Space, tables: Bools) -> Bools:
    """[table, group], from [table]."""
    return np.repeat(tables[:, None], len(space.cost.ranks.groups), axis=1)
