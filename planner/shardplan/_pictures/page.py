"""A plan's page: what its scripts, in web/, are given to draw."""

import math
from itertools import chain
from typing import Any

from shardplan._pictures.facts import GROUP_HEADERS, Facts
from shardplan._pictures.html import ASSETS, Page
from shardplan._pictures.table import (
    CHOICES_NOTE,
    choice_cells,
    grid_of,
    particulars,
    ruled_out_cells,
    shape_of,
)
from shardplan._pictures.words import places, printable
from shardplan._planner.explain import explain
from shardplan._schema import Plan

_PARTS = ("plan.html", "plan.css", "ranks.js", "detail.js", "plan.js")
_MOST_ACROSS = 16
# Each explanation is a small search, whose cost grows with the plan's tables. So a file has all of
# a small plan's and a few of a large one's, and a served page asks for them one at a time.
_EXPLAINED_TIMES_TABLES = 20_000


def plan_page(plan: Plan, table: str | None = None, served: bool = False) -> Page:
    """The page opens on `table`, if one is named."""
    chosen = None if table is None else plan.request.model.find(table)
    facts = Facts(plan)
    tables = [_table(facts, index) for index in range(len(facts.tables))]
    busiest = sorted(range(len(tables)), key=lambda index: (index != chosen, -tables[index]["us"]))
    for index in [] if served else busiest[: math.ceil(_EXPLAINED_TIMES_TABLES / len(tables))]:
        tables[index]["why"] = reasons(facts, index)
    data = {
        **summary(facts),
        "served": served,
        "chosen": chosen,
        "outputs": facts.outputs(),
        "skipped": facts.skipped(),
        "choicesNote": CHOICES_NOTE,
        "ranks": [_rank(facts, index) for index in range(len(facts.ranks))],
        "tables": tables,
        "slowest": facts.cost.ranks.number[facts.slowest.place],
        "fullest": facts.cost.ranks.number[facts.fullest.place],
        "gatherUs": plan.gather_us,
        "gatherIsBottleneck": facts.gather_is_bottleneck,
    }
    return Page(f"Plan {plan.id[:12]}", [ASSETS / part for part in _PARTS], data)


def summary(facts: Facts) -> dict[str, Any]:
    return {
        "id": facts.plan.id,
        "size": facts.size(),
        "headlines": facts.headlines(),
        "groupHeaders": GROUP_HEADERS,
        "groups": facts.group_rows(),
    }


def reasons(facts: Facts, table: int) -> dict[str, Any]:
    why = explain(facts.plan, facts.cost, facts.splits, table)
    return {
        "verdict": printable(why.verdict),
        "choices": [choice_cells(facts, why, choice) for choice in why.choices],
        "ruledOut": ruled_out_cells(why),
    }


def _rank(facts: Facts, index: int) -> dict[str, Any]:
    rank = facts.ranks[index]
    group = printable(rank.load.device_group)
    return {
        "name": f"{group}:{rank.load.rank}",
        "label": places([rank.place], 10),
        "group": group,
        "host": rank.host,
        "bytes": rank.used_bytes,
        "capacity": rank.load.capacity_bytes,
        "onDisk": rank.on_disk,
        "us": rank.load.latency_us,
        "othersUs": round(rank.others_us, 6),
    }


def _table(facts: Facts, index: int) -> dict[str, Any]:
    table, grid = facts.tables[index], grid_of(facts, index)
    ys, xs, cells = grid.cells(_MOST_ACROSS)
    devices = {g.name: "disk" if g.on_disk else g.compute_device for g in facts.cost.ranks.groups}
    return {
        "name": printable(table.label),
        "fullName": printable(f"{table.module.path}:{table.spec.name}"),
        "type": table.sharding_type,
        "shape": shape_of(table),
        "where": facts.where(table.regions),
        "rows": table.spec.num_embeddings,
        "bytes": table.bytes,
        "us": round(table.time_us, 6),
        "facts": particulars(facts, index, grid),
        "edges": [ys, xs],
        "tiles": [[devices[cell[0].group], *grid.label(cell)] for cell in chain(*cells)],
        "shards": [[*shard.region, shard.bytes, round(shard.time_us, 6)] for shard in table.shards],
    }
