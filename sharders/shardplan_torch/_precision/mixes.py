"""The bytes and the predicted drift of every mix of types, from one trial of each table in each."""

import numpy as np

from shardplan._pictures.data_types import Point
from shardplan._schema import DataType, Table, column_step, row_bytes
from shardplan_torch._fused.slots import Array
from shardplan_torch._precision.knapsack import cheapest

#: From the narrowest up. A mix has each unit's place in this.
TYPES = DataType.INT2, DataType.INT4, DataType.INT8, DataType.FP16, DataType.FP32
_CURVE_POINTS = 24


def bytes_in(table: Table, data_type: DataType) -> float:
    """A table's bytes in a type: infinite if a CPU's or a GPU's kernels do not take its width in
    that type."""
    if table.embedding_dim % column_step(data_type):
        return np.inf
    return table.num_embeddings * row_bytes(data_type, table.embedding_dim, "cpu")


class Mixes:
    """The bytes and the drift of each unit in each type. Both arrays are `[unit, type]`. The units'
    drifts add up when raised to `power`."""

    def __init__(self, sizes: Array, drifts: Array, power: int) -> None:
        self._sizes, self._power = np.where(np.isinf(drifts), np.inf, sizes), power
        self._parts, self._units = drifts**power, np.arange(len(sizes))
        self._curve: list[Point] = []

    def bytes(self, mix: Array) -> int:
        return int(self._sizes[self._units, mix].sum())

    def drift(self, mix: Array) -> float:
        return float(self._parts[self._units, mix].sum() ** (1 / self._power))

    def shares(self, mix: Array) -> Array:
        parts = self._parts[self._units, mix]
        return np.asarray(parts / (parts.sum() or 1))

    def smallest(self, max_drift: float) -> Array:
        return cheapest(self._sizes, self._parts, max_drift**self._power)

    def truest(self, max_bytes: float) -> Array:
        return cheapest(self._parts, self._sizes, max_bytes)

    def single(self, data_type: DataType) -> Array:
        """The mix with each unit in this type, or else in the next wider one that it may have."""
        is_wider = np.arange(len(TYPES)) >= TYPES.index(data_type)
        return np.asarray((np.isfinite(self._sizes) & is_wider).argmax(1))

    def curve(self) -> list[Point]:
        """Some of the best mixes, and then each single type."""
        if not self._curve:
            least, most = self._sizes.min(1).sum(), self.bytes(self.single(DataType.FP16))
            mixes = [(self.truest(size), "") for size in np.geomspace(least, most, _CURVE_POINTS)]
            mixes += [(self.single(kind), str(kind)) for kind in TYPES]
            self._curve = [Point(self.bytes(mix), self.drift(mix), name) for mix, name in mixes]
        return self._curve
