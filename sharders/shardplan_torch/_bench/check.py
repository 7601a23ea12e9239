"""Holds some of a lookup's answers against plain torch, on rows read straight from their source."""

from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor, KeyedTensor

from shardplan import DeviceError
from shardplan._schema import BITS, Table
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._rows.quantize import FLOAT_DTYPES
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._spmd.sharded import Sharded

_SAMPLES = 4
# The error allowed, as a part of the sum of the sizes of what was added up: for decoding rows,
# which CUDA does in FP16. The rounding of the sum and of the output comes on top.
_ON_CPU, _ON_GPU = 1e-5, 2**-10


def check_answer(
    outputs: Outputs, batch: KeyedJaggedTensor, answer: Any, source: WeightSource, on_gpu: bool
) -> int:
    """Checks a few samples from all over the batch, and gives how many ids those have."""
    module, features, size, checked = outputs.module, batch.to_dict(), batch.stride(), 0
    for key, table, feature in outputs.all:
        found, given = _values(answer, key), features[feature]
        offsets = given.offsets().tolist()
        for sample in {(size - 1) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}:
            ids = slice(offsets[sample], offsets[sample + 1])
            rows = _decoded(source, module.path, table, given.values()[ids].tolist())
            checked += len(rows)
            if module.is_weighted:
                rows *= given.weights()[ids, None]
            expected, sizes, mine = rows, rows.abs(), found[ids]
            if module.pooled:
                count = max(len(rows), 1) if table.pooling == "MEAN" else 1
                expected, sizes, mine = rows.sum(0) / count, sizes.sum(0) / count, found[sample]
            # Each FP32 addition of a bag may round, and all in one direction.
            added = len(rows) * 2**-24 if module.pooled else 0
            part = (_ON_GPU if on_gpu else _ON_CPU) + added + torch.finfo(found.dtype).eps
            allowed = sizes * part + 1e-6
            if (
                not torch.isclose(mine.double(), expected, 0, 0, equal_nan=True)
                .logical_or((mine - expected).abs() <= allowed)
                .all()
            ):
                raise DeviceError(
                    f"a wrong answer: output {key!r} of module {module.path!r} is off by "
                    f"{(mine - expected).abs().max():.3g} in sample {sample}"
                )
    return checked


def _values(answer: Any, key: str) -> torch.Tensor:
    value = answer[key]
    if not isinstance(answer, KeyedTensor):
        value = value.full() if isinstance(value, Sharded) else value.values()
    values: torch.Tensor = value.cpu()
    return values


def _decoded(source: WeightSource, module: str, table: Table, ids: list[int]) -> torch.Tensor:
    """Rows as doubles: plain floats, or an FP16 scale and bias and integers, lowest bits first."""
    if not ids:
        return torch.zeros(0, table.embedding_dim, dtype=torch.float64)
    rows = source.read_ids(module, table, np.array(ids))
    if table.data_type in FLOAT_DTYPES:
        return rows.view(FLOAT_DTYPES[table.data_type]).double()
    bits = BITS[table.data_type]
    scale, bias = rows[:, :4].flatten().view(torch.float16).view(-1, 2, 1).double().unbind(1)
    codes = (rows[:, 4:, None].long() >> torch.arange(0, 8, bits)) & (2**bits - 1)
    values: torch.Tensor = codes.flatten(1) * scale + bias
    return values
