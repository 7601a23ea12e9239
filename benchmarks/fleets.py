"""Sizing fleets: `python -m benchmarks.fleets [PART...]`, about 12 minutes.

**queues.** The simulation's waits against the closed forms for M/M/c and M/D/1: in a run of the
length that sizing uses, and in a long one, where its sampling error is out of the way.

**search.** The price of `size_fleet` against the cheapest that is found by planning every design
and trying all its counts, for random models on lists of two or three small machines.

**models.** The ten public models on configs/machines.yaml. "Copies" is the cheapest fleet whose
launchers each hold the whole model, in their memory or on their GPUs.

**load.** After a calibration, public models cut to 512 MiB are served as by `shardplan bench
--rate`. The load is a share of the predicted capacity. The highest rate is that within the p99 that
is predicted at 70% load, and is measured by bisection.
"""

import argparse
import time
from statistics import median

import numpy as np
import yaml

from benchmarks.parts import parse_with_parts
from benchmarks.scenarios import MODELS, models
from shardplan import FleetRequest, NoPlanError, make_plan, size_fleet
from shardplan._fleet import predict_ms
from shardplan._fleet.queues import MOST_LOAD, REQUESTS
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


def highest_rate(meets, low, high, steps):
    for _ in range(steps):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if meets(middle) else (low, middle)
    return (low * high) ** 0.5


def load(options):
    from benchmarks.predictions import IDS, LARGEST, request_for, scaled_down
    from shardplan_torch._bench.open_loop import under_load
    from shardplan_torch._bench.served import draw_calls, served
    from shardplan_torch._calibrate import Calibration

    calibration, end = Calibration(2 * LARGEST), time.time() + 45
    while not calibration.can_fit or time.time() < end:
        calibration.step()
    figures, _ = calibration.fit()
    print(f"Calibrated: `{figures}`\n\nPredicted / measured p99 in ms, and highest rate.\n")
    print(f"| Model | On | {' | '.join(f'{x:.0%} load' for x in LOADS)} | Highest rate |")
    print("|---|---|--:|--:|--:|--:|")
    of_p99s, of_rates = [], []

    def compare(plan, model, dense_ms):
        calls = draw_calls(plan.request, 5 * IDS, np.random.default_rng(0))
        model.each_us(calls[:50])

        def predicted(per_s):
            return predict_ms(plan, per_s, dense_ms)[1]

        def measured(per_s, seconds=options.seconds):
            return under_load(model, plan, calls, per_s, dense_ms, seconds).p99_ms

        full = highest_rate(lambda x: predicted(x) < np.inf, 1, 1e6, 14) / MOST_LOAD
        p99s = [(predicted(share * full), measured(share * full)) for share in LOADS]
        rate, within = 0.7 * full, predicted(0.7 * full)
        most = highest_rate(
            lambda x: measured(x, options.seconds / 2) <= within, rate / 1.6, rate * 1.4, 4
        )
        of_p99s.extend(abs(ours / clock - 1) for ours, clock in p99s)
        of_rates.append(abs(rate / most - 1))
        return [*(f"{a:.1f} / {b:.1f}" for a, b in p99s), f"{rate:,.0f} / {most:,.0f}"]

    for name, batch_size, dense_ms in SERVED:
        for on, shape in SHAPES.items():
            plan = make_plan(request_for(scaled_down(name), shape, batch_size, figures))
            with served(plan) as model:
                print(
                    f"| {name} | {on} | {' | '.join(compare(plan, model, dense_ms))} |", flush=True
                )
    for what, errors, target in ("p99", of_p99s, 0.25), ("Highest rate", of_rates, 0.15):
        within = f"{sum(x <= target for x in errors)} of {len(errors)} within {target:.0%}"
        print(f"\n{what}: median error {median(errors):.0%}, worst {max(errors):.0%}, {within}")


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
