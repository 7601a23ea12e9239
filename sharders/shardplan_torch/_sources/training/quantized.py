"""Tables in the state dicts of TorchRec's quantized modules.

They are bytes, with rows padded to the module's alignment, and say neither their type nor their
width: 8 columns of INT8, INT4 or FP16 all take 16 bytes. So the first rows are held against each
reading. Padding is zeros, and a table's last columns are not.
"""

from typing import NamedTuple

import torch

from shardplan._schema import BITS, DataType, row_bytes, scale_bias_bytes
from shardplan_torch._rows.quantize import FLOAT_DTYPES
from shardplan_torch._sources.training.tensors import SavedState, SavedTensor

_SAMPLE_ROWS = 1024
_ALIGNMENTS = [1 << power for power in range(8)]
_HEADER_BYTES = scale_bias_bytes(DataType.INT8)
# Widths are nearly always multiples of this, and one column alone may be every row's minimum.
_COLUMN_STEP = 4


class QuantizedRows(NamedTuple):
    """A table's bytes, after its scales and biases if the state dict keeps those apart."""

    parts: list[SavedTensor]

    @classmethod
    def at(cls, state: SavedState, key: str, label: str) -> "QuantizedRows":
        if f"{key}_qscale.0" in state.tensors:
            raise state.error(
                f"has {label} as TorchRec's column-wise inference shards, each with scales of its "
                "own. Use the state dict of the quantized model before it is sharded"
            )
        keys = [k for k in (f"{key}_qscale", f"{key}_qbias") if k in state.tensors]
        *header, codes = parts = [state.intact(k, label) for k in (*keys, key)]
        if (
            header
            and [(p.shape, p.dtype) for p in header] != [((codes.shape[0], 1), torch.half)] * 2
        ):
            raise state.error(f"lacks an FP16 scale and bias for each row of {label}, key {key!r}")
        return cls(parts)

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Whole rows, with any padding."""
        return torch.cat([part.read(start, stop).cpu().view(torch.uint8) for part in self.parts], 1)

    def possible_types(self, columns: int) -> list[DataType]:
        """The types in which these can be rows of that many columns."""
        sample = self._sample()
        return [kind for kind in self._marked_types() if self._fits(sample, kind, columns)]

    def guess(self) -> tuple[DataType, int]:
        """The rows' likeliest type and width."""
        sample = self._sample()
        readings = [(kind, self._columns(sample, kind)) for kind in self._marked_types()]
        return next((r for r in readings if self._fits(sample, *r)), readings[0])

    def _columns(self, sample: torch.Tensor, kind: DataType) -> int:
        sizes = sample.shape[1], _used(sample)
        most, used = ((size - scale_bias_bytes(kind)) * 8 // BITS[kind] for size in sizes)
        if len(self.parts) > 1 or used <= 0:
            return most
        return min(most, -(-used // _COLUMN_STEP) * _COLUMN_STEP)

    def _sample(self) -> torch.Tensor:
        return self.read(0, min(self.parts[-1].shape[0], _SAMPLE_ROWS))

    def _marked_types(self) -> list[DataType]:
        kinds = [k for k in DataType if len(self.parts) == 1 or k not in FLOAT_DTYPES]
        return [kind for kind in kinds if self.parts[-1].bits in (None, BITS[kind])]

    def _fits(self, sample: torch.Tensor, kind: DataType, columns: int) -> bool:
        size, width = row_bytes(kind, columns, "cpu"), sample.shape[1]
        if columns * BITS[kind] % 8 or width not in (-(-size // a) * a for a in _ALIGNMENTS):
            return False
        if len(self.parts) > 1:
            return width == size
        unused = size - _used(sample)
        filled_rows = int(sample[:, _HEADER_BYTES:].any(1).sum())
        is_narrower = 8 * unused >= min(32, _COLUMN_STEP * BITS[kind]) and unused * filled_rows >= 4
        if unused < 0 or is_narrower:
            return False
        if kind in FLOAT_DTYPES:
            return not sample[:, :size].flatten().view(FLOAT_DTYPES[kind]).isnan().any()
        scales = sample[:, :2].flatten().clone().view(torch.float16)
        return bool((scales >= 0).all())


def _used(sample: torch.Tensor) -> int:
    """The bytes of a row up to the last that is not zero in any of these."""
    return 1 + max(sample.any(0).nonzero().flatten().tolist(), default=-1)
