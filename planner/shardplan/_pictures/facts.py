"""What the terminal and the page both say about a plan."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardplan._cost import CostModel, GlobalShard, Split, add_up, price_splits, read_split
from shardplan._errors import InvalidRequestError
from shardplan._pictures.words import counted, duration, percent, places, printable, short
from shardplan._schema import Module, Plan, RankLoad, ShardingType, Table, Topology, format_bytes
from shardplan._sharding import output_layout

LAYOUTS = {
    "single": "on one device",
    "shard_columns": "split by columns",
    "shard_batch": "split by batch",
    "partial": "partial",
}
_FIGURES = {
    "measured": "by `shardplan calibrate`, for every device group in use",
    "assumed": "in part or all; `shardplan bench` measures the plan",
}
GROUP_HEADERS = ("Sharding", "Group", ">Tables", ">Shards", ">Ranks", ">Weights", ">Work")


class ShardFacts(NamedTuple):
    """One shard of a plan, with its table, its bytes and its time."""

    table: int
    sharding_type: ShardingType
    region: GlobalShard
    bytes: int
    time_us: float
    #: Its part of the gather.
    gather_us: float


@dataclass
class TableFacts:
    """One table of a plan, with its shards."""

    label: str
    module: Module
    spec: Table
    sharding_type: ShardingType
    layout: str
    shards: list[ShardFacts] = field(default_factory=list)

    @property
    def regions(self) -> list[GlobalShard]:
        return [shard.region for shard in self.shards]

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    @property
    def time_us(self) -> float:
        return sum(shard.time_us for shard in self.shards)


@dataclass
class RankFacts:
    """One rank of a plan, with its load and its shards."""

    load: RankLoad
    host: int
    on_disk: bool
    shards: list[ShardFacts] = field(default_factory=list)
    #: The work of the other ranks on its cores, which its time includes.
    others_us: float = 0.0

    @property
    def place(self) -> tuple[str, int]:
        return self.load.device_group, self.load.rank

    @property
    def used_bytes(self) -> int:
        return self.load.weight_bytes + self.load.buffer_bytes

    @property
    def work_us(self) -> float:
        return sum(shard.time_us for shard in self.shards)

    @property
    def fullness(self) -> float:
        return self.used_bytes / max(self.load.capacity_bytes, 1)


class Facts:
    """A plan's tables and ranks, in the planner's order, each with its shards."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.cost = CostModel(plan.request)
        hosts = host_numbers(plan.request.topology)
        loads = {(load.device_group, load.rank): load for load in plan.ranks}
        if loads.keys() != hosts.keys():
            raise InvalidRequestError.at("ranks", "are not the ranks of the plan's topology")
        self.ranks = [
            RankFacts(loads[place], hosts[place], on_disk)
            for place, on_disk in zip(
                self.cost.ranks.ids, self.cost.ranks.on_disk.tolist(), strict=True
            )
        ]
        self.splits = self._read_splits()
        self.tables = [
            TableFacts(label, module, spec, split.sharding_type, output_layout(split))
            for label, (module, spec), split in zip(
                plan.request.model.labels(), self.cost.tables, self.splits.values(), strict=True
            )
        ]
        self._price_shards()
        self._share_cores()
        # Of ranks that share a clock, the one that takes most of it.
        self.slowest = max(self.ranks, key=lambda rank: (rank.load.latency_us, rank.work_us))
        #: The latency is the slowest rank's time plus the gather, and this is the larger part.
        self.gather_is_bottleneck = plan.gather_us > self.slowest.load.latency_us
        self.fullest = max(self.ranks, key=lambda rank: rank.fullness)

    def where(self, shards: Iterable[GlobalShard]) -> str:
        return places(self.ranks[shard.rank].place for shard in shards)

    def where_output(self, table: int) -> str:
        return places([self.ranks[self.cost.ranks.output_ranks[self.cost.module[table]]].place])

    def group_rows(self) -> list[list[str]]:
        """A row for each `(sharding type, device group)`, under `GROUP_HEADERS`."""
        held: dict[tuple[ShardingType, str], list[ShardFacts]] = {
            (group.sharding_type, group.device_group): [] for group in self.plan.groups
        }
        for rank in self.ranks:
            for shard in rank.shards:
                held[shard.sharding_type, rank.load.device_group].append(shard)
        work_us = sum(table.time_us for table in self.tables)
        return [
            [
                sharding_type,
                short(group, 20),
                f"{len({shard.table for shard in shards}):,}",
                f"{len(shards):,}",
                f"{len({shard.region.rank for shard in shards}):,}",
                format_bytes(sum(shard.bytes for shard in shards)),
                percent(sum(shard.time_us for shard in shards), work_us),
            ]
            for (sharding_type, group), shards in held.items()
        ]

    def outputs(self) -> str:
        counts = Counter(table.layout for table in self.tables)
        layouts = (f"{counts[key]:,} {text}" for key, text in LAYOUTS.items() if counts[key])
        kept = sum(table.module.output == "sharded" for table in self.tables)
        return f"Outputs: {', '.join(layouts)}" + (f"; {kept:,} not gathered" if kept else "")

    def on_disk(self, tables: Iterable[TableFacts]) -> tuple[str, str] | None:
        """If these tables have disk shards: their size, and how often the disk is read for them."""
        held = [s for t in tables for s in t.shards if self.ranks[s.region.rank].on_disk]
        if not held:
            return None
        cold = sum(
            self.cost.missed_ids(s.table, s.region) / self.splits[s.table].copies for s in held
        )
        count = (
            f"about {cold:,.0f}" if cold >= 10 else f"{cold:.2g}" if cold >= 0.01 else "next to no"
        )
        reads = "read" if count == "1" else "reads"
        size = format_bytes(sum(shard.bytes for shard in held))
        return (
            size,
            f"on {self.where(shard.region for shard in held)}, with {count} cold {reads} a batch",
        )

    def skipped(self) -> list[list[str]]:
        """The type, the tables and the reason. Tables that share the other two share a row."""
        labels = {(table.module.path, table.spec.name): table.label for table in self.tables}
        reasons: dict[tuple[str, str], list[str]] = {}
        for skip in self.plan.preferences.skipped if self.plan.preferences else ():
            key = skip.sharding_type, printable(skip.reason)
            reasons.setdefault(key, []).append(labels[skip.module, skip.table])
        return [
            [
                sharding_type,
                counted(len(names), "table") if names[1:] else short(names[0], 16),
                reason,
            ]
            for (sharding_type, reason), names in reasons.items()
        ]

    def size(self) -> list[str]:
        return [
            counted(len(self.tables), "table"),
            format_bytes(sum(rank.load.weight_bytes for rank in self.ranks)),
            counted(len(self.ranks), "rank"),
            f"batch {self.plan.request.batch_size:,}",
        ]

    def headlines(self) -> list[tuple[str, str, str]]:
        """The plan in a few lines: each a caption, a figure, and what goes with the figure."""
        plan, slowest, fullest = self.plan, self.slowest, self.fullest
        parts = f"{duration(slowest.load.latency_us)} on the slowest rank"
        memory = f"{percent(fullest.fullness)} of {format_bytes(fullest.load.capacity_bytes)}"
        memory += " on disk" if fullest.on_disk else ""
        lines = [
            ("Latency", duration(plan.latency_us), f"{parts} + {duration(plan.gather_us)} gather"),
            ("Figures", plan.figures, _FIGURES[plan.figures]),
            ("Bound", duration(plan.lower_bound_us), distance_to_bound(plan)),
            ("Bottleneck", *self._bottleneck()),
            ("Fullest", places([fullest.place]), memory),
        ]
        if plan.samples_per_s is not None:
            limit = f"samples a second, limited by {printable(plan.limited_by or '')}"
            lines.insert(1, ("Throughput", f"{plan.samples_per_s:,.0f}", limit))
        if on_disk := self.on_disk(self.tables):
            lines.append(("Disk", *on_disk))
        if plan.preferences:
            skipped = f"{len(plan.preferences.skipped):,} skipped"
            cost = duration(plan.preferences.cost_us)
            lines.append(("Preferences", cost, f"is what they add to the latency; {skipped}"))
        if plan.replan:
            best = f"to copy; a plan from scratch takes {duration(plan.replan.best_latency_us)}"
            lines.append(("Replan", format_bytes(plan.replan.moved_bytes), best))
        return lines

    def _bottleneck(self) -> tuple[str, str]:
        """The larger part of the latency, and the largest part of that."""
        if self.gather_is_bottleneck:
            name, time_us, causes = "the gather", self.plan.gather_us, self._gather_parts()
        else:
            rank = self.slowest
            name, time_us, causes = places([rank.place]), rank.load.latency_us, self._rank_parts()
        cause = max(causes, key=causes.__getitem__)
        share = percent(causes[cause], sum(causes.values()))
        return (
            name,
            f"{percent(time_us, self.plan.latency_us)} of the latency; {share} of that is {cause}",
        )

    def _rank_parts(self) -> dict[str, float]:
        rank = self.slowest
        parts = {
            "kernel calls": max(rank.load.latency_us - rank.work_us - rank.others_us, 0.0),
            "other ranks on the same cores": rank.others_us,
        }
        for shard in rank.shards:
            cause = f"looking up {short(self.tables[shard.table].label, 20)}"
            parts[cause] = parts.get(cause, 0.0) + shard.time_us
        return parts

    def _gather_parts(self) -> dict[str, float]:
        cost = self.cost
        moving = [sum(shard.gather_us for shard in table.shards) for table in self.tables]
        most = short(self.tables[moving.index(max(moving))].label, 20)
        ranks, _, calls = price_splits(cost, self.splits.items())
        made = set(zip(ranks.tolist(), calls, strict=True))
        parts = {
            "the launcher's fixed time": cost.fixed_us,
            "starting kernel calls": sum(
                cost.start_us.item(call[0], cost.ranks.site[rank]) for rank, call in made
            ),
            f"moving ids and outputs, led by {most}": sum(moving),
        }
        waits_us = add_up(cost, self.splits).gather_us - sum(parts.values())
        return parts | {"waiting for one module after another": waits_us}

    def _share_cores(self) -> None:
        clocks = self.cost.ranks.clock.tolist()
        work_us = dict.fromkeys(clocks, 0.0)
        for rank, clock in zip(self.ranks, clocks, strict=True):
            work_us[clock] += rank.work_us
        for rank, clock in zip(self.ranks, clocks, strict=True):
            rank.others_us = work_us[clock] - rank.work_us if rank.shards else 0.0

    def _read_splits(self) -> dict[int, Split]:
        placements, splits = self.plan.placements(), {}
        for index, (module, table) in enumerate(self.cost.tables):
            if not (placement := placements.get((module.path, table.name))):
                raise InvalidRequestError.at("groups", f"table {table.name!r} has no shard")
            splits[index] = read_split(self.cost.ranks, placement)
        return splits

    def _price_shards(self) -> None:
        """A plan states times only by rank, so its shards are priced again."""
        _, costs, _ = price_splits(self.cost, self.splits.items())
        figures = costs.weight_bytes, costs.time_us, costs.gather_us
        priced = zip(*(figure.tolist() for figure in figures), strict=True)
        for index, split in self.splits.items():
            for region in split.shards:
                shard = ShardFacts(index, split.sharding_type, region, *next(priced))
                self.tables[index].shards.append(shard)
                self.ranks[region.rank].shards.append(shard)


def host_numbers(topology: Topology) -> dict[tuple[str, int], int]:
    """The host of each `(device group, rank)`. The launcher's is 0, and remote hosts come last."""
    hosts = {("", 0): 0}
    return {
        (group.name, rank): hosts.setdefault(group.host(rank), len(hosts))
        for group in sorted(topology.device_groups, key=lambda group: group.remote)
        for rank in range(group.world_size)
    }


def distance_to_bound(plan: Plan) -> str:
    if plan.lower_bound_us >= plan.latency_us:
        return "the plan is proved optimal"
    if not plan.lower_bound_us:
        return "no bound is known"
    gap = plan.latency_us / plan.lower_bound_us - 1
    return f"the plan is {f'{gap:.1%}' if gap >= 0.001 else 'under 0.1%'} above it"
