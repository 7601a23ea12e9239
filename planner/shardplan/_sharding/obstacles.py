"""In words, why a table cannot have some sharding type in some device group."""

from shardplan._schema import ShardingType, column_step, width_fault
from shardplan._sharding.check import rule_fault
from shardplan._space import torchrec_target
from shardplan._space.space import Space


def obstacle(space: Space, table: int, kind: ShardingType, group: int) -> str | None:
    """What rules the choice out whatever the memory: a constraint, the target, or the shape."""
    module, spec = space.cost.tables[table]
    rule, devices, unit = space.rules[table], space.cost.ranks.groups[group], space.unit[table]
    if fault := rule_fault(rule, kind, devices.name, None):
        return fault
    if space.stock and (fault := torchrec_target.type_fault(module, spec, kind, devices)):
        return fault
    reach = space.group_reach[unit]
    if not reach[group]:
        if rule.colocate is None:
            return f"constraint {rule.source('ranks')!r} names no rank that {devices.name!r} has"
        return f"the tables with colocate {rule.colocate!r} share no rank in {devices.name!r}"
    dim = spec.embedding_dim
    if kind is ShardingType.COLUMN_WISE:
        step = column_step(spec.data_type)
        cuttable = space.most_steps[table, group] > 0
        return None if cuttable else f"{dim} columns cannot be cut into multiples of {step}"
    if fault := width_fault(spec.data_type, dim, dim, devices.compute_device):
        return fault
    if kind is ShardingType.TABLE_WISE:
        return None
    if rule.colocate is not None:
        return f"colocate {rule.colocate!r} keeps the table on one rank"
    if kind is ShardingType.ROW_WISE and spec.num_embeddings == 1:
        return "the table has one row"
    spans = kind is ShardingType.ROW_WISE and not space.stock
    if (reach.sum() if spans else reach[group]) < 2:
        return f"the table may use only one rank in {devices.name!r}"
    return None
