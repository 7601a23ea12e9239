"""Random rows for tables of any size, which every process makes alike and nobody has to store."""

import zlib
from functools import lru_cache

import torch

from shardplan._schema import DataType, Module, Table
from shardplan_torch._rows.quantize import quantize_rows
from shardplan_torch._sources.source import WeightSource

# A prime, so that a row which is read from the wrong shard is seldom the same row.
_DISTINCT_ROWS = 1021


class MadeUpWeights(WeightSource):
    """Each table repeats the same few rows, from a start of its own."""

    is_shared = True

    def check(self, module: Module) -> None:
        """It has every table."""

    def read(self, module_path: str, table: Table, start: int, stop: int) -> torch.Tensor:
        first = (zlib.crc32(f"{module_path}:{table.name}".encode()) + start) % _DISTINCT_ROWS
        repeats = -(-(first + stop - start) // _DISTINCT_ROWS)
        return _rows(table.data_type, table.embedding_dim).repeat(repeats, 1)[first:][
            : stop - start
        ]


@lru_cache(16)
def _rows(data_type: DataType, columns: int) -> torch.Tensor:
    values = torch.rand(_DISTINCT_ROWS, columns, generator=torch.Generator().manual_seed(0))
    return quantize_rows(2 * values - 1, data_type)
