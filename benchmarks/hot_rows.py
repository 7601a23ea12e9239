"""Hot rows first: `python -m benchmarks.hot_rows [PART ...]`.

The traffic is that of `benchmarks.traffic`. Contenders take turns in one process, on one thread.

- map: what an order adds to `locate` for each id, in a table of a billion rows whose very hottest
  are stored first. "Moved" draws evenly from those, so that nearly every search misses the cache.
- mch: TorchRec's managed collision ÷ ours, with 10 million keys, of which nine ids in ten are one.
  "Search" is the step alone, and "module" the whole pooled lookup behind it, which is float.
- shares: the planner cuts a table over a GPU, RAM and a disk, from the same samples that ordered
  it. Each group's share is then read from `metrics`, after traffic that those did not have.
- billion: `save_weights(samples=)` for a table of a billion rows. It writes 8 GB to $TMPDIR.
"""

import argparse
import tempfile
import time
import warnings
from threading import Event, Thread

import numba
import numpy as np
import psutil
import torch
from prometheus_client import CollectorRegistry

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import keep_freed_memory, median_us, verdict
from benchmarks.traffic import KINDS, batches, scattered, zipf
from shardplan import Request, make_plan
from shardplan_torch import describe, metrics, save_weights, shard
from shardplan_torch._bench.made_up import MadeUpWeights
from shardplan_torch._fused.locate import either, locate
from shardplan_torch._fused.row_order import RowOrder
from shardplan_torch._fused.slots import Range, Slot, as_arrays
from shardplan_torch._steps.step import Feature, Features
from tests.support.builders import Table, float_collection, plan_for, table_wise

# isort: split
import torchrec
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

SECONDS = 1.0
BILLION = 10**9
RUN = 1024  # the ids that `locate` is given at once, as for one feature of a batch


def heading(*names):
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names))


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def on_meta(tables):
    configs = [table.config(True, "FP32") for table in tables]
    return torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))


def save(tables, folder, samples=None):
    save_weights(on_meta(tables), folder, MadeUpWeights(), samples, data_type="INT8")


@numba.njit
def _locate_all(ids, count, slots, ranges):
    targets = np.empty(RUN, np.int64)
    for start in range(0, count, RUN):
        locate(ids, start, slots[0], ranges, True, False, 0, targets, targets)


def locating(order):
    arrays = as_arrays([Slot(0, 0, 1, [Range(0, BILLION, 0, 1)], order=order)])
    return lambda ids: _locate_all(either(ids), len(ids), *arrays)


def the_map():
    heading("Hot rows", "Map, MiB", *KINDS, "Moved", "At most 30 ns")
    rng = np.random.default_rng(0)
    for count in (10**5, 10**6, 10**7):
        hot = scattered(np.arange(count), BILLION)
        order, costs = RowOrder.hot_first(hot, BILLION), []
        for kind in (*KINDS.values(), lambda _, size, rng, hot=hot: rng.choice(hot, size)):
            ids = [kind(BILLION, 64 * RUN, rng) for _ in range(64)]
            ordered, plain = median_us([locating(order), locating(None)], ids, SECONDS)
            costs.append((ordered - plain) * 1e3 / len(ids[0]))
        shown = (f"{ns:.1f}" for ns in costs)
        line(f"{count:,}", f"{order.size_bytes / 2**20:.0f}", *shown, verdict(max(costs) <= 30))


