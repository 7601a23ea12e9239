"""`save_weights`: a model's tables as a checkpoint."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from torch import nn

from shardplan import WeightsError
from shardplan._schema import Model
from shardplan_torch._arguments import OnBadId, check_on_bad_id
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.order.ranking import Ranking
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._sources.step_state import find_state, steps_from
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._store.as_stored import with_stored_types
from shardplan_torch._store.file_format import file_in
from shardplan_torch._store.opening import Weights, open_weights
from shardplan_torch._store.write import write_checkpoint
from shardplan_torch._torchrec.collections import is_sharded
from shardplan_torch._torchrec.describe import tables_of
from shardplan_torch._torchrec.samples import measure
from shardplan_torch._torchrec.steps import steps_of


def save_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    weights: Weights | None = None,
    samples: object = None,
    *,
    data_type: str | Mapping[str, str] | None = None,
    paths: Iterable[str] | None = None,
    on_bad_id: OnBadId = "raise",
) -> None:
    """Writes the model's embedding tables to `folder`, as a checkpoint that fits any plan.

    The state of managed collision and of feature processors goes with them. The model may be
    float, quantized or sharded. `weights` is as in `shard`: it is read in place of the model's
    tables, which may then be on the meta device. A checkpoint that is already there is replaced
    in one step, or not at all. If it is also the source, what is published meanwhile is kept.

    With `samples`, each table that gains by it has its hottest rows stored first. Without them, the
    rows stay in the source's order. `samples`, `data_type`, `paths` and `on_bad_id` are as in
    `describe`.
    """
    check_on_bad_id(on_bad_id)
    spec, modules, typed = tables_of(model, data_type, paths)
    source = ModuleWeights(modules) if weights is None else open_weights(weights, spec.modules)
    if weights is None and _follow(modules.values(), file_in(folder).parent):
        # It may have changes that the model has not applied yet. If one is damaged, this mends it.
        with suppress(WeightsError):
            source, weights = open_weights(folder), folder
    with closing(source):
        spec = with_stored_types(spec, modules, typed, source)
        check_source(source, spec, folder)
        for path, module in modules.items():
            find_state(path, steps_of(path, module), source)
        orders = None
        if samples is not None:
            ranking = Ranking([table.num_embeddings for _, table in spec.tables()])
            steps = {} if weights is None else steps_from(source, modules)
            measure(spec, modules, steps, samples, on_bad_id, ranking.add)
            names = [(module.path, table.name) for module, table in spec.tables()]
            orders = dict(zip(names, ranking.orders(), strict=True))
            del ranking, steps
        write_checkpoint(folder, spec, source, orders=orders)


def _follow(modules: Iterable[Any], folder: Path) -> bool:
    return all(is_sharded(m) and m.engine.host.follows_checkpoint_in(folder) for m in modules)


def check_source(source: WeightSource, spec: Model, folder: str | os.PathLike[str]) -> None:
    """Raises unless the source has these tables, and writing to `folder` would leave it intact."""
    target = file_in(folder)
    origin = source.state.path if isinstance(source, TrainingWeights) else None
    if origin and any(p.exists() and p.samefile(origin) for p in (target, target.parent)):
        raise WeightsError(
            f"writing to {folder} would replace or hide the training checkpoint {origin}. "
            "Choose another folder"
        )
    for module in spec.modules:
        source.check(module)
