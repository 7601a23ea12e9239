"""Loading training checkpoints: `python -m benchmarks.training_checkpoints [--gib N]`. Linux only.

The checkpoint is one FP32 table of 128 columns, saved as one chunk, which is the worst case for a
reader. `shard` cuts it by rows over four CPU ranks as INT8, and `convert` writes it as INT8. Each
case runs in a new process on one thread, after the same work on a tiny table, so that imports are
not counted. "Beyond shards" is the resident high-water mark, less the resident bytes before and the
plan's weight bytes, or less the resident bytes after if those are fewer. Rates are of the
checkpoint's bytes, which are dropped from the page cache before each case. "Plain read" reads the
same files into one 2 MiB buffer, just before. Writing a checkpoint takes memory and disk of its
size.
"""

import argparse
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.memory import reset_peak, status_bytes
from benchmarks.runtime import plan_of, verdict
from shardplan_torch import shard
from shardplan_torch._store.convert import convert, open_tables

# isort: split
import torchrec

DIM, RANKS, TINY_ROWS, TARGET_MIB = 128, 4, 100, 100
KEY = "model.sparse.embedding_bags.t0.weight"
FORMATS = {
    "torch.distributed.checkpoint": lambda state, path: dcp.save(state, checkpoint_id=path),
    "safetensors": save_file,
    "torch.save": torch.save,
}


def on_meta(rows, data_type="FP32"):
    config = torchrec.EmbeddingBagConfig(rows, DIM, "t0", torchrec.DataType[data_type])
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    return torch.nn.ModuleDict({"sparse": bags})


def by_shard(plan, rows, path):
    return shard(on_meta(rows), plan, weights=path), sum(rank.weight_bytes for rank in plan.ranks)


def by_convert(plan, rows, path):
    return convert(open_tables(path, {"*": "INT8"}), path.with_name("converted")), 0


def by_torch(plan, rows, path):
    """torch's own reader, for one rank's quarter of the rows, which it leaves as floats."""
    part = torch.empty(rows // RANKS, DIM)
    origin = torch.Size([0, 0])
    index, kind = dcp.metadata.MetadataIndex(KEY, origin), dcp.planner.LoadItemType.TENSOR
    planner, reader = dcp.DefaultLoadPlanner(), dcp.FileSystemReader(path)
    metadata = reader.read_metadata()
    planner.set_up_planner({KEY: part}, metadata)
    reader.set_up_storage_reader(metadata, True)
    item = dcp.ReadItem(kind, index, origin, index, origin, part.shape)
    reader.read_data(dcp.LoadPlan([item]), planner)
    return part, part.nbytes


READERS = {"`shard`": by_shard, "`convert`": by_convert, "torch's reader, one rank": by_torch}


def files_of(path):
    return list(path.iterdir()) if path.is_dir() else [path]


def make_cold(path):
    for name in files_of(path):
        with name.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_seconds(path):
    make_cold(path)
    buffer, start = bytearray(2 << 20), time.perf_counter()
    for name in files_of(path):
        with name.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def measure(read, rows, folder):
    """The bytes beyond the shards at the peak, the seconds, and those of a plain read."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for size in (TINY_ROWS, rows):
        plan, path = plan_of(on_meta(size, "INT8"), "row_wise", RANKS), folder / str(size)
        plain = plain_read_seconds(path)
        make_cold(path)
        before, start = reset_peak(), time.perf_counter()
        _held, shards = read(plan, size, path)
        seconds = time.perf_counter() - start
    # Memory that the process gave back meanwhile must not hide a peak.
    return status_bytes("VmHWM") - min(before + shards, status_bytes("VmRSS")), seconds, plain


def main():
    parser = argparse.ArgumentParser(description="Loading a trainer's checkpoint.")
    parser.add_argument("--gib", type=float, default=4.25, help="the checkpoint's size")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    rows = int(options.gib * 2**30) // (4 * DIM)
    table, mib = torch.rand(4096, DIM).repeat(-(-rows // 4096), 1)[:rows], rows * DIM * 4 / 2**20
    warnings.simplefilter("ignore")
    print("| Format | Reader | Beyond shards, MiB | MiB/s | Plain read | Ratio | Verdict |")
    print("|---|---|--:|--:|--:|--:|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        for name in options.formats:
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(temporary)
                FORMATS[name]({KEY: table[:TINY_ROWS].clone()}, folder / str(TINY_ROWS))
                FORMATS[name]({KEY: table}, folder / str(rows))
                for label, read in READERS.items():
                    if read is by_torch and not (folder / str(rows)).is_dir():
                        continue
                    extra, seconds, plain = processes.submit(measure, read, rows, folder).result()
                    judged = "" if read is by_torch else verdict(extra <= TARGET_MIB << 20)
                    rates = f"{mib / seconds:,.0f} | {mib / plain:,.0f} | {plain / seconds:.2f}"
                    print(
                        f"| {name} | {label} | {extra / 2**20:,.0f} | {rates} | {judged} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
