"""Which sharding types a request's constraints and its target permit a table, and where."""

from collections.abc import Iterable

import numpy as np

from shardplan._cost import distinct
from shardplan._schema import Rule, ShardingType
from shardplan._sharding.base import Permits, Sharding
from shardplan._space.space import Space


def rule_fault(
    rule: Rule, sharding_type: ShardingType, group: str, rank: int | None = None
) -> str | None:
    """The constraint that rules out a shard of this type in this group, on this rank."""
    for field, value in (
        ("device_group", group),
        ("sharding_types", sharding_type),
        ("ranks", rank),
    ):
        allowed = getattr(rule, field)
        if allowed is not None and value is not None and value not in allowed:
            listed = ", ".join(map(str, allowed))
            return f"constraint {rule.source(field)!r} has {field} [{listed}], and not {value}"
    return None


def read_permits(space: Space, shardings: Iterable[type[Sharding]]) -> Permits:
    """Where neither `rule_fault` nor a type's `stock_fault` objects."""
    groups, permits = space.cost.ranks.groups, {}
    firsts, number = distinct((rule.device_group, rule.sharding_types) for rule in space.rules)
    for sharding in shardings:
        sharding_type, rules = sharding.sharding_type, (space.rules[table] for table in firsts)
        permitted = np.array(
            [[not rule_fault(r, sharding_type, g.name) for g in groups] for r in rules]
        )
        permits[sharding_type] = permitted = permitted[number]
        for table, group in np.argwhere(permitted).tolist() if space.stock else ():
            fault = sharding.stock_fault(*space.cost.tables[table], groups[group])
            permitted[table, group] = not fault
    return permits