def mch():
    keys, rng = 10**7, np.random.default_rng(0)
    raw_ids = np.unique(rng.integers(2**62, size=keys))
    remap = mc_modules.MCHManagedCollisionModule(
        len(raw_ids) + 1, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 1
    )
    remap._mch_sorted_raw_ids[:-1] = torch.from_numpy(raw_ids)
    remap._mch_remapped_ids_mapping[:-1] = torch.randperm(len(raw_ids))
    inner = float_collection([Table("t", len(raw_ids) + 1, 16)])
    remaps = mc_modules.ManagedCollisionCollection({"t": remap}, inner.embedding_bag_configs())
    source = ManagedCollisionEmbeddingBagCollection(inner, remaps).eval()
    ours = shard(source, plan_for(source, {"t": table_wise(0)}), threads=1)

    def our_search(batch):
        features = Features(t=Feature(batch.values().numpy(), batch.lengths().numpy(), None))
        ours.steps(features, True)
        return features["t"].ids

    def their_search(batch):
        return remap.remap(batch.to_dict())["t"].values()

    def known(_, count, rng):
        return rng.choice(raw_ids, count) + (rng.random(count) < 0.1)

    heading("Ids", "TorchRec, ns an id", "Ours", "Search", "At least 5", "Module")
    for size in (64, 1024, 16384):
        given = list(batches(known, {"t": 0}, size, max(64, 2**19 // size), 0))
        for batch in given:
            batch.to_dict()  # which the batch keeps
        assert (our_search(given[0]) == their_search(given[0]).numpy()).all()
        mine, theirs, *whole = median_us([our_search, their_search, ours, source], given, SECONDS)
        each = (f"{us * 1e3 / size:.0f}" for us in (theirs, mine))
        ratios = f"{theirs / mine:.1f}", verdict(theirs / mine >= 5), f"{whole[1] / whole[0]:.1f}"
        line(f"{size:,}", *each, *ratios)


def shares():
    table, rows = Table("t", 10**7, 64), {"t": 10**7}
    groups = [
        {"name": "gpu", "compute_device": "cuda", "memory": "12MiB", "reserve": "0B"},
        {"name": "host", "compute_device": "cpu", "memory": "96MiB", "reserve": "0B"},
        {"name": "disk", "compute_device": "cpu", "memory": "1TiB", "storage": "disk"},
    ]
    names = [group["name"] for group in groups]
    heading("Traffic", "Sampled ids", "Map, MiB", *names, "Worst, points", "Within 5")
    for name, kind in KINDS.items():
        for count in (10, 100, 1000):
            samples = list(batches(kind, rows, 1000, count, 0, bag=10))
            with tempfile.TemporaryDirectory() as folder:
                save([table], folder, samples)
                spec = describe(on_meta([table]), samples, weights=folder)
                request = Request(model=spec, topology={"device_groups": groups}, batch_size=1000)
                model = shard(on_meta([table]), make_plan(request), weights=folder, emulate=True)
                for batch in batches(kind, rows, 1000, 32, 1, bag=10):
                    model(batch)
            (registry := CollectorRegistry()).register(metrics(model))
            planned, seen = (
                100 * np.array([registry.get_sample_value(x, {"device_group": g}) for g in names])
                for x in ("shardplan_group_id_share_planned", "shardplan_group_id_share")
            )
            both = (f"{a:.1f} / {b:.1f}" for a, b in zip(planned, seen, strict=True))
            worst, mib = np.abs(planned - seen).max(), spec.modules[0].state_bytes / 2**20
            line(
                name,
                f"{count * 10_000:,}",
                f"{mib:.1f}",
                *both,
                f"{worst:.1f}",
                verdict(worst <= 5),
            )


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def billion():
    heading("Sampled ids", "Seconds", "Peak private memory, MiB", "Map, MiB")
    tables, rows = [Table("t", BILLION, 4)], {"t": BILLION}
    for count in (10, 1000):
        done, readings = Event(), [private_bytes()]

        def watch(done=done, readings=readings):
            while not done.wait(0.01):
                readings.append(private_bytes())

        with tempfile.TemporaryDirectory() as folder:
            Thread(target=watch, daemon=True).start()
            start = time.perf_counter()
            save(tables, folder, batches(zipf, rows, 10_000, count, 0, bag=10))
            seconds = time.perf_counter() - start
            done.set()
            size = describe(on_meta(tables), weights=folder).modules[0].state_bytes
        sizes = (f"{x / 2**20:,.0f}" for x in (max(readings) - readings[0], size))
        line(f"{count * 100_000:,}", f"{seconds:.0f}", *sizes)


PARTS = {"map": the_map} | {x.__name__: x for x in (mch, shares, billion)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    options = parse_with_parts(parser, PARTS)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The plan counts on")
    # The memory is measured first, while freed memory still goes back to the system.
    for name in sorted(options.parts or PARTS, key=lambda name: name != "billion"):
        if name != "billion":
            keep_freed_memory()
        with torch.no_grad():
            PARTS[name]()


if __name__ == "__main__":
    main()
