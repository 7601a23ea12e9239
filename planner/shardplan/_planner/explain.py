"""Why a table is where it is: what its other choices would cost, or what rules them out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardplan._cost import CostModel, Split, add_up
from shardplan._planner.alternatives import alternatives
from shardplan._schema import Plan, ShardingType

# Latencies that differ by less than this part are called equal.
_TIE = 5e-4


class Choice(NamedTuple):
    """A place for the table, and the plan's latency with all other tables left where they are."""

    split: Split
    latency_us: float


class RuledOut(NamedTuple):
    """A sharding type that the table cannot have in a device group, and why."""

    sharding_type: ShardingType
    device_group: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """Why one table is where it is: a verdict in words, and its other choices."""

    verdict: str
    #: The plan's own, and then the others from the fastest.
    choices: list[Choice]
    ruled_out: list[RuledOut]


def explain(plan: Plan, cost: CostModel, splits: Mapping[int, Split], table: int) -> Explanation:
    here = Choice(splits[table], add_up(cost, splits).latency_us)
    others, ruled_out = [], []
    held = {cost.ranks.group_of(shard.rank).name for shard in here.split.shards}
    for (sharding_type, group), found in alternatives(cost, splits, table).items():
        if isinstance(found, str):
            # Choices are tried one group at a time, so the table's own may be among the failures.
            own = sharding_type is here.split.sharding_type and (group in held or len(held) > 1)
            if not own:
                ruled_out.append(RuledOut(sharding_type, group, found))
        # The same type on the same ranks is another choice only if its cuts are better.
        elif _outline(found[0]) != _outline(here.split) or found[1] < here.latency_us * (1 - _TIE):
            others.append(Choice(*found))
    choices = [here, *sorted(others, key=lambda choice: choice.latency_us)]
    sentences = [
        *_constraints_and_skips(plan, cost, table),
        _comparison(plan, cost, table, choices),
    ]
    if abs(here.latency_us - plan.latency_us) > _TIE * plan.latency_us:
        sentences.append("The plan was priced by another version, so its own latency differs.")
    return Explanation(" ".join(sentences), choices, ruled_out)


def _outline(split: Split) -> tuple[ShardingType, list[int]]:
    return split.sharding_type, sorted(shard.rank for shard in split.shards)


def _constraints_and_skips(plan: Plan, cost: CostModel, table: int) -> Iterator[str]:
    rule = plan.request.rules()[table]
    by_key: dict[str, list[str]] = {}
    for field, key in rule.sources:
        value = getattr(rule, field)
        text = repr(value) if isinstance(value, str) else f"[{', '.join(map(str, value))}]"
        by_key.setdefault(key, []).append(f"{field} {text}")
    for key, fields in by_key.items():
        yield f"Constraint {key!r} sets {' and '.join(fields)}."
    module, spec = cost.tables[table]
    for skip in plan.preferences.skipped if plan.preferences else ():
        if (skip.module, skip.table) == (module.path, spec.name):
            yield f"The preferred {skip.sharding_type} was skipped: {skip.reason.rstrip('.')}."


def _comparison(plan: Plan, cost: CostModel, table: int, choices: list[Choice]) -> str:
    here, *others = choices
    if not others:
        return "No other choice fits beside the other tables and is allowed."
    best = others[0]
    groups = dict.fromkeys(cost.ranks.ids[shard.rank][0] for shard in best.split.shards)
    name = f"{best.split.sharding_type} in {' and '.join(groups)}"
    change = best.latency_us / here.latency_us - 1
    if abs(change) <= _TIE:
        return f"It is among the fastest choices: {name} would do as well."
    if change < 0:
        because = _why_slower(plan, cost, table, choices)
        return f"As {name} it would save {-change:.1%} of the latency{because}."
    loss = f"add {change:.1%} to" if change < 2 else f"give {change + 1:,.1f} times"
    return f"It is the fastest choice found. The next, {name}, would {loss} the latency."


def _why_slower(plan: Plan, cost: CostModel, table: int, choices: list[Choice]) -> str:
    """What the request puts before latency, if anything."""
    here, best = choices[0].split, choices[1].split
    preferred = (
        plan.request.rules()[table].preferred_sharding_types
        or cost.ranks.group_of(here.shards[0].rank).preferred_sharding_types
        or plan.request.preferred_sharding_types
        or ()
    )
    if (
        plan.preferences
        and here.sharding_type in preferred
        and best.sharding_type is not here.sharding_type
    ):
        return f", but {here.sharding_type} is preferred"
    return ", but a replan gives up some latency to copy fewer bytes" if plan.replan else ""
