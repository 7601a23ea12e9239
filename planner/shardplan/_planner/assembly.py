"""From the planner's splits to a plan."""

from collections.abc import Mapping

import numpy as np

from shardplan._cost import CostModel, Split, Totals, add_up, throughput
from shardplan._documents.limits import check_shards
from shardplan._schema import Output, Plan, Preferences, RankLoad, Replan, Shard, ShardGroup
from shardplan._sharding import SHARDINGS, output_layout

# Times are stated to a picosecond, which hides the order that floats were added in.
DIGITS = 6


def assemble(
    cost: CostModel,
    splits: Mapping[int, Split],
    bound_us: float,
    preferences: Preferences | None = None,
    replan: Replan | None = None,
) -> Plan:
    check_shards(sum(len(split.shards) for split in splits.values()))
    splits = dict(sorted(splits.items()))
    totals = add_up(cost, splits)
    latency_us = round(totals.latency_us, DIGITS)
    # A proved optimum is within the solver's tolerance of its bound.
    proved = bound_us >= totals.latency_us * (1 - 1e-9)
    samples_per_s, limited_by = throughput(cost, splits, totals.latency_us)
    used = {*np.flatnonzero(totals.weight_bytes).tolist(), *cost.ranks.output_ranks}
    measured = all(cost.ranks.group_of(rank).hardware.measured for rank in used)
    return Plan.sealed(
        request=cost.request,
        groups=_groups(cost, splits, totals),
        outputs=tuple(
            Output.model_construct(
                module=module.path, table=table.name, layout=output_layout(split)
            )
            for (module, table), split in zip(cost.tables, splits.values(), strict=True)
        ),
        ranks=tuple(
            RankLoad(
                device_group=name,
                rank=local,
                weight_bytes=int(totals.weight_bytes[rank]),
                buffer_bytes=int(totals.buffer_bytes[rank]),
                capacity_bytes=int(cost.ranks.capacity[rank]),
                latency_us=round(float(totals.time_us[rank]), DIGITS),
            )
            for rank, (name, local) in enumerate(cost.ranks.ids)
        ),
        gather_us=round(totals.gather_us, DIGITS),
        latency_us=latency_us,
        lower_bound_us=latency_us if proved else round(bound_us, DIGITS),
        samples_per_s=float(f"{samples_per_s:.6g}"),
        limited_by=limited_by,
        figures="measured" if measured else "assumed",
        preferences=preferences,
        replan=replan,
    )


def _groups(cost: CostModel, splits: Mapping[int, Split], totals: Totals) -> tuple[ShardGroup, ...]:
    """The plan's shard groups, built without validation. The splits are valid, and checking each
    shard again would take a tenth of a search."""
    shards: dict[tuple[str, str], list[Shard]] = {}
    sizes = iter(totals.shard_bytes.tolist())
    for (module, table), split in zip(cost.tables, splits.values(), strict=True):
        for shard in split.shards:
            name, local = cost.ranks.ids[shard.rank]
            shards.setdefault((split.sharding_type, name), []).append(
                Shard.model_construct(
                    module=module.path,
                    table=table.name,
                    rank=local,
                    offsets=(int(shard.row), int(shard.column)),
                    sizes=(int(shard.rows), int(shard.columns)),
                    bytes=next(sizes),
                )
            )
    return tuple(
        ShardGroup.model_construct(
            sharding_type=sharding_type, device_group=group.name, shards=tuple(held)
        )
        for sharding_type in SHARDINGS
        for group in cost.ranks.groups
        if (held := shards.get((sharding_type, group.name)))
    )
