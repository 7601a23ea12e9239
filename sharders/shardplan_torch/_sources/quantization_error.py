"""How far quantized rows are from their float values."""

from collections.abc import Iterable
from math import sqrt

import torch

from shardplan._schema import DataType, Table
from shardplan_torch._rows.quantize import decoded, quantize_rows
from shardplan_torch._sources.source import WeightSource, chunks

# A larger table is measured on this many runs of rows, spread evenly over it.
_SAMPLE_RUNS = 16


def sampled_rows(table: Table) -> list[tuple[int, int]]:
    """The `(start, stop)` of each run of rows that is measured."""
    runs = list(chunks(table, 0, table.num_embeddings))
    return runs[:: -(-len(runs) // _SAMPLE_RUNS)]


def relative_errors(
    source: WeightSource, module_path: str, table: Table, kinds: Iterable[DataType]
) -> dict[DataType, float]:
    """For each type, the norm of a float table's error in it, over the norm of the table."""
    floats = table.model_copy(update={"data_type": DataType.FP32})
    squares, total = dict.fromkeys(kinds, 0.0), 0.0
    for start, stop in sampled_rows(table):
        values = source.read(module_path, floats, start, stop).cpu().view(torch.float32)
        total += float(values.norm()) ** 2
        for kind in squares:
            rows = quantize_rows(values, kind, source.quantizer)
            squares[kind] += float((decoded(rows, kind) - values).norm()) ** 2
    return {kind: sqrt(square / total) if total else 0.0 for kind, square in squares.items()}
