"""The log, simulated: `python -m benchmarks.log [--histories N] [--first-seed S] [--processes P]`.

In each history of `tests/support/log_simulation.py`, three to five processes publish, save,
promote, roll back, compact and read in one folder, with faults at any storage call. No acknowledged
commit may be lost, no version read two ways, and no read older than a commit before it. Once the
faults end, every kept version must load, and retention must leave nothing behind.

A writer that stalls until retention has removed its commit cannot tell that it was made. Those that
are then made a second time, or are reported as refused, are counted and are no violations.
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.runtime import verdict
from tests.support.log_simulation import simulate

HISTORIES, AT_ONCE = 100_000, 250
ROWS = {
    "histories": "Histories",
    "storage calls": "Storage calls",
    "acknowledged": "Commits acknowledged",
    "reads": "Versions read",
    "crashes": "Crashes",
    "lost requests": "Lost requests",
    "lost replies": "Lost replies",
    "stale listings": "Stale listings",
    "strays": "Strays created",
    "twice": "Saves and rollbacks made twice",
    "denied": "Commits made, and reported as refused",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--histories", type=int, default=HISTORIES)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.histories)
    batches = [seeds[at : at + AT_ONCE] for at in range(0, len(seeds), AT_ONCE)]
    counts, violations, start = Counter(), {}, time.monotonic()
    with ProcessPoolExecutor(options.processes) as pool:
        for counted, found in pool.map(simulate, batches):
            counts += counted
            violations |= found
    print(f"| In {time.monotonic() - start:,.0f} s | Count |\n|---|--:|")
    for key, name in ROWS.items():
        print(f"| {name} | {counts[key]:,} |")
    print(f"| Histories with a violation | {len(violations):,} |\n")
    for seed, violation in list(violations.items())[:20]:
        print(f"- Seed {seed}: {violation}")
    print(f"No violation in {len(seeds):,} histories: {verdict(not violations)}.")


if __name__ == "__main__":
    main()
