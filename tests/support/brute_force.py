"""Every placement of a small request, and a hill climb for larger ones.

`evaluate` takes a millisecond, so the product of all tables' splits is summed up in arrays, from
the cost model's price of each split. Whatever is picked from them is then put through `evaluate`,
which must agree.
"""

from functools import reduce
from itertools import combinations, pairwise, product

import numpy as np
import pytest

from shardplan import InvalidRequestError, NoPlanError, evaluate, make_plan
from shardplan._cost import CostModel, GlobalShard, Split, price_splits
from shardplan._schema import ShardingType
from tests.support.checker import WIDTH_STEP, PlacedShard, Spec, check_plan, groups_of, placement_of
from tests.support.requests import TYPES

#: Tables of up to this many rows, or steps of columns, are cut at every one; others on a grid.
EVERY_CUT = 4


def _cuts(count, shards):
    points = sorted({count * part // EVERY_CUT for part in range(EVERY_CUT)} - {0})
    return (list(pairwise([0, *inner, count])) for inner in combinations(points, shards - 1))


def _cut_splits(spec, key):
    (rows, dim), places = spec.shape(key), spec.places(key)
    step = WIDTH_STEP[spec.tables[key]["data_type"]]
    for count in range(2, EVERY_CUT + 1):
        for chosen in combinations(places, count):
            yield "data_parallel", [PlacedShard(0, 0, rows, dim, *place) for place in chosen]
        for chosen in product(places, repeat=count):
            for spans in _cuts(rows, count) if len(set(chosen)) == count else ():
                pairs = zip(spans, chosen, strict=True)
                yield "row_wise", [PlacedShard(a, 0, b - a, dim, *place) for (a, b), place in pairs]
            # The order of a table's columns changes no price.
            for spans in _cuts(dim // step, count) if list(chosen) == sorted(chosen) else ():
                pairs = zip(spans, chosen, strict=True)
                shards = [PlacedShard(0, a * step, rows, (b - a) * step, *p) for (a, b), p in pairs]
                yield "column_wise", shards


def splits_of(spec, key):
    """The ways that `make_plan` may place one table."""

    def allowed(splits):
        return [
            split
            for split in splits
            if not spec.fault(key, *split) and spec.colocated({key: split})
        ]

    def whole(types):
        shards = (PlacedShard(0, 0, *spec.shape(key), *place) for place in spec.places(key))
        return allowed((sharding_type, [shard]) for shard in shards for sharding_type in types)

    return allowed(_cut_splits(spec, key)) + whole(TYPES[:1]) or whole(TYPES[1:])


class BruteForce:
    """`latency_us` has an axis for each table's splits, and is infinite where they do not fit."""

    def __init__(self, request):
        self.request, self.spec = request, Spec(request)
        self.splits = {key: splits_of(self.spec, key) for key in self.spec.tables}
        self.latency_us = self._add_up(CostModel(request))

    def best(self, values=None):
        """The plan with the least of `values`, or the quickest. None if they are all infinite."""
        values = self.latency_us if values is None else values
        if not np.isfinite(values).any():
            return None
        at = np.unravel_index(values.argmin(), values.shape)
        plan = evaluate(self.request, groups_of(self.placement(at)), bound=False)
        assert plan.latency_us == pytest.approx(self.latency_us[at], abs=1e-5)
        return plan

    def placement(self, at):
        return {key: splits[i] for (key, splits), i in zip(self.splits.items(), at, strict=True)}

    def total(self, measure):
        """The sum over the tables of `measure(key, split)`, for every placement."""
        lists = ([measure(key, split) for split in splits] for key, splits in self.splits.items())
        return sum(np.ix_(*lists))

    def _add_up(self, cost):
        priced = {
            key: [self._priced(cost, table, *split) for split in splits]
            for table, (key, splits) in enumerate(self.splits.items())
        }

        def total(measure):
            return sum(np.ix_(*([measure(p) for p in each] for each in priced.values())))

        shared = {charge for each in priced.values() for p in each for charge in p["shared"]}
        gather_us, fits = cost.fixed_us + total(lambda p: p["gather"]), self._colocated()
        clocks = [r if not own else "launcher" for r, own in enumerate(cost.ranks.in_launcher)]
        times = {}  # by module and clock
        for module, (rank, clock) in product(range(len(cost.awaited)), enumerate(clocks)):
            time_us = total(lambda p, at=(module, rank): p["time"][at[1]] * (p["module"] == at[0]))
            for charge in (charge for charge in shared if charge[:2] == (module, rank)):
                paid = total(lambda p, charge=charge: int(charge in p["shared"])) > 0
                time_us, gather_us = time_us + paid * charge[-2], gather_us + paid * charge[-1]
            times[module, clock] = times.get((module, clock), 0) + time_us
        for rank, room in enumerate(cost.room):
            fits = fits & (total(lambda p, rank=rank: p["bytes"][rank]) <= room)
        modules = range(len(cost.awaited))
        slowest_us = reduce(np.maximum, (sum(times[m, clock] for m in modules) for clock in clocks))
        in_turn_us = sum(
            reduce(np.maximum, (times[m, c] * cost.awaited[m, r] for r, c in enumerate(clocks)))
            for m in modules
        )
        #: Whether modules wait for one another in some placement. The exact step leaves that out.
        self.waits = bool((in_turn_us > slowest_us + 1e-9).any())
        return np.where(fits, np.maximum(slowest_us, in_turn_us) + gather_us, np.inf)

    def _priced(self, cost, table, sharding_type, shards):
        numbers = list(self.spec.capacity)
        global_shards = (
            GlobalShard(numbers.index(b.place), b.row, b.rows, b.column, b.columns) for b in shards
        )
        ranks, prices, calls = price_splits(
            cost, [(table, Split(ShardingType(sharding_type), (*global_shards,)))]
        )
        made = list(zip(ranks.tolist(), calls, cost.ranks.site[ranks], strict=True))
        return {
            "time": np.bincount(ranks, prices.time_us, len(numbers)),
            "bytes": np.bincount(ranks, prices.weight_bytes + prices.buffer_bytes, len(numbers)),
            "gather": prices.gather_us.sum(),
            "module": (m := calls[0][0]),
            # What is paid once for a rank: (module, rank, what for, its own time, the launcher's).
            "shared": {(m, r, c, cost.launch_us[m, s], cost.start_us[m, s]) for r, c, s in made}
            | {(m, r, "trip", cost.trip_us[m, s], 0) for r, _, s in made},
        }

    def _colocated(self):
        numbers = list(self.spec.capacity)
        firsts = np.ix_(*([numbers.index(b[0].place) for _, b in f] for f in self.splits.values()))
        labels = [rule.get("colocate") for rule in self.spec.rules.values()]
        together = True
        for (label, rank), (other, other_rank) in combinations(zip(labels, firsts, strict=True), 2):
            if label is not None and label == other:
                together = together & (rank == other_rank)
        return together


def random_split(rng, spec, key):
    """Cut evenly or anywhere, over any ranks. It may be one that the request does not allow."""
    (rows, dim), sharding_type = (
        spec.shape(key),
        rng.choice(spec.rules[key].get("sharding_types", TYPES)),
    )
    places = spec.places(key)
    if sharding_type != "row_wise" or rng.random() < 0.5:
        group = rng.choice(places)[0]
        places = [place for place in places if place[0] == group]
    count = (
        1 if sharding_type == "table_wise" else min(rng.choice([2, 2, 3, 4, 8, 64]), len(places))
    )
    chosen = rng.sample(places, count)
    if sharding_type in ("table_wise", "data_parallel"):
        return sharding_type, [PlacedShard(0, 0, rows, dim, *place) for place in sorted(chosen)]
    step = WIDTH_STEP[spec.tables[key]["data_type"]]
    total = rows if sharding_type == "row_wise" else max(dim // step, 1)
    count = min(count, total)
    even = [total * part // count for part in range(1, count)]
    inner = even if rng.random() < 0.5 else sorted(rng.sample(range(1, total), count - 1))
    pairs = zip(pairwise([0, *inner, total]), chosen, strict=False)
    if sharding_type == "row_wise":
        return sharding_type, [PlacedShard(a, 0, b - a, dim, *place) for (a, b), place in pairs]
    return sharding_type, [
        PlacedShard(0, a * step, rows, (b - a) * step, *place) for (a, b), place in pairs
    ]


def _nudged(rng, spec, key, sharding_type, shards):
    """One shard on another rank, or one cut between rows moved."""
    shards, at = list(shards), rng.randrange(len(shards))
    if sharding_type == "row_wise" and at and rng.random() < 0.7:
        a, b = shards[at - 1 : at + 1]
        rows = min(max(round(a.rows * rng.lognormvariate(0, 0.2)), 1), a.rows + b.rows - 1)
        rest = b._replace(row=a.row + rows, rows=a.rows + b.rows - rows)
        shards[at - 1 : at + 1] = a._replace(rows=rows), rest
    else:
        shards[at] = PlacedShard(*shards[at][:4], *rng.choice(spec.places(key)))
    return sharding_type, shards


def climb(plan, rng, steps):
    """The quickest plan met on a walk from `plan`, which takes any step that is hardly uphill."""
    spec, placement = Spec(plan.request), placement_of(plan)
    best = here = plan
    for _ in range(steps):
        step = {
            key: random_split(rng, spec, key)
            if rng.random() < 0.5
            else _nudged(rng, spec, key, *placement[key])
            for key in rng.choices(list(placement), k=rng.choice([1, 1, 2]))
        }
        if any(_beyond_the_bound(spec, key, *split) for key, split in step.items()):
            continue
        try:
            there = evaluate(plan.request, groups_of(placement | step))
        except InvalidRequestError:
            continue
        if there.latency_us <= here.latency_us * 1.001:
            placement, here = placement | step, there
            best = min(best, here, key=lambda found: found.latency_us)
    return best


def _beyond_the_bound(spec, key, sharding_type, shards):
    """`evaluate` takes a table that is cut in name only, which `make_plan` never gives."""
    count = (
        len(shards) if sharding_type == "column_wise" else len({shard.place for shard in shards})
    )
    return spec.fault(key, sharding_type, shards) or (sharding_type != "table_wise" and count < 2)


def check_against_brute_force(brute):
    request, best = brute.request, brute.best()
    try:
        plan = make_plan(request)
    except NoPlanError as error:
        plan, proved = None, error.proved
    if plan is None:
        assert best is None
        assert proved
        return
    check_plan(plan)
    # Large tables are cut on a grid only, so the planner may do better.
    if best is not None:
        assert plan.lower_bound_us <= best.latency_us
        # With hot rows the exact step is a relaxation, and only a proved plan is promised optimal.
        curved = any(table.access_cdf for _, table in request.model.tables())
        # A cut that was demanded is made even, though an uneven one may be faster.
        demanded = any(
            sharding_type in ("row_wise", "column_wise")
            and "table_wise" not in Spec(request).rules[key].get("sharding_types", ["table_wise"])
            for key, (sharding_type, _) in placement_of(plan).items()
        )
        if not (curved or demanded or brute.waits) or plan.latency_us == plan.lower_bound_us:
            assert plan.latency_us <= best.latency_us + 1e-5
