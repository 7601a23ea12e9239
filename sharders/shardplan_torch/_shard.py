"""Swaps a model's collections for their sharded forms."""

import warnings
from typing import Literal, TypeVar, cast

import torch
from torch import nn

from shardplan import InvalidRequestError, Plan
from shardplan._schema import Module
from shardplan_torch._arguments import OnBadId, check_on_bad_id, check_plan
from shardplan_torch._fused.threads import cores
from shardplan_torch._layout import RankLayout, lay_out
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.plan_engine import PlanEngine
from shardplan_torch._modules.swap import Swap
from shardplan_torch._ranks.local import device_of, load_ranks
from shardplan_torch._remote.launcher.launch import RemoteOptions, remote_ranks
from shardplan_torch._transfer import HOST
from shardplan_torch._weights.from_modules import ModuleWeights
from shardplan_torch._weights.opening import Weights, open_weights

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    plan: Plan,
    *,
    emulate: bool = False,
    weights: Weights | None = None,
    output: Literal["gathered", "sharded"] = "gathered",
    on_bad_id: OnBadId = "raise",
    rendezvous: str | None = None,
    bind: str | None = None,
    timeout: float = 10.0,
    connect_timeout: float = 600.0,
    threads: int | None = None,
) -> Model:
    """Swaps each planned module for its sharded form, and returns the model.

    Use the result: a model that is itself the collection cannot be changed in place. After any
    error the model is as it was.

    `emulate=True` runs cuda groups on the CPU, with CUDA's row layout. `weights` is a folder from
    `save_weights`, read instead of the model's own tables. With `output="sharded"` a module gives
    a dict of `Sharded`. With `on_bad_id="zero"` an id out of range reads zeros, and with "clamp"
    the nearest row; both count it. `threads` is the most that one call's CPU work may use: by
    default the `cores` of the plan's local cpu groups, and at most `torch.get_num_threads()`.

    Remote groups need `weights`, and a `rendezvous`: the "host:port" where this process listens
    for its workers. They reach it at `bind`, which is that host by default. The timeouts are
    seconds for one call, and for the workers to be ready.
    """
    _check_arguments(plan, output, on_bad_id, threads)
    threads = threads or _default_threads(plan)
    specs, swap = plan.request.model.modules, Swap(model, plan)
    devices = {spec.path: _output_device(plan, spec, emulate) for spec in specs}
    source = ModuleWeights(swap.sources) if weights is None else open_weights(weights, specs)
    swap.check(source)
    _warn_of_cores(plan)
    local, remote = _layouts(plan)
    options = RemoteOptions(rendezvous, bind, timeout, connect_timeout)
    engines: dict[str, PlanEngine] = {}
    with remote_ranks(plan, remote, source, options, engines) as served:
        ranks = served | load_ranks(plan, local, source, emulate, threads)
        gate = Gate()
        for spec in specs:
            engines[spec.path] = PlanEngine(
                plan.id,
                Outputs(spec, swap.table_order(spec)),
                ranks,
                devices[spec.path],
                gate,
                sharded=output == "sharded",
                need_indices=swap.need_indices(spec),
                on_bad_id=on_bad_id,
                threads=threads,
            )
    return cast(Model, swap.finish(engines))


def _check_arguments(plan: Plan, output: str, on_bad_id: str, threads: object) -> None:
    check_plan(plan)
    if output not in ("gathered", "sharded"):
        raise InvalidRequestError.at("output", f"is 'gathered' or 'sharded', not {output!r}")
    check_on_bad_id(on_bad_id)
    if threads is not None and not (type(threads) is int and threads > 0):
        raise InvalidRequestError.at("threads", f"is a whole number above 0, not {threads!r}")


def _default_threads(plan: Plan) -> int:
    return max(1, min(plan.request.topology.launcher_cores, torch.get_num_threads()))


def _warn_of_cores(plan: Plan) -> None:
    topology, held = plan.request.topology, {group.device_group for group in plan.groups}
    used = any(g.host_cores and not g.remote for g in topology.device_groups if g.name in held)
    if used and topology.launcher_cores > cores():
        warnings.warn(
            f"The plan counts on {topology.launcher_cores} cores for its local cpu groups, and "
            f"this process may use {cores()}, so large batches will take longer than predicted. "
            "Give those groups their `cores`, and plan again",
            RuntimeWarning,
            stacklevel=3,
        )


def _output_device(plan: Plan, spec: Module, emulate: bool) -> torch.device:
    assert spec.output_device is not None
    group = plan.request.topology.group(spec.output_device.device_group)
    return HOST if group.remote else device_of(group, spec.output_device.rank, emulate)


def _layouts(plan: Plan) -> tuple[list[RankLayout], list[RankLayout]]:
    """Of the ranks that hold shards: those in this process, and those in workers."""
    remote = {group.name for group in plan.request.topology.device_groups if group.remote}
    used = [layout for layout in lay_out(plan).values() if layout.kernels]
    return (
        [layout for layout in used if layout.place.device_group not in remote],
        [layout for layout in used if layout.place.device_group in remote],
    )
