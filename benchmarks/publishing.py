"""From a trainer to a server: `.ci/minio python -m benchmarks.publishing [PART...]`.

Finding. A float table of 10 million rows of 64 columns is served as INT8. `publish` on one thread,
after a thousandth of the rows have changed, takes turns with quantizing all rows once, in pieces of
the same size, as TorchRec does. The least of three counts.

Bytes. What a change adds to the folder, over the rows that differ, their ids and the dense layers.

Loading. `shard` from the bucket takes turns with obstore's own download of the weights file, in one
request and in ranges of 8 MiB at once; the quicker counts. MinIO shares the two cores.

Freshness. A process publishes to the bucket at random moments, and a follower's version is read
each millisecond. Then its requests are counted while nothing is published.

Memory. The peak of a process, beyond its own shards, in saving 1 GiB to the bucket and loading it.
"""

import argparse
import gc
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import verdict
from shardplan._schema import DataType
from shardplan_torch import Publisher, counters, save_weights, shard
from shardplan_torch._rows.quantize import quantize_rows
from tests.support import bucket
from tests.support.builders import plan_for, table_wise

ROWS, DIM, MIB = 10_000_000, 64, 2**20
FINDING_TARGET, BYTES_TARGET, LOADING_TARGET, FRESH_S = 1.5, 1.1, 1.3, 2


def build(rows, device="cpu"):
    return nn.Sequential(nn.Embedding(rows, DIM, device=device), nn.Linear(DIM, 256, device=device))


def plan_of(rows, data_type):
    host = {"name": "host", "compute_device": "cpu", "memory": "16GiB"}
    topology, placements = {"device_groups": [host]}, {"0": table_wise(("host", 0))}
    return plan_for(build(rows, "meta"), placements, topology, data_type=data_type)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def learn(model, count):
    table = model[0].weight.data
    table[torch.randperm(len(table))[:count]] = torch.randn(count, DIM)
    for weight in model[1].parameters():
        weight.data += 0.01


