"""`save_weights`: a model's tables as a checkpoint."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing

from torch import nn

from shardplan import WeightsError
from shardplan._schema import Model
from shardplan_torch._torchrec.collections import collection_at
from shardplan_torch._torchrec.describe import describe
from shardplan_torch._torchrec.steps import steps_of
from shardplan_torch._weights.file_format import file_in
from shardplan_torch._weights.from_modules import ModuleWeights
from shardplan_torch._weights.opening import Weights, open_weights
from shardplan_torch._weights.source import WeightSource
from shardplan_torch._weights.step_state import find_state
from shardplan_torch._weights.training.source import TrainingWeights
from shardplan_torch._weights.write import write_checkpoint


def save_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    weights: Weights | None = None,
    *,
    data_type: str | Mapping[str, str] | None = None,
    paths: Iterable[str] | None = None,
) -> None:
    """Writes the model's embedding tables to `folder`, as a checkpoint that fits any plan.

    The state of managed collision and of feature processors goes with them. The model may be
    float, quantized or sharded. `weights` is as in `shard`: it is read in place of the model's
    tables, which may then be on the meta device. A checkpoint that is already there is replaced
    in one step, or not at all. `data_type` and `paths` are as in `describe`.
    """
    spec = describe(model, data_type=data_type, paths=paths)
    modules = {module.path: collection_at(model, module.path) for module in spec.modules}
    source = ModuleWeights(modules) if weights is None else open_weights(weights, spec.modules)
    with closing(source):
        check_source(source, spec, folder)
        for path, module in modules.items():
            find_state(path, steps_of(path, module), source)
        write_checkpoint(folder, spec, source)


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
