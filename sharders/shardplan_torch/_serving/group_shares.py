"""Each device group's share of a model's ids: as its plan expects them, and as they have come."""

from collections.abc import Callable

import numpy as np

from shardplan import Plan
from shardplan._schema import ShardingType, Table
from shardplan_torch._fused.row_order import stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._serving.snapshot import Snapshot
from shardplan_torch._torchrec.access_curve import shares_at

#: For a module's path, a table and some numbers of rows: the ids that read so many first rows.
_IdsBefore = Callable[[str, Table, Array], Array]


def planned_shares(plan: Plan) -> dict[str, float]:
    def ids_before(_: str, table: Table, rows: Array) -> Array:
        return table.mean_ids * shares_at(rows, table.access_cdf or (), table.num_embeddings)

    return _shares(plan, ids_before)


def recent_shares(snapshot: Snapshot) -> dict[str, float]:
    """Each group's share of the recent ids, or nothing until the model has looked one up."""
    recent = snapshot.recent_ids.by_table()

    def ids_before(path: str, table: Table, rows: Array) -> Array:
        ids, weights = recent.get((path, table.name), (rows[:0], rows[:0]))
        good = (ids >= 0) & (ids < table.num_embeddings)
        stored = stored_rows(snapshot.engines[path].rows.orders.get(table.name), ids[good])
        rising = stored.argsort()
        totals: Array = np.r_[0, weights[good][rising].cumsum()]
        return totals[stored[rising].searchsorted(rows)]

    return _shares(snapshot.plan, ids_before)


def _shares(plan: Plan, ids_before: _IdsBefore) -> dict[str, float]:
    """Each group's share of some ids. An id is shared by the column shards that have its row, by
    their widths, or by its copies."""
    ids = dict.fromkeys((group.name for group in plan.request.topology.device_groups), 0.0)
    placements = plan.placements()
    for module, table in plan.request.model.tables():
        placement = placements[module.path, table.name]
        shards = placement.shards
        copies = len(shards) if placement.sharding_type == ShardingType.DATA_PARALLEL else 1
        spans = np.array([(x.offsets[0], x.offsets[0] + x.sizes[0]) for _, x in shards])
        for (group, shard), (above, through) in zip(
            shards, ids_before(module.path, table, spans).tolist(), strict=True
        ):
            ids[group] += (through - above) * shard.sizes[1] / table.embedding_dim / copies
    total = sum(ids.values())
    return {group: own / total for group, own in ids.items()} if total else {}
