"""`preferred_sharding_types`: narrow each table to the first preferred type that it can have."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shardplan._cost import Bools, Split
from shardplan._schema import ShardingType, SkippedPreference
from shardplan._search.bisection import least
from shardplan._search.bound.pricing import PricingProblem
from shardplan._search.fit import BRIEF, fit
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._sharding.base import Permits

#: One list of preferred types, in order.
PreferredTypes = tuple[ShardingType, ...]
# Tables that had to give way are each tried again, if they are this few.
_MOST_RETRIED = 24


class Narrowing:
    """Narrows each table's permitted types to its preferred one, as far as memory allows."""

    def __init__(self, shardings: Shardings) -> None:
        self._shardings = shardings
        space = self._space = shardings.space
        request, groups = space.cost.request, space.cost.ranks.groups
        fallback = request.preferred_sharding_types or ()
        defaults = [group.preferred_sharding_types or fallback for group in groups]
        #: For each table with any, the groups that each of its lists applies in.
        self.preferences: dict[int, dict[PreferredTypes, list[int]]] = {}
        for table, rule in enumerate(space.rules):
            own = rule.preferred_sharding_types
            for group, default in enumerate(defaults if own or any(defaults) else ()):
                if preferred := default if own is None else own:
                    self.preferences.setdefault(table, {}).setdefault(preferred, []).append(group)
        #: For each table, the types that were given up for lack of memory.
        self._given_up: dict[int, frozenset[ShardingType]] = {}
        self._usable = {
            sharding_type: self._usable_alone(sharding_type)
            for sharding_type in SHARDINGS
            if self.preferences
        }

    def narrowed(self) -> Shardings:
        """The narrowest space that was found to have a placement; at worst the whole one."""
        size = self._shardings.whole.least_bytes[self._space.unit]
        while not self._fits(self._given_up):
            active = [table for table in self.preferences if self._taken(table, self._given_up)]
            active.sort(key=lambda table: -size[table])
            if not active:
                break

            def frees_enough(count: int, active: list[int] = active) -> bool:
                everything = dict.fromkeys(active[:count], frozenset(SHARDINGS))
                return self._fits(self._given_up | everything)

            count = least(frees_enough, 1, len(active)) or len(active)
            self._given_up = self._giving_up(active[:count])
        if len(self._given_up) <= _MOST_RETRIED:
            for table in sorted(self._given_up, key=lambda table: size[table]):
                self._retry(table)
        return self._shardings_for(self._given_up)

    def skipped(self, splits: Mapping[int, Split]) -> Iterator[SkippedPreference]:
        """Each type that stood before the one that a table got, where it was placed."""
        space = self._space
        for table, preferences in self.preferences.items():
            split, (module, spec) = splits[table], space.cost.tables[table]
            placed = {space.cost.ranks.group.item(shard.rank) for shard in split.shards}
            reasons: dict[ShardingType, str] = {}
            for preferred, groups in preferences.items():
                before = (
                    preferred[: preferred.index(split.sharding_type)]
                    if split.sharding_type in preferred
                    else preferred
                )
                for sharding_type in before if placed.intersection(groups) else ():
                    reasons.setdefault(sharding_type, self._reason(table, sharding_type, groups))
            for sharding_type, reason in reasons.items():
                yield SkippedPreference(
                    module=module.path, table=spec.name, sharding_type=sharding_type, reason=reason
                )

    def _reason(self, table: int, sharding_type: ShardingType, groups: list[int]) -> str:
        reasons = [self._shardings.obstacle(table, sharding_type, group) for group in groups]
        if all(reasons):
            return "; ".join(dict.fromkeys(filter(None, reasons)))
        if self._usable[sharding_type][table, groups].any():
            return f"as {sharding_type}, no room was found for it beside the other tables"
        return f"as {sharding_type}, it does not fit in the memory of the ranks that it may use"

    def _usable_alone(self, sharding_type: ShardingType) -> Bools:
        """[table, group]: where a table could have this type, if it had the ranks to itself."""
        space, permits = self._space, self._shardings.permits
        only = {other: np.zeros_like(permits[sharding_type]) for other in permits} | {
            sharding_type: permits[sharding_type]
        }
        shardings = Shardings(space, only)
        pricing, whole, sharding = (
            PricingProblem(shardings, np.inf),
            shardings.whole,
            shardings.by_type[sharding_type],
        )
        classes = np.zeros(space.call_us.shape, dtype=np.bool_)
        held = pricing.holds_weights & (pricing.whole == (sharding is whole))
        np.logical_or.at(classes, pricing.unit[held], np.isfinite(pricing.gather_us[held]))
        if not sharding.replicates:
            room = np.where(classes, space.class_room, 0).sum(axis=1)
            classes &= (whole.least_bytes <= room)[:, None]
        groups = range(len(space.cost.ranks.groups))
        fits = np.stack([classes[:, space.class_group == g].any(axis=1) for g in groups], axis=1)
        # A colocated table's memory is its unit's, which is not tested here.
        return np.asarray(sharding.possible & (fits | space.colocated[:, None])[space.unit])

    def _taken(
        self, table: int, given_up: Mapping[int, Iterable[ShardingType]]
    ) -> list[tuple[ShardingType, list[int]]]:
        """For each of the table's lists, the first type that can be used, and the list's groups."""
        lost, taken = given_up.get(table, ()), []
        for preferred, groups in self.preferences[table].items():
            left = (sharding_type for sharding_type in preferred if sharding_type not in lost)
            types = (k for k in left if any(self._usable[k].item(table, g) for g in groups))
            if sharding_type := next(types, None):
                taken.append((sharding_type, groups))
        return taken

    def _giving_up(self, tables: Iterable[int]) -> dict[int, frozenset[ShardingType]]:
        given_up = dict(self._given_up)
        for table in tables:
            types = {sharding_type for sharding_type, _ in self._taken(table, given_up)}
            given_up[table] = given_up.get(table, frozenset()) | types
        return given_up

    def _retry(self, table: int) -> None:
        """Take back as much as fits of what one table gave up."""
        final = self._given_up
        self._given_up = final | {table: frozenset()}
        while self._given_up[table] < final[table]:
            if self._fits(self._given_up):
                return
            self._given_up = self._giving_up([table])
        self._given_up = final

    def _fits(self, given_up: Mapping[int, Iterable[ShardingType]]) -> bool:
        return fit(self._shardings_for(given_up), BRIEF).found is not None

    def _shardings_for(self, given_up: Mapping[int, Iterable[ShardingType]]) -> Shardings:
        permits: Permits = {
            sharding_type: old.copy() for sharding_type, old in self._shardings.permits.items()
        }
        for table in self.preferences:
            for sharding_type, groups in self._taken(table, given_up):
                for group in groups:
                    for permitted in permits.values():
                        permitted[table, group] = False
                    permits[sharding_type][table, group] = self._usable[sharding_type][table, group]
        return Shardings(self._space, permits)
