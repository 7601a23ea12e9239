"""`shard`: loads a plan, and swaps a model's collections for their sharded forms."""

from collections.abc import Iterable
from typing import Literal, TypeVar, cast

from torch import nn

from shardplan import InvalidRequestError, Plan
from shardplan_torch._arguments import OnBadId, check_on_bad_id, check_plan, checked_number
from shardplan_torch._modules.swap import Swap
from shardplan_torch._serving.calls import gate_calls
from shardplan_torch._serving.dense import DenseLayers, tied_writes, write_dense
from shardplan_torch._serving.options import (
    Options,
    check_source,
    checked_connect,
    checked_seconds,
    checked_tls,
)
from shardplan_torch._serving.served_model import ServedModel
from shardplan_torch._serving.snapshot import output_device, warn_of_cores
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._store.folder import Folder
from shardplan_torch._store.opening import Weights, naming_tables, open_weights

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
    mmap: bool = False,
    follow: bool | Literal["checkpoints"] = False,
    connect: Iterable[str] | None = None,
    version: int | None = None,
    tls: Folder | Literal[False] | None = None,
) -> Model:
    """Swaps each planned module for its sharded form, and returns the model.

    Use the result: a model that is itself the collection cannot be changed in place. After any
    error the model is as it was.

    `emulate=True` runs cuda groups on the CPU, with CUDA's row layout. `weights` is a folder from
    `save_weights`, read instead of the model's own tables. With `output="sharded"` a module gives
    a dict of `Sharded`. With `on_bad_id="zero"` an id out of range reads zeros, and with "clamp"
    the nearest row; both count it. `threads` is the most that one call's CPU work may use: by
    default the `cores` of the plan's local cpu groups, and at most `torch.get_num_threads()`.

    With `mmap=True` CPU shards are read in place from the checkpoint, so processes share them. Disk
    groups are always read in place, and so need `weights`.

    With `follow=True` the model goes on taking what is published to the folder, and rollbacks. With
    "checkpoints" it also switches to each checkpoint that becomes current. With `version` it serves
    that one, staged or earlier, and stays there until a `reload`. A call of the model sees one
    version, in all its modules and dense layers.

    Remote groups need `weights`, and a way to their workers. `connect` lists the "host:port" of
    workers that listen, and implies `follow`. Or `rendezvous` is the "host:port" where this process
    listens for workers of its own; if that host is only forwarded here, it listens at `bind`. The
    timeouts are seconds for one call, and for the workers to be ready. Both sides prove themselves
    with the folder's credentials. `tls` is a folder with ca.crt, tls.crt and tls.key to use in
    their place, or False for plain text.
    """
    _check_arguments(plan, output, on_bad_id, threads, follow)
    version = checked_number(version, "version")
    if connect is not None and rendezvous is not None:
        raise InvalidRequestError.at("connect", "and rendezvous are two ways to workers: pass one")
    options = Options(
        emulate=emulate,
        sharded=output == "sharded",
        on_bad_id=on_bad_id,
        threads=threads,
        mmap=mmap,
        follow=follow or connect is not None,
        is_pinned=version is not None,
        connect=() if connect is None else checked_connect(connect),
        rendezvous=rendezvous,
        bind=bind,
        tls=checked_tls(tls),
        timeout_s=checked_seconds(timeout, "timeout"),
        connect_timeout_s=checked_seconds(connect_timeout, "connect_timeout"),
    )
    specs, swap = plan.request.model.modules, Swap(model, plan)
    for spec in specs:
        output_device(plan, spec, emulate)  # a missing GPU is reported before any weights are read
    with naming_tables(plan.disk_shards()):
        source = (
            ModuleWeights(swap.sources)
            if weights is None
            else open_weights(weights, specs, version)
        )
        check_source(source, weights, options, plan)
    warn_of_cores(plan)
    served = ServedModel(
        plan, source, options, swap.forms, DenseLayers(model, swap.sources.values())
    )
    try:
        result = swap.finish(served)
    except BaseException:
        served.disconnect("shard() failed")
        raise
    if isinstance(source, TrainingWeights):
        write_dense(tied_writes(result, source, specs))
    gate_calls(result, served)
    served.start({spec.path: result.get_submodule(spec.path) for spec in specs})
    return cast(Model, result)


def _check_arguments(
    plan: Plan, output: str, on_bad_id: str, threads: object, follow: object
) -> None:
    check_plan(plan)
    if output not in ("gathered", "sharded"):
        raise InvalidRequestError.at("output", f"is 'gathered' or 'sharded', not {output!r}")
    check_on_bad_id(on_bad_id)
    if follow not in (False, True, None, "checkpoints"):
        raise InvalidRequestError.at("follow", f'is True, False or "checkpoints", not {follow!r}')
    if threads is not None and not (type(threads) is int and threads > 0):
        raise InvalidRequestError.at("threads", f"is a whole number above 0, not {threads!r}")
