"""Sizing fleets: `python -m benchmarks.fleets [PART...]`, about 15 minutes.

**queues.** The simulation's waits against the closed forms for M/M/c and M/D/1: in a run of the
length that sizing uses, and in a long one, where its sampling error is out of the way.

**search.** The price of `size_fleet` against the cheapest that is found by planning every design
and trying all its counts, for random models on lists of two or three small machines.

**models.** The ten public models on configs/machines.yaml. "Copies" is the cheapest fleet whose
launchers each hold the whole model, in their memory or on their GPUs.

**load.** Public models, cut to 512 MiB, are served as by `shardplan bench --rate`. A shared
machine's speed drifts, so there are two predictions. One is from a calibration at the start. The
other scales those figures to the time that one caller's lookups take just before the run, and so
leaves little but the simulation's own error. A load is a share of the capacity by the second. The
highest rate is that within its p99 at 70% load, and is measured by bisection.
"""

import argparse
import time
from functools import partial
from itertools import product

import numpy as np
import yaml

from benchmarks.parts import parse_with_parts
from benchmarks.predictions import IDS, LARGEST, request_for, scaled_down
from benchmarks.scenarios import MODELS, models
from shardplan import FleetRequest, NoPlanError, make_plan, size_fleet
from shardplan._fleet import predict_ms
from shardplan._fleet.queues import MOST_LOAD, REQUESTS
from shardplan_torch._bench.open_loop import under_load
from shardplan_torch._bench.served import draw_calls, served
from shardplan_torch._calibrate import Calibration
from tests.support.closed_forms import md1, mmc, simulated
from tests.support.fleets import price_by_trying_all, price_of, random_data

LOADS = 0.3, 0.6, 0.85
LONG = 2**24
TRAFFIC = {"requests_per_s": 20_000, "p99_ms": 50, "dense_ms": 4}
#: name: (local ranks, their cores, workers)
SHAPES = {"one core": (1, 1, 0), "two cores": (1, 2, 0), "a worker": (0, 0, 1)}
#: model, batch size, dense_ms
SERVED = [("criteo_kaggle", 64, 2), ("mlperf_dlrm_dcnv2", 128, 1)]


