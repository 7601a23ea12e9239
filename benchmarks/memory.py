"""The memory that weights take: `python -m benchmarks.memory [--rows N]`. Linux only.

The model has 26 tables of 128 columns, cut over four CPU ranks as INT8. Each case runs in a new
process, which first does the same work on a tiny model, so that imports and compiled kernels are
not counted. A figure is the growth of resident memory, mapped file pages included, over the plan's
weight bytes. "Held" is read after one lookup; "peak" is the kernel's high-water mark, so it misses
no moment. Where the source is a model, building it is part of the case, so its peak has the source
too. Checkpoints are read from the page cache, and their seconds are no measure of a disk.
"""

import argparse
import gc
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.runtime import batches_of, build, on_stock, plan_of, verdict
from shardplan_torch import save_weights, shard
from shardplan_torch._layout import lay_out
from shardplan_torch._ranks.loading import load_ranks
from shardplan_torch._store.opening import open_weights

# isort: split
import torchrec

TABLES, DIM, RANKS, TINY_ROWS = 26, 128, 4, 100
HELD_TARGET, PEAK_TARGET = 1.1, 1.2


def quantized(rows):
    return build("bags", TABLES, DIM, rows)


def floats(rows, device="cpu", data_type=torchrec.DataType.FP32):
    configs = [
        torchrec.EmbeddingBagConfig(rows, DIM, f"t{i}", data_type, feature_names=[f"f{i}"])
        for i in range(TABLES)
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
    return torch.nn.ModuleDict({"sparse": bags})


def on_torchrec(plan, rows, folder):
    return on_stock(quantized(rows)["sparse"], plan)


def from_quantized_model(plan, rows, folder):
    return shard(quantized(rows), plan)["sparse"]


def from_float_model(plan, rows, folder):
    return shard(floats(rows), plan)["sparse"]


def from_checkpoint(plan, rows, folder):
    return shard(floats(rows, "meta"), plan, weights=folder / f"int8 {rows}")["sparse"]


def from_float_checkpoint(plan, rows, folder):
    return shard(floats(rows, "meta"), plan, weights=folder / f"float {rows}")["sparse"]


def one_rank(plan, rows, folder):
    """What a worker loads."""
    layout, source = list(lay_out(plan).values())[-1], open_weights(folder / f"int8 {rows}")
    return load_ranks(plan, [layout], source, emulate=False)


def load_and_save(plan, rows, folder):
    module = from_checkpoint(plan, rows, folder)
    save_weights(module, folder / "saved")
    return module


#: name: (how the module is made, sharding type, whether its peak has a target)
CASES = {
    "stock TorchRec, from a quantized model": (on_torchrec, "row_wise", False),
    "from a quantized model": (from_quantized_model, "row_wise", False),
    "from a float model": (from_float_model, "row_wise", False),
    "from an INT8 checkpoint": (from_checkpoint, "row_wise", True),
    "from an INT8 checkpoint, column-wise": (from_checkpoint, "column_wise", True),
    "from an INT8 checkpoint, one rank of four": (one_rank, "row_wise", True),
    "from an INT8 checkpoint, and saved again": (load_and_save, "row_wise", True),
    "from a float checkpoint": (from_float_checkpoint, "row_wise", True),
}


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def reset_peak():
    """Resets the high-water mark, and gives the resident bytes."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def measure(name, rows, folder):
    """The case's weight bytes, its bytes held and at the peak, and its seconds."""
    make, sharding, _ = CASES[name]
    torch.set_num_threads(1)
    for size in (TINY_ROWS, rows):
        plan = plan_of(floats(size, "meta", torchrec.DataType.INT8), sharding, RANKS)
        before, start = reset_peak(), time.perf_counter()
        module = make(plan, size, folder)
        seconds = time.perf_counter() - start
        if make is not one_rank:
            module(batches_of(TABLES, size, 16)[0])
    loaded = plan.ranks[-1:] if make is one_rank else plan.ranks
    held, peak = status_bytes("VmRSS") - before, status_bytes("VmHWM") - before
    return sum(rank.weight_bytes for rank in loaded), held, peak, seconds


def main():
    parser = argparse.ArgumentParser(description="The memory that weights take.")
    parser.add_argument("--rows", type=int, default=80_000, help="in each table")
    rows = parser.parse_args().rows
    print("| Weights | MiB | Held ÷ weights | Peak ÷ weights | Seconds | Target | Verdict |")
    print("|---|--:|--:|--:|--:|---|---|")
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        folder = Path(temporary)
        for size in (TINY_ROWS, rows):
            save_weights(quantized(size), folder / f"int8 {size}")
            save_weights(floats(size), folder / f"float {size}")
        for name, (make, _, bounded) in CASES.items():
            weights, held, peak, seconds = processes.submit(measure, name, rows, folder).result()
            held, peak = held / weights, peak / weights
            target = f"held {HELD_TARGET}" + (f", peak {PEAK_TARGET}" if bounded else "")
            met = held <= HELD_TARGET and (peak <= PEAK_TARGET or not bounded)
            judged = " | " if make is on_torchrec else f"{target} | {verdict(met)}"
            figures = f"{weights / 2**20:.0f} | {held:.2f} | {peak:.2f} | {seconds:.1f}"
            print(f"| {name} | {figures} | {judged} |", flush=True)


if __name__ == "__main__":
    main()
