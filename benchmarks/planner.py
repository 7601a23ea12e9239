"""The planner beside TorchRec's and two rules of thumb: `python -m benchmarks.planner [--help]`.

Every public model is planned on every topology of `scenarios.py`, at batch 512. All latencies are
predictions of shardplan's own cost model, by `evaluate`; `benchmarks.predictions` checks that model
against the clock. "Net" figures leave out what every plan pays: the cheapest kernel call, and each
table's cheapest gather.

**Peers.** TorchRec runs as `shard_quant_model` runs it, and twice with the batch size and pooling
factors: table-wise only, and all types. The quickest that fits counts. It is told each rank's room
for shards. Its estimate of bytes is not FBGEMM's, so it is run again with less where its plan
overfills a rank, and with more where it finds none. It cannot mix device types, so on mixed
topologies it is given the tables that each rule of thumb (`baselines.py`) leaves on the GPUs, and
the rule places the rest.

**Time** is CPU seconds from a parsed request, or a built meta model, to a plan; the least of three
runs where a run takes under half a second. TorchRec's table-wise pass is timed over all the tables,
on the topology's GPUs with ample memory. Its search over all types is timed as it was run for its
plan, so on mixed topologies over fewer tables than ours. That search grows with tables² x ranks.
Beyond 200 tables on 8 GPUs, or 30 on 64, it is left out unless `--all` is given.

**Growth** plans random, distinct tables in new processes (`planner_growth.py`).
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks import planner_growth
from benchmarks.baselines import RULES, Baselines, Splits, as_groups
from benchmarks.scenarios import TOPOLOGIES, models, scenario, table_count
from benchmarks.stock_planner import (
    ALL_TYPES,
    DEFAULT,
    TABLE_WISE,
    Setting,
    meta_model,
    quiet,
    stock_plan,
)
from shardplan import InvalidRequestError, Request, evaluate, make_plan
from shardplan._cost import CostModel
from shardplan._search.bound.branching import Bound
from shardplan._sharding import Shardings
from shardplan._space.space import Space
from shardplan_torch import from_torchrec

#: By the number of GPUs: the most tables in a search over all types, without `--all`.
MOST_SEARCHED = {8: 200, 64: 30}
#: The most runs of one setting, in search of the memory at which TorchRec's plan really fits;
#: and the same for models of `MANY_TABLES`, without `--all`.
MOST_RUNS, MOST_SLOW_RUNS = 5, 3
AMPLE_BYTES = 1 << 46
FEW_RANKS, MANY_TABLES = 10, 170
PEERS = ("TorchRec", *RULES)

#: A latency, or why there is none.
Priced = float | str
# Building one takes as long as a table-wise pass, and the planner does not change it.
_meta_model = functools.cache(meta_model)


class Case(NamedTuple):
    """What was measured of one model on one topology."""

    model: str
    topology: str
    tables: int
    ranks: int
    latency_us: float
    bound_us: float
    shared_us: float
    peers: dict[str, Priced]
    seconds: float
    table_wise_seconds: float
    #: None where the search was left out.
    all_types_seconds: float | None

    @property
    def gap(self) -> float:
        return self.latency_us / self.bound_us

    @property
    def net_gap(self) -> float:
        return (self.latency_us - self.shared_us) / (self.bound_us - self.shared_us)

    @property
    def name(self) -> str:
        return f"{self.model} on {self.topology}"


class Stock:
    """TorchRec's planner on one request's GPUs, with the tables in `elsewhere` already placed."""

    def __init__(self, cost: CostModel, elsewhere: Splits) -> None:
        self._request, self._elsewhere = cost.request, as_groups(cost, elsewhere)
        self._room = cost.room[cost.ranks.group == 0].tolist()
        tables = [pair for index, pair in enumerate(cost.tables) if index not in elsewhere]
        self._part = _with_tables(cost.request, {(m.path, t.name) for m, t in tables})
        self._meta = _meta_model(self._part.model)
        #: The part of each rank's room that TorchRec is told of. One that worked is kept.
        self._offer = 1.0
        #: The first run of each search over all types.
        self.search_seconds: list[float] = []

    def latency(self, setting: Setting, most_runs: int) -> Priced:
        too_little, too_much, offer = 0.0, math.inf, self._offer
        for run in range(most_runs):
            room = [int(size * offer) for size in self._room]
            plan, seconds = stock_plan(self._part, setting, room, self._meta)
            if setting is ALL_TYPES and run == 0:
                self.search_seconds.append(seconds)
            if plan is None:
                too_little, step = offer, offer * 1.5
            elif (latency_us := self._price(plan)) is None:
                too_much, step = offer, offer * 0.88
            else:
                self._offer = offer
                return latency_us
            offer = step if too_little < step < too_much else (too_little + too_much) / 2
        return "no plan" if too_much == math.inf else "overfills"

    def _price(self, plan: Any) -> float | None:
        groups = from_torchrec(plan, self._request)
        try:
            return evaluate(self._request, groups + self._elsewhere).latency_us
        except InvalidRequestError as error:
            if "over its capacity" not in str(error) and "fewer than 2^31" not in str(error):
                raise
            return None

    def table_wise_seconds(self) -> float:
        ample = [AMPLE_BYTES] * len(self._room)
        return _least_seconds(
            lambda: stock_plan(self._part, TABLE_WISE, ample, self._meta).cpu_seconds
        )


def _with_tables(request: Request, kept: set[tuple[str, str]]) -> Request:
    modules = request.model.model_dump(mode="json")["modules"]
    for module in modules:
        module["tables"] = [t for t in module["tables"] if (module["path"], t["name"]) in kept]
    return request.model_copy(update={"model": {"modules": [m for m in modules if m["tables"]]}})


def _least_seconds(run: Callable[[], float], first: float | None = None) -> float:
    first = run() if first is None else first
    return first if first >= 0.5 else min(first, run(), run())


def _quickest(results: Iterable[Priced]) -> Priced:
    """The least latency, or else the failure that came nearest to a plan."""
    found = list(results)
    latencies = [result for result in found if not isinstance(result, str)]
    return min(latencies) if latencies else max(map(str, found), default="no plan")


def _our_seconds(request: Request) -> float:
    start = time.process_time()
    make_plan(request)
    return time.process_time() - start


def measure(name: str, model: dict[str, Any], topology: str, all_searches: bool) -> Case:
    request = scenario(model, topology)
    start = time.process_time()
    plan = make_plan(request)
    seconds = _least_seconds(lambda: _our_seconds(request), time.process_time() - start)
    cost = CostModel(request)
    baselines = Baselines(cost)
    placed = {rule: baselines.place(key) for rule, key in RULES.items()}
    peers: dict[str, Priced] = {
        rule: evaluate(request, as_groups(cost, splits)).latency_us if splits else "no plan"
        for rule, splits in placed.items()
    }
    whole = Stock(cost, {})
    gpus, _, cpus = TOPOLOGIES[topology]
    stocks = [Stock(cost, part) for part in _cpu_parts(cost, placed.values())] if cpus else [whole]
    searches = all_searches or table_count(model) <= MOST_SEARCHED[gpus]
    settings = [TABLE_WISE, DEFAULT, ALL_TYPES] if searches else [TABLE_WISE, DEFAULT]
    runs = MOST_RUNS if all_searches or table_count(model) < MANY_TABLES else MOST_SLOW_RUNS
    peers["TorchRec"] = _quickest(stock.latency(s, runs) for stock in stocks for s in settings)
    return Case(
        model=name,
        topology=topology,
        tables=table_count(model),
        ranks=cost.ranks.count,
        latency_us=plan.latency_us,
        bound_us=plan.lower_bound_us,
        shared_us=float(cost.call_us.min()) + Bound(Shardings(Space(cost))).least_gather_us,
        peers=peers,
        seconds=seconds,
        table_wise_seconds=whole.table_wise_seconds(),
        all_types_seconds=max((s for stock in stocks for s in stock.search_seconds), default=None),
    )


def _cpu_parts(cost: CostModel, placements: Iterable[Splits | None]) -> list[Splits]:
    """The distinct sets of tables that were sent to CPUs, where they leave any to the GPUs."""
    parts = {}
    for splits in filter(None, placements):
        part = {t: split for t, split in splits.items() if cost.ranks.group[split.shards[0].rank]}
        if len(part) < len(splits):
            parts[frozenset(part)] = part
    return list(parts.values())


def _ratio(priced: Priced, ours: float) -> str:
    return priced if isinstance(priced, str) else f"{priced / ours:.3f}"


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _header(left: Sequence[str], right: Sequence[str]) -> None:
    print()
    _row(*left, *right)
    print("|" + "---|" * len(left) + "--:|" * len(right))


def report_cases(options: argparse.Namespace) -> list[Case]:
    figures = ["Tables", "Latency µs", "÷ bound", "Net", *(f"{peer} ÷ ours" for peer in PEERS)]
    _header(["Topology", "Model"], [*figures, "Ours s", "Table-wise s", "All types s"])
    cases, known = [], models()
    for topology in options.topologies:
        for name in options.models or known:
            case = measure(name, known[name], topology, options.all)
            cases.append(case)
            _row(
                *(topology, name, case.tables, f"{case.latency_us:,.1f}"),
                *(f"{gap:.3f}" for gap in (case.gap, case.net_gap)),
                *(_ratio(case.peers[peer], case.latency_us) for peer in PEERS),
                f"{case.seconds:.3f}",
                f"{case.table_wise_seconds:.3f}",
                "left out" if case.all_types_seconds is None else f"{case.all_types_seconds:.2f}",
            )
    if any(case.all_types_seconds is None for case in cases):
        print('\nWhere it says "left out", TorchRec\'s search over all types needs `--all`.')
    return cases


def _target(name: str, figure: str, target: str, met: bool) -> None:
    _row(name, figure, target, "met" if met else "MISSED")


def _gap_targets(name: str, cases: list[Case], mean_target: float, worst_target: float = 0) -> None:
    if not cases:
        return
    mean = statistics.geometric_mean(case.gap for case in cases)
    net = statistics.geometric_mean(case.net_gap for case in cases)
    figure = f"{mean:.3f} (net {net:.3f})"
    _target(f"Latency ÷ bound, {name}: mean", figure, f"≤ {mean_target}", mean <= mean_target)
    worst, worst_net = max(cases, key=lambda case: case.gap), max(c.net_gap for c in cases)
    label = f"Latency ÷ bound, {name}: worst"
    figure = f"{worst.gap:.3f}, {worst.name} (net {worst_net:.3f})"
    if worst_target:
        _target(label, figure, f"≤ {worst_target}", worst.gap <= worst_target)
    else:
        _row(label, figure, "", "")


def _peer_target(peer: str, cases: list[Case]) -> None:
    ratios = {
        case.name: latency_us / case.latency_us
        for case in cases
        if not isinstance(latency_us := case.peers[peer], str)
    }
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        figure = (
            f"mean {statistics.geometric_mean(ratios.values()):.2f}; least {ratios[worst]:.4f}, "
            f"{worst}; it fails in {len(cases) - len(ratios)} of {len(cases)}"
        )
        _target(f"{peer} ÷ ours", figure, "≥ 1", ratios[worst] >= 1)


def _speed_targets(cases: list[Case]) -> None:
    speedups = {
        case.name: case.all_types_seconds / case.seconds
        for case in cases
        if case.all_types_seconds is not None and case.tables >= MANY_TABLES
    }
    if speedups:
        worst = min(speedups, key=speedups.__getitem__)
        figure = f"least {speedups[worst]:.0f}, {worst}"
        _target("All types' time ÷ ours", figure, "≥ 30", speedups[worst] >= 30)
    slowdowns = {c.name: c.seconds / c.table_wise_seconds for c in cases if c.ranks > FEW_RANKS}
    if slowdowns:
        worst, over = max(slowdowns, key=slowdowns.__getitem__), [*slowdowns.values()]
        figure = (
            f"mean {statistics.geometric_mean(over):.1f}; most {slowdowns[worst]:.1f}, {worst}; "
            f"over in {sum(ratio > 3 for ratio in over)} of {len(over)}"
        )
        _target("Our time ÷ table-wise, 64 + 16", figure, "≤ 3", slowdowns[worst] <= 3)


def report_targets(cases: list[Case]) -> None:
    _header(["Figure (means are geometric)", "Measured", "Target", "Verdict"], [])
    _gap_targets("up to 10 ranks", [c for c in cases if c.ranks <= FEW_RANKS], 1.05, 1.2)
    for topology in dict.fromkeys(case.topology for case in cases if case.ranks > FEW_RANKS):
        _gap_targets(topology, [case for case in cases if case.topology == topology], 1.15)
    for peer in PEERS:
        _peer_target(peer, cases)
    _speed_targets(cases)


def report_growth(topologies: Sequence[str]) -> None:
    figures = ["2,000 tables s", "20,000 s", "Growth", "2,000 MB", "20,000 MB", "Growth, less idle"]
    _header(["Topology"], [*figures, "Latency ÷ bound", "At most 15 times, under 1 GB"])
    for topology in topologies:
        few, many = (planner_growth.in_new_process(count, topology) for count in (2000, 20_000))
        slower, larger = many.cpu_seconds / few.cpu_seconds, many.added_bytes / few.added_bytes
        met = max(slower, larger) <= 15 and many.peak_bytes < 1e9
        _row(
            *(topology, f"{few.cpu_seconds:.2f}", f"{many.cpu_seconds:.2f}", f"{slower:.1f}"),
            *(f"{few.peak_bytes / 1e6:.0f}", f"{many.peak_bytes / 1e6:.0f}", f"{larger:.1f}"),
            f"{few.gap:.3f}, {many.gap:.3f}",
            "met" if met else "MISSED",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="The planner beside TorchRec's.")
    parser.add_argument("--models", nargs="+", choices=list(models()), help="default: all")
    parser.add_argument("--topologies", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    parser.add_argument("--only", choices=["plans", "growth"])
    parser.add_argument("--all", action="store_true", help="TorchRec's slowest searches too: hours")
    options = parser.parse_args()
    quiet()
    if options.only != "growth":
        report_targets(report_cases(options))
    if options.only != "plans":
        report_growth(options.topologies)


if __name__ == "__main__":
    main()
