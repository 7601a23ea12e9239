"""`describe`: the `model` part of a request, read from a torch model."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from shardplan._schema import Model, presets
from shardplan_torch._arguments import OnBadId, check_on_bad_id
from shardplan_torch._fused.row_order import RowOrder, stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._sources.step_state import steps_from
from shardplan_torch._steps.steps import Steps
from shardplan_torch._store.as_stored import as_stored, model_in, with_stored_types
from shardplan_torch._store.opening import Weights, open_weights
from shardplan_torch._torchrec.access_curve import AccessHistogram
from shardplan_torch._torchrec.collections import is_sharded
from shardplan_torch._torchrec.describe import tables_of, with_fields
from shardplan_torch._torchrec.plain import PLAIN
from shardplan_torch._torchrec.samples import measure

# So many plain embeddings are worth a word on what a collection would save.
_MANY_PLAIN = 8


def describe(
    model: nn.Module,
    samples: object = None,
    weights: Weights | None = None,
    *,
    data_type: str | Mapping[str, str] | None = None,
    paths: Iterable[str] | None = None,
    on_bad_id: OnBadId = "raise",
) -> Model:
    """The model's embedding collections and their tables. No rows are read.

    Args:
        model: has TorchRec collections or plain embeddings: float, quantized, on the meta device,
            or from `shard`.
        samples: batches of real traffic, from which pooling factors and `access_cdf` are measured:
            a KeyedJaggedTensor, or any iterable, mapping or dataclass that holds some. For a plain
            embedding, a sample maps its path to its input, or to a tuple of its arguments.
        weights: what the model is to be served from, as in `shard`. Where that checkpoint stores
            hot rows first, `access_cdf` is over its order, and `state_bytes` counts its maps.
        data_type: what float tables are to be quantized to, such as "INT8", or that by table name
            or glob, where the most specific key wins. Left out, they have their type in a folder
            from `save_weights`, or else their own.
        paths: the modules to describe, as in `named_modules()`. By default all collections, or if
            there is none, every `nn.Embedding` and `nn.EmbeddingBag`.
        on_bad_id: as in `shard`, for an id out of range in the samples. With "zero" it counts in
            its bag's length and for no row. With "clamp" it counts for the nearest row.
    """
    check_on_bad_id(on_bad_id)
    spec, modules, settled = tables_of(model, data_type, paths)
    _warn_of_many_calls(modules)
    if weights is None and samples is None:
        return spec
    own = ModuleWeights({path: m for path, m in modules.items() if is_sharded(m)})
    source = own if weights is None else open_weights(weights, spec.modules)
    if weights is not None:
        spec = with_stored_types(spec, settled, model_in(source))
        for module in spec.modules:
            source.check(module)
    spec = _in_order(spec, own, source)
    if samples is None:
        return spec
    orders = [source.order(module.path, table.name) for module, table in spec.tables()]
    steps = {} if weights is None else steps_from(source, modules)
    return _measured(spec, modules, steps, orders, samples, on_bad_id)


def _warn_of_many_calls(modules: Mapping[str, nn.Module]) -> None:
    """One collection for the bags and one for the sequences would do the work of them all."""
    plain = [isinstance(m, nn.EmbeddingBag) for m in modules.values() if isinstance(m, PLAIN)]
    if len(plain) < _MANY_PLAIN:
        return
    fewer, cpu, gpu = len(plain) - len(set(plain)), presets()["cpu"], presets()["a100"]
    launch_us = gpu["start_us"] + gpu["launch_us"]
    trip_us = sum(cpu[figure] for figure in ("start_us", "message_us", "worker_us"))
    logging.getLogger("shardplan").warning(
        f"The model has {len(plain)} plain embeddings. In the launcher's own memory that costs "
        "little, but on a GPU each is a launch, and on a worker a round trip. As TorchRec "
        f"collections they would save about {fewer * launch_us / 1e3:.1f} ms a batch on GPUs, and "
        f"{fewer * trip_us / 1e3:.1f} ms on workers."
    )


def _in_order(spec: Model, own: WeightSource, source: WeightSource) -> Model:
    """The tables with the curves of `source`'s order. A sharded model's curves are over its `own`
    order, which `source` may not have."""
    stale = ({"access_cdf": None} if own.order(m.path, t.name) else {} for m, t in spec.tables())
    modules = (
        as_stored(module, source) if source is not own or own.orders(module) else module
        for module in with_fields(spec, stale).modules
    )
    return Model(modules=tuple(modules))


def _measured(
    spec: Model,
    modules: Mapping[str, Any],
    steps: Mapping[str, Steps],
    orders: list[RowOrder | None],
    samples: object,
    on_bad_id: OnBadId,
) -> Model:
    """The tables with their traffic measured from samples. These may be the very samples that chose
    an order, in which its rows look too hot. So the curve is never above the order's own, which was
    measured on samples that were held out."""
    limits = [order.curve if order else () for order in orders]
    histograms = [
        AccessHistogram(table.num_embeddings, tuple(rows for rows, _ in limit))
        for (_, table), limit in zip(spec.tables(), limits, strict=True)
    ]

    def count(table: int, ids: Array) -> None:
        histograms[table].add(stored_rows(orders[table], ids))

    bags = measure(spec, modules, steps, samples, on_bad_id, count)
    fields = (
        own | {"access_cdf": histogram.curve(limit) or None}
        for own, histogram, limit in zip(bags, histograms, limits, strict=True)
    )
    return with_fields(spec, fields)
