"""`save_weights`: a model's tables as a checkpoint."""

import os
from collections.abc import Iterable, Mapping

from torch import nn

from shardplan_torch._torchrec.collections import collection_at
from shardplan_torch._torchrec.describe import describe
from shardplan_torch._weights.from_modules import ModuleWeights
from shardplan_torch._weights.write import write_checkpoint


def save_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    data_type: str | Mapping[str, str] | None = None,
    paths: Iterable[str] | None = None,
) -> None:
    """Writes the model's embedding tables to `folder`, as a checkpoint that fits any plan.

    The model may be float, quantized or sharded. A checkpoint that is already there is replaced
    in one step, or not at all. `data_type` and `paths` are as in `describe`.
    """
    spec = describe(model, data_type=data_type, paths=paths)
    source = ModuleWeights({m.path: collection_at(model, m.path) for m in spec.modules})
    for module in spec.modules:
        source.check(module)
    write_checkpoint(folder, spec, source)