def finding(folder):
    save_weights(model := build(ROWS), folder, data_type="INT8")
    publisher, pieces = Publisher(folder, model), model[0].weight.data.split(8192)
    first, rounds = seconds(publisher.publish), []
    for _ in range(3):
        learn(model, ROWS // 1000)
        once = seconds(lambda: all(len(quantize_rows(x, DataType.INT8)) for x in pieces))
        rounds.append((once, seconds(publisher.publish)))
    once, pause = map(min, zip(*rounds, strict=True))
    model[0].weight.data *= 0.9
    print("| Quantizing once, s | `publish` | Ratio | The first | With every row changed |")
    print("|--:|--:|--:|--:|--:|")
    print(f"| {once:.2f} | {pause:.2f} | {pause / once:.2f} | {first:.2f} ", end="")
    print(f"| {seconds(publisher.publish):.2f} |")
    print(f"\nAt most {FINDING_TARGET}: {verdict(pause / once <= FINDING_TARGET)}.")


def size_of(folder):
    return sum(x.stat().st_size for kind in ("log/*/*", "rows/*") for x in folder.glob(kind))


def change_bytes(folder):
    save_weights(model := build(1_000_000), folder, data_type="INT8")
    publisher, dense, ratios = Publisher(folder, model), 4 * 256 * (DIM + 1), []
    print("| Rows that differ | Bytes of the change | Ratio |\n|--:|--:|--:|")
    for count in (10, 10_000, 1_000_000):
        learn(model, count)
        before = size_of(folder)
        publisher.publish()
        added = size_of(folder) - before
        ratios.append(added / (count * (8 + 4 + DIM) + dense))
        print(f"| {count:,} | {added:,} | {ratios[-1]:.3f} |")
    print(f"\nAt most {BYTES_TARGET}: {verdict(max(ratios) <= BYTES_TARGET)}.")


def loading(folder):
    url, rows = bucket.new_url(), 2**30 // (DIM + 4)
    save_weights(build(rows), url, data_type="INT8")
    plan, store, times = plan_of(rows, "INT8"), bucket.store_of(url), {}
    (found,) = store.list("weights").collect()
    starts = list(range(0, found["size"], 8 * MIB))
    ranges = {"starts": starts, "ends": [*starts[1:], found["size"]], "coalesce": 0}

    def load(**options):
        with tempfile.TemporaryDirectory(dir=folder) as os.environ["SHARDPLAN_CACHE_DIR"]:
            shard(build(rows, "meta"), plan, weights=url, **options)

    ways = {
        "obstore, one request": lambda: store.get(found["path"]).bytes(),
        "obstore, ranges": lambda: store.get_ranges(found["path"], **ranges),
        "`shard`": load,
        "`shard`, with `mmap=True` and an empty cache": lambda: load(mmap=True),
    }
    for _ in range(4):
        for name, way in ways.items():
            gc.collect()
            times[name] = min(times.get(name, np.inf), seconds(way))
    own = min(took for name, took in times.items() if "obstore" in name)
    print("| 1 GiB | Seconds | Ratio |\n|---|--:|--:|")
    for name, took in times.items():
        print(f"| {name} | {took:.2f} | {took / own:.2f} |")
    print(f"\nAt most {LOADING_TARGET}: {verdict(times['`shard`'] / own <= LOADING_TARGET)}.")


def publish_now_and_then(url, began):
    publisher = Publisher(url)
    for index in range(len(began)):
        time.sleep(random.uniform(0, 0.6))
        rows = {"0": (torch.randint(1_000_000, [1000]), torch.randn(1000, DIM))}
        began[index] = time.monotonic()
        publisher.publish(rows)


def freshness(folder):
    url, plan, spawn = (
        bucket.new_url(),
        plan_of(1_000_000, "INT8"),
        multiprocessing.get_context("spawn"),
    )
    save_weights(build(1_000_000), url, data_type="INT8")
    model, began, seen = (
        shard(build(1_000_000, "meta"), plan, weights=url, follow=True),
        spawn.Array("d", 300),
        [],
    )
    (process := spawn.Process(target=publish_now_and_then, args=(url, began))).start()
    while len(seen) < len(began) and process.exitcode in (None, 0):
        seen += [time.monotonic()] * (counters(model)["version"] - len(seen))
        time.sleep(0.001)
    process.join()
    del model
    delays = np.array(seen) - np.array(began)
    with bucket.proxy() as proxy:
        os.environ.update(bucket.variables(proxy.endpoint))
        model = shard(build(1_000_000, "meta"), plan, weights=url, follow=True)
        time.sleep(2)
        proxy.exchanges.clear()
        time.sleep(60)
        lists = sum("list-type" in x.path for x in proxy.exchanges)
        writes = sum(x.method == "PUT" for x in proxy.exchanges)
        reads = len(proxy.exchanges) - lists - writes
        del model
        gc.collect()
    os.environ.update(bucket.variables(bucket.ENDPOINT))
    median, p99 = np.percentile(delays, [50, 99])
    print("| Median s | p99 | Reads an hour | Listings | Writes |\n|--:|--:|--:|--:|--:|")
    print(f"| {median:.2f} | {p99:.2f} | {60 * reads:,} | {60 * lists:,} | {60 * writes:,} |")
    print(f"\np99 under {FRESH_S} s: {verdict(p99 < FRESH_S)}.")


def peak_growth(work):
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")
    work()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return (1024 * int(status["VmHWM"].split()[0]) - before) // MIB


def memory(folder):
    url, rows = bucket.new_url(), 2**30 // (4 * DIM)
    model, plan = build(rows), plan_of(rows, "FP32")
    save_weights(small := build(10), folder)
    shard(small, plan_of(10, "FP32"))
    saving = peak_growth(lambda: save_weights(model, url))
    loaded = peak_growth(lambda: shard(build(rows, "meta"), plan, weights=url))
    print(f"Saving takes {saving} MiB, and loading {loaded - 1024} MiB beyond the shards.")


def main():
    parts = {"memory": memory, "finding": finding, "bytes": change_bytes}
    parts |= {"loading": loading, "freshness": freshness}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options = parse_with_parts(parser, parts)
    if not bucket.ENDPOINT:
        parser.error("it needs an S3 server: run it under .ci/minio")
    os.environ.update(bucket.variables(bucket.ENDPOINT))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
        print(flush=True)


if __name__ == "__main__":
    main()
