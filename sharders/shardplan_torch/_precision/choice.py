"""What `choose_data_types` gives."""

import html
import shlex
from collections.abc import Callable, Mapping, Sequence

from shardplan._pictures.data_types import Point, Row, data_types_picture


class _Types(dict[str, str]):
    """Types, with the quantizer that they were chosen for. A copy keeps it, changed or not."""

    quantizer: str

    def __or__(self, changes: Mapping[str, str]) -> "_Types":  # type: ignore[override]
        types = _Types({**self, **changes})
        types.quantizer = self.quantizer
        return types

    def copy(self) -> "_Types":
        return self | {}


class DataTypes(_Types):
    """Each table's type, to pass as `data_type`. Print it for the details.

    `drift` was measured on the held-out batches. `bytes` is the tables' size in a checkpoint.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        drift: float,
        quantizer: str,
        curve: Callable[[], Sequence[Point]],
        notes: Sequence[str],
    ) -> None:
        super().__init__((row.label, row.data_type) for row in rows)
        self.drift, self.bytes, self.quantizer = drift, sum(x.bytes for x in rows), quantizer
        self._shown = rows, Point(self.bytes, drift, ""), curve, notes

    @property
    def flags(self) -> str:
        """This choice as the flags of `shardplan convert`."""
        types = (word for item in self.items() for word in ("--data-type", "=".join(item)))
        return shlex.join([*types, "--quantizer", self.quantizer])

    def __str__(self) -> str:
        return f"{data_types_picture(*self._shown)}\nFor `shardplan convert`:\n{self.flags}"

    def _repr_html_(self) -> str:
        flags = f"<p>For <code>shardplan convert</code>: <code>{html.escape(self.flags)}</code></p>"
        return data_types_picture(*self._shown).html() + flags
