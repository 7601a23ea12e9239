"""Times cold lookups from a checkpoint in a folder, for the figures of a disk group."""

import gc
import os
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from shardplan import InvalidRequestError, Plan, Request, evaluate
from shardplan._schema import PAGE_BYTES, DataType, row_bytes
from shardplan_torch._bench.made_up import MadeUpWeights
from shardplan_torch._bench.served import Call, bytes_read, served
from shardplan_torch._bench.traffic import draw_batches
from shardplan_torch._store.save import save_checkpoint

_ROUNDS = 5
# A round has this many calls of each size. It reads up to this part of the file, so that few of the
# pages are neighbours, which a disk would read as one.
_CALLS, _PART_READ = 16, 1 / 16
_MOST_IDS = 1024
_COLUMNS = 128


def disk_figures(folder: Path, size_bytes: int) -> dict[str, float]:
    """A `hardware.disk`, from a checkpoint of this size that is in `folder` meanwhile."""
    plan = _plan(size_bytes)
    many = min(max(int(size_bytes / PAGE_BYTES * _PART_READ / _CALLS), 1), _MOST_IDS)
    rng = np.random.default_rng(0)
    alone: list[float] = []
    together: list[float] = []
    with TemporaryDirectory(prefix="shardplan-calibrate-", dir=folder) as name:
        save_checkpoint(name, plan.request.model, MadeUpWeights())
        for _ in range(_ROUNDS):
            for times, ids in ((alone, 1), (together, many)):
                batches = draw_batches(plan.request.model.modules[0], ids, _CALLS + 1, rng)
                times.append(_page_us(plan, Path(name), [[batch] for batch in batches]))
    page_us = median(together)
    figures = {"latency_us": median(alone) - page_us, "page_us": page_us}
    return {name: float(f"{max(us, 0):.3g}") for name, us in figures.items()}


def drop_pages(folder: Path) -> None:
    """Takes a checkpoint out of the page cache, but for the pages that some process has mapped."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _page_us(plan: Plan, folder: Path, calls: list[Call]) -> float:
    """What these calls take longer when they are cold, for each page that they read."""
    gc.collect()  # which unmaps the last model
    with served(plan, folder, threads=1) as model:
        drop_pages(folder)
        model(calls[0])
        before = bytes_read()
        cold_us = sum(model.each_us(calls[1:]))
        pages = (bytes_read() - before) / PAGE_BYTES
        warm_us = sum(model.each_us(calls[1:]))
    if not pages:
        problem = f"nothing was read from a disk for {folder.parent}: is it in memory, as tmpfs is?"
        raise InvalidRequestError.at("--folder", problem)
    return (cold_us - warm_us) / pages


def _plan(size_bytes: int) -> Plan:
    shape = size_bytes // row_bytes(DataType.INT8, _COLUMNS, "cpu"), _COLUMNS
    table = {"name": "t", "num_embeddings": shape[0], "embedding_dim": _COLUMNS}
    module = {"kind": "embedding_bag", "tables": [table]}
    group = {"name": "disk", "compute_device": "cpu", "memory": 1 << 50, "storage": "disk"}
    request = Request.parse(
        {"model": {"modules": [module]}, "topology": {"device_groups": [group]}}
    )
    shard = {"module": "", "table": "t", "rank": 0, "offsets": (0, 0), "sizes": shape}
    placed = {"sharding_type": "table_wise", "device_group": "disk", "shards": [shard]}
    return evaluate(request, [placed], bound=False)
