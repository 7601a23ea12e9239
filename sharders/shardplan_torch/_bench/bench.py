"""`shardplan bench`: checks a plan's answers on this machine, and measures what it predicts."""

import gc
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from shardplan import DeviceError, InvalidRequestError, Plan, evaluate
from shardplan._schema import PROCESS_BYTES, format_bytes
from shardplan_torch._bench.check import check_answer
from shardplan_torch._bench.open_loop import UnderLoad, under_load
from shardplan_torch._bench.served import Served, draw_calls, served, source_of
from shardplan_torch._layout import remote_ranks
from shardplan_torch._store.folder import Folder
from shardplan_torch._store.opening import naming_tables
from shardplan_torch._torchrec.describe import with_fields

# Ids enough for their rows to be several times any cache.
_IDS = 2_000_000
# With a rate, the other figures get this much more time.
_BESIDE_S = 2


class Measured(NamedTuple):
    """What a plan did on this machine."""

    latency_us: float  # the median
    p99_us: float
    samples_per_s: float
    memory_bytes: int  # that the launcher's shards held, on the host and on GPUs
    checked_ids: int


def bench(
    plan: Plan,
    weights: Folder | None,
    emulate: bool,
    seconds: float,
    per_s: float | None = None,
    dense_ms: float = 0,
) -> tuple[Measured, UnderLoad | None]:
    """Half of the time goes to one caller, and half to as many as keep every core and rank busy.
    With `per_s`, the time goes to requests that arrive at that rate."""
    _check_memory(plan, emulate)
    on_disk = bool(plan.disk_shards())
    if on_disk and weights is None:
        problem = "is needed, since the plan has disk shards: name a checkpoint on that disk"
        raise InvalidRequestError.at("--weights", problem)
    with naming_tables(plan.disk_shards()):
        source = source_of(weights)
    with served(plan, weights, emulate) as model:
        calls = draw_calls(plan.request, _IDS, np.random.default_rng(0), model.orders)
        outputs = [module.engine.outputs for module in model.modules]
        checked = sum(
            check_answer(*lookup, source, not emulate and _has_cuda(plan))
            for lookup in zip(outputs, calls[0], model(calls[0]), strict=True)
        )
        loaded = None
        if per_s is not None:
            if on_disk:  # no batch may come twice
                calls = draw_calls(
                    plan.request,
                    _IDS,
                    np.random.default_rng(),
                    model.orders,
                    round(per_s * seconds),
                )
            loaded = under_load(model, plan, calls, per_s, dense_ms, seconds)
            seconds = min(seconds, _BESIDE_S)
        if on_disk:
            times, together = _on_new_batches(model, plan, seconds / 2)
        else:
            times = model.latencies_us(calls, seconds / 2)
            together = model.calls_per_s(calls, seconds / 2, callers_for(plan))
        gpus = model.gpus
        held = _memory_bytes(gpus)
    # The growth since before `shard` would count the compiler too.
    gc.collect()
    held -= _memory_bytes(gpus)
    calls_per_s = max(together, 1e6 / float(np.mean(times)))
    median, p99 = np.percentile(times, [50, 99]).tolist()
    samples_per_s = calls_per_s * plan.request.batch_size
    return Measured(median, p99, samples_per_s, max(held, 0), checked), loaded


def as_benched(plan: Plan, weights: Folder | None) -> Plan:
    """The plan, priced without the steps that `bench` leaves out. It has no raw ids and no model
    code, and only a checkpoint has an order."""
    kept = {"order"} if weights else set()
    model = plan.request.model
    if all(kept.issuperset(table.steps) for _, table in model.tables()):
        return plan
    fields = ({"steps": list(kept.intersection(table.steps))} for _, table in model.tables())
    request = plan.request.model_copy(update={"model": with_fields(model, fields)})
    return evaluate(request, plan.groups, bound=False)


def _on_new_batches(model: Served, plan: Plan, seconds: float) -> tuple[list[float], float]:
    """The calls' times, and the calls a second of many callers. A batch that came again would find
    all its rows in the page cache, so none does, nor one of an earlier run."""
    draw = partial(draw_calls, plan.request, _IDS, np.random.default_rng(), model.orders)
    times: list[float] = []
    while (left := seconds - sum(times) / 1e6) > 0 or not times:
        times += model.each_us(draw(), left)
    return times, model.calls_per_s(draw(), seconds, callers_for(plan), once=True)


def callers_for(plan: Plan) -> int:
    """One for each core, and two more to keep GPUs, workers and disks busy."""
    return max(plan.request.topology.launcher_cores, 1) + 2 * bool(
        remote_ranks(plan) or _has_cuda(plan) or plan.disk_shards()
    )


def _has_cuda(plan: Plan) -> bool:
    group = plan.request.topology.group
    return any(group(shards.device_group).compute_device == "cuda" for shards in plan.groups)


def _check_memory(plan: Plan, emulate: bool) -> None:
    group = plan.request.topology.group
    on_host = (r for r in plan.ranks if emulate or group(r.device_group).compute_device == "cpu")
    needed = sum(
        r.buffer_bytes + (0 if group(r.device_group).on_disk else r.weight_bytes) for r in on_host
    )
    needed += PROCESS_BYTES * len(remote_ranks(plan))
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise DeviceError(
            f"the plan needs {format_bytes(needed)} of this machine's memory, with all its workers "
            f"here, and the machine has {format_bytes(memory)}. Bench a plan for smaller tables"
        )


def _memory_bytes(gpus: list[torch.device]) -> int:
    """It leaves out the pages of files, which belong to the system's page cache."""
    _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    private = (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return private + sum(torch.cuda.memory_allocated(gpu) for gpu in gpus)
