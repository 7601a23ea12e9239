"""How loading grows with the number of modules: `python -m benchmarks.growth`, about a minute.

A model has so many plain embeddings of 100 x 16, each with a small dense layer beside it. Each step
is timed with the usual number and with ten times as many, and the least of three runs counts. The
garbage collector is off, since its full passes over torch's own objects would swamp the small case.
"""

import argparse
import gc
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

from benchmarks.runtime import verdict
from shardplan_torch import describe, load_dense, reload, save_weights, shard
from shardplan_torch._store.convert import convert, open_tables
from tests.support.builders import plan_for, table_wise

TARGET = 15


def build(count):
    layers = ({"rows": nn.Embedding(100, 16), "dense": nn.Linear(4, 4)} for _ in range(count))
    return nn.ModuleList(map(nn.ModuleDict, layers))


def seconds_by_step(count, folder):
    model, saved, ours, times = build(count), folder / "saved.pt", folder / "ours", {}
    torch.save(model.state_dict(), saved)
    plan = plan_for(model, {f"{n}_rows": table_wise(n % 4) for n in range(count)})
    steps = {
        "describe": lambda: describe(model),
        "convert": lambda: convert(open_tables(saved, {}, over=ours), ours),
        "save_weights": lambda: save_weights(model, ours),
        "shard": lambda: shard(model, plan, weights=ours),
        "reload": lambda: reload(model, weights=saved),
        "load_dense": lambda: load_dense(model, saved),
    }
    for name, step in steps.items():
        start = time.perf_counter()
        step()
        times[name] = time.perf_counter() - start
    return times


def least(count):
    runs = []
    for _ in range(3):
        gc.collect()
        with tempfile.TemporaryDirectory() as folder:
            runs.append(seconds_by_step(count, Path(folder)))
    return {name: min(run[name] for run in runs) for name in runs[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modules", type=int, default=200, help="the usual number")
    count = parser.parse_args().modules
    warnings.simplefilter("ignore")
    gc.disable()
    few, many = least(count), least(10 * count)
    print(f"| Step | {count:,} modules, s | {10 * count:,} | Ratio |\n|---|--:|--:|--:|")
    for name in few:
        print(f"| `{name}` | {few[name]:.3f} | {many[name]:.2f} | {many[name] / few[name]:.1f} |")
    is_met = all(many[name] <= TARGET * few[name] for name in few)
    print(f"\nAt most {TARGET} times as long: {verdict(is_met)}.")


if __name__ == "__main__":
    main()
