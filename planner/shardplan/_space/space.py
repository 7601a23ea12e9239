"""The search space: a request as arrays over units and rank classes.

A unit is what is placed in one step: a table, or all the tables of a `colocate` label. A rank
class is a set of ranks that the bound treats as interchangeable.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardplan._cost import (
    Bools,
    CostModel,
    Floats,
    Ints,
    Option,
    Split,
    call_outputs,
    distinct,
    price_splits,
)
from shardplan._schema import MAX_COUNT, column_step, max_columns, width_fault

# Beyond this many classes, ranks are no longer told apart by their memory or by who may use them.
_MOST_CLASSES = 16


class Prices(NamedTuple):
    """Shadow prices: the latency that a microsecond of a rank's time is worth, and a byte."""

    #: [class]
    time: Floats
    bytes: Floats


class Space:
    """A request's units and rank classes, and which ranks and widths each unit may use."""

    def __init__(self, cost: CostModel) -> None:
        self.cost, self.room = cost, cost.room
        #: Whether the plan is for stock TorchRec.
        self.stock = cost.request.target == "torchrec"
        self.rules = cost.request.rules()
        #: [group]: the most rows of a table, and elements of an output, that its kernels take.
        self.max_count = np.array([MAX_COUNT[g.compute_device] for g in cost.ranks.groups])
        #: [table]: the most rows in its output.
        self.output_rows = cost.output_rows(np.arange(len(cost.tables)), cost.batch_size)
        self._read_widths()
        self._form_units()
        self._form_classes()
        #: [unit]: the kernel call of its first table, at full width.
        self.calls = cost.calls(self.table, cost.dim[self.table])
        #: [unit]: the elements that it adds to that call's output.
        self.elements = self._elements()
        #: Whether some module's output is too large for one kernel call on some rank.
        self.large_outputs = bool(
            np.bincount(cost.module, self.output_rows * cost.dim).max() > self.max_count.min()
        )
        #: [unit]: some units of which no rank with a limit on outputs can have two at full width.
        self.rivals = self._rivals()
        #: [unit, class]: that call and its module's round trip.
        self.call_us = cost.call_us[cost.module[self.table]][:, self.class_site]
        #: [class]: the least that a rank pays for being used at all.
        self.first_call_us = self.call_us.min(axis=0)
        #: [class]: the least that using a rank adds to the gather.
        self.start_us = cost.start_us[:, self.class_site].min(axis=0)
        #: [class]: the class on whose ranks' clocks its time runs.
        self.class_clock = self.rank_class[cost.ranks.clock[self.class_first]]

    def eligible(self, unit: int) -> Bools:
        """[rank]: where the unit's constraints let it be."""
        return np.asarray(self.patterns[self.pattern[unit]])

    def uniform_prices(self, time: float, size: float) -> Prices:
        """The same prices in every rank class."""
        return Prices(np.full(len(self.class_size), time), np.full(len(self.class_size), size))

    def options(self, unit: int, splits: Sequence[Split]) -> list[Option]:
        """Price some splits of a unit of one table."""
        return self.options_of([(unit, (split,)) for split in splits])

    def options_of(self, placed: Sequence[tuple[int, Sequence[Split]]]) -> list[Option]:
        """Price `(unit, a split for each of its tables)`, all in one pass."""
        if not placed:
            return []
        pairs = [pair for u, splits in placed for pair in zip(self.members[u], splits, strict=True)]
        rank, costs, kernels = price_splits(self.cost, pairs)
        ranks, gathers = rank.tolist(), costs.gather_us.tolist()
        sizes = (costs.weight_bytes + costs.buffer_bytes).tolist()
        loads = list(zip(ranks, costs.time_us.tolist(), sizes, strict=True))
        calls = list(zip(ranks, kernels, strict=True))
        elements = call_outputs(self.cost, pairs) if self.large_outputs else ()
        outputs = list(zip(ranks, kernels, elements, strict=False))
        options, start = [], 0
        for _, splits in placed:
            span = slice(start, start + sum(len(split.shards) for split in splits))
            listed = tuple(splits), tuple(loads[span]), tuple(calls[span])
            options.append(Option(*listed, sum(gathers[span]), tuple(outputs[span])))
            start = span.stop
        return options

    def _read_widths(self) -> None:
        devices = [group.compute_device for group in self.cost.ranks.groups]
        shapes = [(table.data_type, table.embedding_dim) for _, table in self.cost.tables]
        firsts, index = distinct(shapes)
        steps, whole, widest = [], [], []
        for data_type, dim in (shapes[table] for table in firsts):
            steps.append(column_step(data_type))
            whole.append([not width_fault(data_type, dim, dim, device) for device in devices])
            widest.append([min(dim, max_columns(data_type, device) or dim) for device in devices])
        #: [table]: shards' widths are multiples of this.
        self.step = np.array(steps)[index]
        #: [table, group]: whether the kernel takes the table's full width.
        self.full_width = np.array(whole)[index]
        columns = np.minimum(np.array(widest)[index], (self.cost.dim - 1)[:, None])
        columns = np.minimum(columns, self.max_count // np.maximum(self.output_rows, 1)[:, None])
        #: [table, group]: the widest column-wise shard, in steps. Under 1 where there is none.
        self.most_steps = np.where(
            (self.cost.dim % self.step == 0)[:, None], columns // self.step[:, None], 0
        )

    def _elements(self) -> Ints:
        cost = self.cost
        first = self.table[self.unit]
        same_call = (cost.module == cost.module[first]) & (
            cost.pooled | (cost.dim == cost.dim[first])
        )
        return np.bincount(self.unit, self.output_rows * cost.dim * same_call).astype(np.int64)

    def _rivals(self) -> Bools:
        """[unit]: whether it takes over half of one call's output, for the call that has most such
        units."""
        large = (2 * self.elements > self.max_count.min()) & ~self.colocated
        calls = Counter(self.calls[unit] for unit in np.flatnonzero(large))
        busiest = max(calls, key=calls.__getitem__, default=None)
        return np.asarray(large & [call == busiest for call in self.calls])

    def _form_units(self) -> None:
        units: dict[object, list[int]] = {}
        for table, rule in enumerate(self.rules):
            units.setdefault(table if rule.colocate is None else rule.colocate, []).append(table)
        #: [unit]: its tables.
        self.members = list(units.values())
        #: [unit]: its first table.
        self.table = np.array([members[0] for members in self.members])
        self.colocated = np.array([isinstance(key, str) for key in units])
        #: [table]: its unit.
        self.unit = np.zeros(len(self.rules), dtype=np.int64)
        for unit, members in enumerate(self.members):
            for table in members:
                self.unit[table] = unit
        limits = [(rule.device_group, rule.ranks) for rule in self.rules]
        firsts, pattern = distinct(tuple([limits[t] for t in tables]) for tables in self.members)
        #: [pattern, rank]: the sets of ranks that units are held to; and [unit]: which is its own.
        self.patterns = np.array([self._eligible(self.members[unit]) for unit in firsts])
        self.pattern = pattern

    def _eligible(self, members: Sequence[int]) -> Bools:
        ranks = self.cost.ranks
        eligible = np.ones(ranks.count, dtype=np.bool_)
        for rule in {self.rules[table] for table in members}:
            if rule.device_group is not None:
                named = np.array([group.name in rule.device_group for group in ranks.groups])
                eligible &= named[ranks.group]
            if rule.ranks is not None:
                eligible &= np.isin(ranks.local, rule.ranks)
        return eligible

    def _form_classes(self) -> None:
        ranks = self.cost.ranks
        sites, users = ranks.site.tolist(), [column.tobytes() for column in self.patterns.T]
        for traits in ((sites, users, self.room.tolist()), (sites, users), (sites,)):
            firsts, rank_class = distinct(zip(*traits, strict=True))
            if len(firsts) <= _MOST_CLASSES:
                break
        #: [rank]: its class. The arrays below are by class.
        self.rank_class = rank_class
        self.class_ranks = [np.flatnonzero(rank_class == index) for index in range(len(firsts))]
        self.class_first = np.array(firsts)
        self.class_site, self.class_group = (
            ranks.site[self.class_first],
            ranks.group[self.class_first],
        )
        self.class_max_count = self.max_count[self.class_group]
        self.class_size = np.bincount(self.rank_class)
        self.class_room = np.bincount(self.rank_class, self.room)
        self.class_most_room = np.array([self.room[members].max() for members in self.class_ranks])
        reach = np.stack([self.patterns[:, r].sum(axis=1) for r in self.class_ranks], axis=1)
        #: [unit, class]: whether any of the class's ranks is eligible.
        self.reaches = (reach > 0)[self.pattern]
        by_group = [reach[:, self.class_group == g].sum(axis=1) for g in range(len(ranks.groups))]
        #: [unit, group]: how many of the group's ranks are eligible.
        self.group_reach = np.stack(by_group, axis=1)[self.pattern]
