"""Explains why nothing fits, by the narrowest statement that is true."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import numpy as np

from shardplan._cost import Bools, Ints
from shardplan._errors import Refusal
from shardplan._schema import format_bytes
from shardplan._search.bound.pricing import PricingProblem
from shardplan._search.fit import Fit, overflow, tighten, tightest_cut
from shardplan._search.packing import Packing
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._sharding.check import output_faults
from shardplan._sharding.obstacles import full_output_too_large, too_many_rows

# A long list in a message is cut to this many names, and this many reasons.
_NAMED, _MOST_REASONS = 3, 4
_MOST_RANK_SETS = 256


class Diagnosis:
    """Why a request has no plan: its `refusal`, and the units at fault."""

    def __init__(self, shardings: Shardings, closest: Fit) -> None:
        self.shardings, self._closest = shardings, closest
        space = self._space = shardings.space
        self._labels = space.cost.request.model.labels()
        pricing = PricingProblem(shardings, np.inf)
        #: [unit, class]: where its constraints and the kernels let it be.
        self._classes: Bools = np.any([sharding.allowed for sharding in shardings.all], axis=0)
        least = pricing.least(pricing.bytes)
        self._too_large = np.isinf(least)
        uncut = np.where(self._classes, shardings.whole.bytes, np.inf).min(axis=1)
        least = np.where(self._too_large, uncut, np.floor(least))
        least = np.where(np.isinf(least), shardings.whole.least_bytes, least)
        #: [unit]: the least that it takes, with its buffers.
        self.needs: Ints = least.astype(np.int64)
        #: The units at fault, largest first.
        self.units: list[int] = []
        self.refusal = (
            self._output_device()
            or self._ruled_out()
            or self._crowded(np.ones((1, len(space.room)), dtype=np.bool_))
            or self._alone()
            or self._crowded(self._rank_sets())
            or self._unpacked()
        )

    def _output_device(self) -> Refusal | None:
        space, cost = self._space, self._space.cost
        rank = int(space.room.argmin())
        if space.room[rank] >= 0:
            return None
        needed, available = int(cost.fixed_bytes[rank]), int(cost.ranks.capacity[rank])
        if cost.state_bytes[rank]:
            reason = (
                f"{cost.ranks.label(rank)} holds a share of the modules' state_bytes, which with "
                f"its buffers {_amounts('needs', needed, available)}"
            )
            stateful = np.array([module.state_bytes > 0 for module, _ in cost.tables])
            units = np.flatnonzero(stateful[space.table])
            return self._refusal(reason, units, needed, available, constrained=False)
        reason = (
            f"{cost.ranks.label(rank)} is an output device, and the ids and outputs of a batch of "
            f"{cost.batch_size} {_amounts('need', needed, available)}"
        )
        units = np.flatnonzero(np.array(cost.ranks.output_ranks)[cost.module[space.table]] == rank)
        return self._refusal(reason, units, needed, available, constrained=False)

    def _ruled_out(self) -> Refusal | None:
        space = self._space
        units = np.flatnonzero(~self._classes.any(axis=1))
        if not len(units):
            return None
        members = space.members[units[0]]
        reasons = {
            reason: None
            for table in members
            for group in range(len(space.cost.ranks.groups))
            for sharding_type in space.rules[table].sharding_types or SHARDINGS
            if (reason := self.shardings.obstacle(table, sharding_type, group))
        }
        reason = (
            f"no rank can take {self._named(members)}: {'; '.join(list(reasons)[:_MOST_REASONS])}"
        )
        return self._refusal(reason, units, int(self.needs[units].sum()), 0)

    def _alone(self) -> Refusal | None:
        units = np.flatnonzero(self._too_large)
        if not len(units):
            return None
        space, unit = self._space, int(units[self.needs[units].argmax()])
        rooms = space.room[self._classes[unit, space.rank_class] & space.eligible(unit)]
        needed, available = int(self.needs[unit]), int(rooms.max())
        members = space.members[unit]
        why, what = "no way to cut it is allowed", "it"
        if space.colocated[unit]:
            why = f"colocate {space.rules[members[0]].colocate!r} holds it to one rank"
        elif cut := tightest_cut(Packing(self.shardings), unit):
            why, what = "it is too large however it is cut", "its largest part"
            held = np.bincount([load[0] for load in cut.loads], [load[2] for load in cut.loads])
            needed = max(int(held.max()), available + 1)
        others = f" ({len(units) - 1} more do not fit either)" if len(units) > 1 else ""
        reason = (
            f"{self._named(members)} fits on no rank{others}, and {why}. With its buffers {what} "
            f"{_amounts('needs', needed, available)} on the largest rank that it may use"
        )
        return self._refusal(reason, units, needed, available)

    def _rank_sets(self) -> Bools:
        """The sets of ranks that some unit is held to, and each device group."""
        space = self._space
        limits = np.unique(np.column_stack([space.pattern, self._classes]), axis=0)[
            :_MOST_RANK_SETS
        ]
        sets = space.patterns[limits[:, 0]] & limits[:, 1:].astype(np.bool_)[:, space.rank_class]
        groups = space.cost.ranks.group == np.arange(len(space.cost.ranks.groups))[:, None]
        return np.vstack([sets, groups])

    def _crowded(self, rank_sets: Bools) -> Refusal | None:
        """The set of ranks that is shortest of what the units held to it need."""
        space, worst = self._space, None
        for ranks in rank_sets:
            outside = [space.patterns[:, r[~ranks[r]]].any(axis=1) for r in space.class_ranks]
            held = ~(np.stack(outside, axis=1)[space.pattern] & self._classes).any(axis=1)
            needed, available = int(self.needs[held].sum()), int(space.room[ranks].sum())
            if needed - available > (worst[2] - worst[3] if worst else 0):
                worst = ranks, np.flatnonzero(held), needed, available
        if worst is None:
            return None
        ranks, units, needed, available = worst
        where = "all ranks together" if ranks.all() else self._places(ranks)
        verb = "needs" if len(self._tables(units)) == 1 else "need"
        reason = (
            f"{self._named(self._tables(units))}, with buffers, "
            f"{_amounts(verb, needed, available)} in {where}"
        )
        return self._refusal(reason, units, needed, available, constrained=not ranks.all())

    def _unpacked(self) -> Refusal:
        space, packing = self._space, self._closest.packing
        needed, available = int(self.needs.sum()), int(space.room.sum())
        units: Iterable[int] = range(len(space.members))
        short = 0
        if packing is not None:
            tighten(packing)
            short = overflow(packing)
            overfull = np.flatnonzero(packing.free < 0).tolist()
            over = [unit for rank in overfull for unit in packing.units_on(rank)]
            left_out = (unit for unit, option in enumerate(packing.options) if not option)
            units = {*over, *left_out} or units
        reason = (
            f"the tables need at least {format_bytes(needed)} and the ranks have "
            f"{format_bytes(available)}, but the shards that are allowed do not pack into them"
        )
        at_fault = np.array(sorted(units), dtype=np.int64)
        if short:
            reason += (
                f". The closest packing is {format_bytes(short)} over, with "
                f"{self._named(self._tables(at_fault))}"
            )
        if packing is not None and (limit := next(self._kernel_limits(packing, at_fault), None)):
            reason += f". A kernel's limit also binds: {limit}"
        refusal = self._refusal(reason, at_fault, needed, available)
        return refusal.model_copy(
            update={"proved": self._closest.impossible, "shortfall_bytes": short}
        )

    def _kernel_limits(self, packing: Packing, units: Ints) -> Iterator[str]:
        """The limits that the closest packing breaks, or that narrow these units' choices."""
        space = self._space
        if splits := packing.splits():
            yield from output_faults(space.cost, splits)
        reached = np.isin(space.unit, units)[:, None] & (space.group_reach[space.unit] > 0)
        for obstacle in (too_many_rows(space), full_output_too_large(space)):
            met = np.argwhere(obstacle.applies & reached).tolist()
            yield from filter(None, starmap(obstacle.reason, met))

    def _refusal(
        self, reason: str, units: Ints, needed: int, available: int, *, constrained: bool = True
    ) -> Refusal:
        self.units = self._largest_first(units)
        tables = self._tables(units)
        keys = {
            key: None
            for table in (tables if constrained else ())
            for field, key in self._space.rules[table].sources
            if field != "preferred_sharding_types"
        }
        if keys:
            reason += f". The constraints that bind are {_listed([repr(key) for key in keys])}"
        return Refusal(
            reason=reason + ".",
            proved=True,
            tables=tuple(self._labels[table] for table in tables),
            constraints=tuple(keys),
            needed_bytes=needed,
            available_bytes=available,
            shortfall_bytes=max(needed - available, 0),
        )

    def _largest_first(self, units: Ints) -> list[int]:
        return list(units[np.argsort(-self.needs[units], kind="stable")].tolist())

    def _tables(self, units: Ints) -> list[int]:
        return [table for unit in self._largest_first(units) for table in self._space.members[unit]]

    def _named(self, tables: Sequence[int]) -> str:
        return named([self._labels[table] for table in tables])

    def _places(self, ranks: Bools) -> str:
        every, places = self._space.cost.ranks, []
        for index, group in enumerate(every.groups):
            local = every.local[ranks & (every.group == index)].tolist()
            if len(local) == group.world_size:
                places.append(repr(group.name))
            elif local:
                places.append(f"rank {_listed([str(rank) for rank in local])} of {group.name!r}")
        return _listed(places)


def named(labels: Sequence[str]) -> str:
    return ("table " if len(labels) == 1 else "tables ") + _listed([repr(name) for name in labels])


def _listed(words: Sequence[str]) -> str:
    if len(words) > _NAMED + 1:
        words = [*words[:_NAMED], f"{len(words) - _NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _amounts(verb: str, needed: int, available: int) -> str:
    return (
        f"{verb} {format_bytes(needed)} ({needed} bytes), which is "
        f"{format_bytes(needed - available)} more than the {format_bytes(available)} "
        f"({available} bytes) available"
    )
