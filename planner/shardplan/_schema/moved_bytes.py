"""The bytes that must be copied to go from one placement to another."""

from collections.abc import Container, Iterable

from shardplan._schema.model import Table
from shardplan._schema.placement import TablePlacement, by_table
from shardplan._schema.plan import Plan
from shardplan._schema.storage import shard_bytes
from shardplan._schema.topology import Topology

#: A shard's (device group, rank, offsets, sizes).
_Rectangle = tuple[str, int, tuple[int, int], tuple[int, int]]


class Holding:
    """The shards of one table that the ranks held before, if they still suit the table."""

    def __init__(
        self,
        table: Table,
        topology: Topology,
        before: TablePlacement | None,
        disks_before: Container[str] = (),
    ) -> None:
        self._table = table
        self._devices = {group.name: group.compute_device for group in topology.device_groups}
        self._disks = _disks(topology)
        self._held: dict[tuple[str, int], list[tuple[tuple[int, int], tuple[int, int]]]] = {}
        shards = before.shards if before else ()
        width = max((shard.offsets[1] + shard.sizes[1] for _, shard in shards), default=0)
        # A plan's groups do not name a data type, but their bytes give it away.
        self.usable = width == table.embedding_dim and all(
            shard.bytes in (None, self._bytes(group, shard.sizes))
            for group, shard in shards
            if group in self._devices
        )
        for group, shard in shards if self.usable else ():
            if group not in disks_before:
                self._held.setdefault((group, shard.rank), []).append((shard.offsets, shard.sizes))

    def moved_bytes(self, shards: Iterable[_Rectangle]) -> int:
        """The bytes of these shards that must be copied, because their ranks did not hold them.
        A disk group copies nothing."""
        moved = 0
        for group, rank, offsets, sizes in shards:
            if group in self._disks:
                continue
            area = missing = sizes[0] * sizes[1]
            for old_offsets, old_sizes in self._held.get((group, rank), ()):
                rows, columns = (
                    max(0, min(a + n, b + m) - max(a, b))
                    for a, n, b, m in zip(offsets, sizes, old_offsets, old_sizes, strict=True)
                )
                missing -= rows * columns
            moved += self._bytes(group, sizes) * max(missing, 0) // max(area, 1)
        return moved

    def _bytes(self, group: str, sizes: tuple[int, int]) -> int:
        return shard_bytes(self._table.data_type, *sizes, self._devices[group])


def moved_bytes(before: Plan, after: Plan) -> dict[tuple[str, str], int]:
    """The bytes to copy for each `(module path, table name)` of `after`."""
    old, new = by_table(before.groups), by_table(after.groups)
    types = {(m.path, t.name): t.data_type for m, t in before.request.model.tables()}
    moved, disks = {}, _disks(before.request.topology)
    for module, table in after.request.model.tables():
        key = module.path, table.name
        held = old.get(key) if types.get(key) is table.data_type else None
        shards = new[key].shards if key in new else ()
        wanted = ((group, shard.rank, shard.offsets, shard.sizes) for group, shard in shards)
        moved[key] = Holding(table, after.request.topology, held, disks).moved_bytes(wanted)
    return moved


def _disks(topology: Topology) -> set[str]:
    return {group.name for group in topology.device_groups if group.on_disk}
