"""`preferred_sharding_types`: narrow each table to the first preferred type that it can have."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shardplan._cost import Bools, Split
from shardplan._planner.bisection import least
from shardplan._schema import ShardingType, SkippedPreference
from shardplan._search.bound.pricing import Menu
from shardplan._search.fit import fit
from shardplan._sharding import Shardings
from shardplan._sharding.obstacles import obstacle
from shardplan._space.space import KINDS, Space

Wish = tuple[ShardingType, ...]
# Tables that had to give way are each tried again, if they are this few.
_MOST_RETRIED = 24


class Narrowing:
    def __init__(self, shardings: Shardings) -> None:
        self._shardings = shardings
        space = self._space = shardings.space
        request, groups = space.cost.request, space.cost.ranks.groups
        defaults = [
            g.preferred_sharding_types or request.preferred_sharding_types or () for g in groups
        ]
        #: For each table with any, the groups that each of its lists applies in.
        self.wishes: dict[int, dict[Wish, list[int]]] = {}
        for table, rule in enumerate(space.rules):
            own = rule.preferred_sharding_types
            for group, default in enumerate(defaults if own or any(defaults) else ()):
                if wish := default if own is None else own:
                    self.wishes.setdefault(table, {}).setdefault(wish, []).append(group)
        #: For each table, the types that were given up for lack of memory.
        self._given_up: dict[int, frozenset[ShardingType]] = {}
        self._usable = self._usable_alone() if self.wishes else space.permits

    def narrowed(self) -> Shardings:
        """The narrowest space that was found to have a placement; at worst the whole one."""
        size = self._shardings.whole.bytes.min(axis=1)[self._space.unit]
        while not self._fits(self._given_up):
            active = [table for table in self.wishes if self._taken(table, self._given_up)]
            active.sort(key=lambda table: -size[table])
            if not active:
                break

            def frees_enough(count: int, active: list[int] = active) -> bool:
                return self._fits(self._given_up | dict.fromkeys(active[:count], frozenset(KINDS)))

            count = least(frees_enough, 1, len(active)) or len(active)
            self._given_up = self._giving_up(active[:count])
        if len(self._given_up) <= _MOST_RETRIED:
            for table in sorted(self._given_up, key=lambda table: size[table]):
                self._retry(table)
        return self._shardings_for(self._given_up)

    def skipped(self, splits: Mapping[int, Split]) -> Iterator[SkippedPreference]:
        """Each type that stood before the one that a table got, where it was placed."""
        space = self._space
        for table, wishes in self.wishes.items():
            split, (module, spec) = splits[table], space.cost.tables[table]
            placed = {space.cost.ranks.group.item(piece.rank) for piece in split.shards}
            reasons: dict[ShardingType, str] = {}
            for wish, groups in wishes.items():
                before = wish[: wish.index(split.kind)] if split.kind in wish else wish
                for kind in before if placed.intersection(groups) else ():
                    reasons.setdefault(kind, self._reason(table, kind, groups))
            for kind, reason in reasons.items():
                yield SkippedPreference(
                    module=module.path, table=spec.name, sharding_type=kind, reason=reason
                )

    def _reason(self, table: int, kind: ShardingType, groups: list[int]) -> str:
        reasons = [obstacle(self._space, table, kind, group) for group in groups]
        if all(reasons):
            return "; ".join(dict.fromkeys(filter(None, reasons)))
        if self._usable[table, groups, KINDS.index(kind)].any():
            return f"as {kind}, no room was found for it beside the other tables"
        return f"as {kind}, it does not fit in the memory of the ranks that it may use"

    def _usable_alone(self) -> Bools:
        """[table, group, kind]: allowed, of a shape to be so, and small enough on its own."""
        space, usable = self._space, np.zeros_like(self._space.permits)
        for index, kind in enumerate(KINDS):
            shardings = Shardings(
                Space(space.cost, space.permits & (np.arange(len(KINDS)) == index))
            )
            menu, whole = Menu(shardings, np.inf), shardings.whole
            pools = np.zeros(space.call_us.shape, dtype=np.bool_)
            held = menu.holds_weights & ((menu.way == 0) == (kind is ShardingType.TABLE_WISE))
            np.logical_or.at(pools, menu.unit[held], np.isfinite(menu.gather_us[held]))
            if kind in (ShardingType.ROW_WISE, ShardingType.COLUMN_WISE):
                pools &= (whole.bytes.min(axis=1) <= (pools * space.pool_room).sum(axis=1))[:, None]
            pools[space.colocated] = False
            for group in range(usable.shape[1]):
                usable[:, group, index] = pools[space.unit][:, space.pool_group == group].any(
                    axis=1
                )
        # A colocated table is on one rank, so it is whole or cut by columns there.
        together = space.colocated[space.unit]
        usable[together, :, 0] = (space.permits[:, :, 0] & space.full_width)[together]
        by_columns = KINDS.index(ShardingType.COLUMN_WISE)
        cut = space.permits[:, :, by_columns] & (space.most_steps > 0)
        usable[together, :, by_columns] = cut[together]
        return np.asarray(usable & (space.group_reach > 0)[space.unit, :, None])

    def _taken(
        self, table: int, given_up: Mapping[int, Iterable[ShardingType]]
    ) -> list[tuple[ShardingType, list[int]]]:
        """For each of the table's lists, the first type that can be used, and the list's groups."""
        usable, lost, taken = self._usable[table].tolist(), given_up.get(table, ()), []
        for wish, groups in self.wishes[table].items():
            kinds = (
                k for k in wish if k not in lost and any(usable[g][KINDS.index(k)] for g in groups)
            )
            if kind := next(kinds, None):
                taken.append((kind, groups))
        return taken

    def _giving_up(self, tables: Iterable[int]) -> dict[int, frozenset[ShardingType]]:
        given_up = dict(self._given_up)
        for table in tables:
            kinds = {kind for kind, _ in self._taken(table, given_up)}
            given_up[table] = given_up.get(table, frozenset()) | kinds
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
        return fit(self._shardings_for(given_up)).found is not None

    def _shardings_for(self, given_up: Mapping[int, Iterable[ShardingType]]) -> Shardings:
        permits = self._space.permits.copy()
        for table in self.wishes:
            for kind, groups in self._taken(table, given_up):
                index = KINDS.index(kind)
                for group in groups:
                    permits[table, group] = False
                    permits[table, group, index] = self._usable[table, group, index]
        return Shardings(Space(self._space.cost, permits))