def queues(_):
    print(f"| Queue | Load | Mean wait, {REQUESTS:,} requests | p99 | Mean wait, {LONG:,} | p99 |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, servers in ("M/D/1", 1), ("M/M/1", 1), ("M/M/4", 4), ("M/M/16", 16):
        for load in LOADS:
            exact = md1(load) if name == "M/D/1" else mmc(servers, load)
            if exact[1]:  # else fewer than 1% wait at all
                runs = (simulated(servers, load, name != "M/D/1", n) for n in (REQUESTS, LONG))
                errors = (f"{x:+.1%}" for run in runs for x in np.divide(run, exact) - 1)
                print(f"| {name} | {load:.0%} | {' | '.join(errors)} |", flush=True)


def search(options):
    ratios = []
    for seed in range(options.lists):
        data = random_data(seed, machines=2 + seed % 2, most_cores=2)
        if (price := price_of(data)) < np.inf:
            ratios.append(price / price_by_trying_all(FleetRequest.parse(data), price))
    print(f"Price ÷ the best by trying all, on {len(ratios)} lists: at most {max(ratios):.3f}")


def public_models(_):
    machines = yaml.safe_load((MODELS.parent / "machines.yaml").read_text())
    print("| Model | Seconds | Shape | Machines | Price | Copies | Saving |")
    print("|---|--:|---|---|--:|--:|--:|")
    for name, model in models().items():
        # One sample of DLRMv3 has some thousand ids.
        own = {"model": model, "batch_size": 1 if name == "mlperf_dlrmv3" else 64}
        request, start = FleetRequest.parse(own | machines | {"traffic": TRAFFIC}), time.time()
        try:
            fleet = size_fleet(request)
        except NoPlanError as error:
            print(f"| {name} | {time.time() - start:.1f} | {error.refusal.reason} |")
            continue
        seconds, shapes = time.time() - start, (fleet, *fleet.alternatives)
        copies = min(
            (x.price for x in shapes if x.shape in ("memory", "gpu") and x.price), default=0
        )
        pools = " + ".join(f"{pool.count} {pool.machine}" for pool in fleet.pools)
        saving = f"{copies:g} | {1 - fleet.price / copies:.0%}" if copies else "none fits | "
        print(
            f"| {name} | {seconds:.1f} | {fleet.shape} | {pools} | {fleet.price:g} | {saving} |",
            flush=True,
        )


def highest_rate(meets, low=1, high=1e5, steps=11):
    for _ in range(steps):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if meets(middle) else (low, middle)
    return (low * high) ** 0.5


def slowed(figures, factor):
    def power(name):
        return name.endswith(("_us", "_ns")) - name.endswith("_gb_per_s")

    return {name: x * factor ** power(name) if power(name) else x for name, x in figures.items()}


def compare(request_with, figures, dense_ms, seconds):
    """At each load the p99, and then the highest rate: as calibrated, as scaled, and measured."""
    plan = make_plan(request_with(figures))
    with served(plan) as model:
        calls = draw_calls(plan.request, 5 * IDS, np.random.default_rng(0))

        def predicted(plan, per_s):
            return predict_ms(plan, per_s, dense_ms)[1]

        def measured(per_s, seconds):
            return under_load(model, plan, calls, per_s, dense_ms, seconds).p99_ms

        def at(share):
            drift = np.mean(model.latencies_us(calls, 1.5)) / plan.latency_us
            now = make_plan(request_with(slowed(figures, drift)))
            return now, share * highest_rate(lambda x: predicted(now, x) < np.inf) / MOST_LOAD

        for now, rate in map(at, LOADS):
            yield predicted(plan, rate), predicted(now, rate), measured(rate, seconds)
        now, rate = at(0.7)
        within = predicted(now, rate)
        most = highest_rate(lambda x: measured(x, seconds / 2) <= within, rate / 1.6, rate * 1.4, 4)
        yield highest_rate(lambda x: predicted(plan, x) <= within), rate, most


def load(options):
    calibration, end = Calibration(2 * LARGEST), time.time() + 40
    while not calibration.can_fit or time.time() < end:
        calibration.step()
    figures, _ = calibration.fit()
    print(f"Calibrated: `{figures}`\n\nAs calibrated / as scaled / measured:\n")
    print(
        f"| Model | On | {' | '.join(f'p99 in ms, {x:.0%} load' for x in LOADS)} | Highest rate |"
    )
    print("|---|---|--:|--:|--:|--:|")
    cases = []
    for (name, batch_size, dense_ms), (on, shape) in product(SERVED, SHAPES.items()):
        request_with = partial(request_for, scaled_down(name), shape, batch_size)
        cases.append(list(compare(request_with, figures, dense_ms, options.seconds)))
        cells = (" / ".join(f"{x:.1f}" for x in cell) for cell in cases[-1])
        print(f"| {name} | {on} | {' | '.join(cells)} |", flush=True)
    ratios = np.array(cases)[..., :2] / np.array(cases)[..., 2:]
    print("\n| Predicted ÷ measured: median, range, cases on target | As calibrated | As scaled |")
    print("|---|---|---|")
    targets = [*((f"p99 at {x:.0%} load", 0.25) for x in LOADS), ("Highest rate", 0.15)]
    for (what, target), both in zip(targets, ratios.transpose(1, 2, 0), strict=True):
        cells = (
            f"{np.median(x):.2f}, {min(x):.2f} to {max(x):.2f}, {sum(abs(x - 1) <= target)}"
            for x in both
        )
        print(f"| {what}, of {len(cases)} cases, within {target:.0%} | {' | '.join(cells)} |")


def main():
    parts = {"queues": queues, "search": search, "models": public_models, "load": load}
    parser = argparse.ArgumentParser(description="Sizing fleets.")
    parser.add_argument("--lists", type=int, default=20, help="on which all fleets are tried")
    parser.add_argument("--seconds", type=float, default=12, help="at each load")
    options = parse_with_parts(parser, list(parts))
    for name in options.parts or parts:
        print(f"\n## {name}\n", flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
