"""One table: its grid, and why it is where it is."""

from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from shardplan._pictures.facts import LAYOUTS, Facts, TableFacts
from shardplan._pictures.grid import Grid, GridTile
from shardplan._pictures.picture import Picture, captioned, columns, noted, titled, type_first
from shardplan._pictures.words import counted, duration, printable, short, time_change
from shardplan._planner.explain import Choice, Explanation, explain
from shardplan._schema import Plan, ShardingType, format_bytes
from shardplan._sharding import SHARDINGS
from shardplan._xla import exact_sharding

CHOICES_NOTE = "The best found of each type in each group, with all other tables left in place."


def table_picture(plan: Plan, name: str, everything: bool = False) -> Picture:
    index = plan.request.model.find(name)
    facts = Facts(plan)
    table = facts.tables[index]
    grid = grid_of(facts, index)
    why = explain(plan, facts.cost, facts.splits, index)

    def draw(width: int) -> Iterator[RenderableType]:
        yield titled(printable(table.label), shape_of(table), format_bytes(table.bytes))
        yield captioned(particulars(facts, index, grid))
        yield from grid.draw(width, everything)
        yield from _reasons(facts, why)

    return Picture(draw)


def shape_of(table: TableFacts) -> str:
    spec = table.spec
    return f"{spec.num_embeddings:,} × {spec.embedding_dim:,} {spec.data_type}"  # noqa: RUF001


def grid_of(facts: Facts, index: int) -> Grid:
    table = facts.tables[index]
    # Where outputs are partial, each shard gets only its own rows' ids.
    tiles, routed = [], SHARDINGS[table.sharding_type].layout == "partial"
    for shard in table.shards:
        number, row, rows, column, width = shard.region
        rank, slices = facts.ranks[number], [(row, row + rows), (column, column + width)]
        lookups = _share(table, row, row + rows) if routed else None
        tiles.append(GridTile(*rank.place, slices, rank.host, shard.bytes, lookups, rank.on_disk))
    return Grid((table.spec.num_embeddings, table.spec.embedding_dim), tiles)


def particulars(facts: Facts, index: int, grid: Grid) -> list[tuple[str, str]]:
    table = facts.tables[index]
    module, spec, shards = table.module, table.spec, counted(len(table.shards), "shard")
    where = facts.where(table.regions)
    ids = f"{spec.mean_ids:,.6g} {'id' if spec.mean_ids == 1 else 'ids'} a sample"
    output_rank = facts.where_output(index)
    output = f"gathered on {output_rank}" if module.output == "gathered" else "not gathered"
    lines = [
        ("Placed", f"{table.sharding_type}, {shards} on {where}"),
        ("Module", f"{printable(module.path) or '(the model itself)'}, {module.kind}"),
        (
            "Lookups",
            f"{ids}; {duration(table.time_us)} of work a batch, on {facts.plan.figures} figures",
        ),
        ("Output", f"{LAYOUTS[table.layout]}; {output}"),
    ]
    if on_disk := facts.on_disk([table]):
        lines.append(("Disk", " ".join(on_disk)))
    tiles = [(tile.group, tile.rank, list(tile.slices)) for tile in grid.tiles]
    world_size = facts.cost.ranks.group_of(table.regions[0].rank).world_size
    if sharding := exact_sharding(grid.shape, tiles, world_size):
        lines.append(("XLA", sharding))
    return lines


def choice_cells(facts: Facts, why: Explanation, choice: Choice) -> list[str]:
    """The choice's type, where it would put the table, the plan's latency then, and the change."""
    where = facts.where(choice.split.shards)
    if len(choice.split.shards) > len({shard.rank for shard in choice.split.shards}):
        where += f" ({len(choice.split.shards):,} shards)"
    here = choice is why.choices[0]
    change = "this plan" if here else time_change(why.choices[0].latency_us, choice.latency_us)
    return [choice.split.sharding_type, where, duration(choice.latency_us), change]


def ruled_out_cells(why: Explanation) -> list[list[str]]:
    """Choices that one reason rules out share a line."""
    by_reason: dict[str, dict[str, list[str]]] = {}
    for sharding_type, group, reason in why.ruled_out:
        by_reason.setdefault(reason, {}).setdefault(group, []).append(sharding_type)
    rows: dict[tuple[str, str], list[str]] = {}
    for reason, groups in by_reason.items():
        for group, types in groups.items():
            listed = "any type" if len(types) == len(ShardingType) else ", ".join(types)
            rows.setdefault((listed, printable(reason)), []).append(short(group, 16))
    return [[listed, ", ".join(groups), reason] for (listed, reason), groups in rows.items()]


def _share(table: TableFacts, start: int, stop: int) -> float:
    points = [(0, 0.0), *(table.spec.access_cdf or ()), (table.spec.num_embeddings, 1.0)]
    rows, shares = zip(*points, strict=True)
    before, through = np.interp([start, stop], rows, shares)
    return float(through - before)


def _reasons(facts: Facts, why: Explanation) -> Iterator[RenderableType]:
    yield columns(["", "~"], [(Text("Why here", "bold"), printable(why.verdict))])
    rows = (type_first(choice_cells(facts, why, choice)) for choice in why.choices)
    yield noted(columns(["Choice", "~On", ">Latency", ">Change"], rows), CHOICES_NOTE)
    if why.ruled_out:
        yield columns(["~Ruled out", "~Within", "~Because"], ruled_out_cells(why))
