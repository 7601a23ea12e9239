"""What changes from one plan to another."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardplan._errors import InvalidRequestError
from shardplan._schema.display import picture_of
from shardplan._schema.model import Table
from shardplan._schema.moved_bytes import moved_bytes
from shardplan._schema.placement import TablePlacement
from shardplan._schema.plan import Plan


class TableChange(NamedTuple):
    """How one table differs between two plans. `resized` is a table with another shape or data
    type, whether or not it also moved."""

    table: str
    change: Literal["moved", "resized", "added", "removed"]
    before: TablePlacement | None
    after: TablePlacement | None
    moved_bytes: int

    @property
    def moved(self) -> bool:
        """Whether the table changed its ranks or its cuts. Growing or shrinking in place is no
        move."""
        if self.change != "resized" or not (self.before and self.after):
            return self.change == "moved"
        return _cuts(self.before) != _cuts(self.after)


@dataclass(frozen=True, repr=False)
class PlanDiff:
    """The change from plan `before` to plan `after`. Printed, it is a picture."""

    before: Plan = field(compare=False)
    after: Plan = field(compare=False)
    #: The tables that changed, from the one with the most bytes to copy.
    tables: tuple[TableChange, ...]
    moved_bytes: int
    latency_change_us: float
    memory_change_bytes: int

    @property
    def moved_share(self) -> float:
        """`moved_bytes`, as a share of the weights in `after`."""
        return self.moved_bytes / max(sum(rank.weight_bytes for rank in self.after.ranks), 1)

    def __rich__(self) -> Any:
        return picture_of(self)

    def __repr__(self) -> str:
        return str(self.__rich__()).rstrip()

    def _repr_html_(self) -> str:
        return str(picture_of(self).html())


def diff(before: Plan, after: Plan) -> PlanDiff:
    """The tables that moved, the bytes to copy, and the change in latency and memory."""
    for name, plan in (("before", before), ("after", after)):
        if not isinstance(plan, Plan):
            raise InvalidRequestError.at(name, f"must be a Plan, not a {type(plan).__name__}")
    old, new = _tables(before), _tables(after)
    copied = moved_bytes(before, after)
    was, now = ({(s.module, s.table) for s in plan.disk_shards()} for plan in (before, after))
    stored = now - was  # its group may only have become a disk group
    changes = [
        TableChange(label, "removed", placement, None, 0)
        for key, (label, _, placement) in old.items()
        if key not in new
    ]
    for key, (label, table, placement) in new.items():
        if key not in old:
            changes.append(TableChange(label, "added", None, placement, copied[key]))
        elif _form(table) != _form(old[key][1]):
            changes.append(TableChange(label, "resized", old[key][2], placement, copied[key]))
        elif _layout(placement) != _layout(old[key][2]) or copied[key] or key in stored:
            changes.append(TableChange(label, "moved", old[key][2], placement, copied[key]))
    return PlanDiff(
        before,
        after,
        tables=tuple(sorted(changes, key=lambda change: -change.moved_bytes)),
        moved_bytes=sum(change.moved_bytes for change in changes),
        latency_change_us=after.latency_us - before.latency_us,
        memory_change_bytes=memory_bytes(after).total() - memory_bytes(before).total(),
    )


def memory_bytes(plan: Plan) -> Counter[str]:
    """What each device group holds in memory. A disk group has only its buffers there."""
    held, group = Counter[str](), plan.request.topology.group
    for rank in plan.ranks:
        weights = 0 if group(rank.device_group).on_disk else rank.weight_bytes
        held[rank.device_group] += weights + rank.buffer_bytes
    return held


def _tables(plan: Plan) -> dict[tuple[str, str], tuple[str, Table, TablePlacement | None]]:
    model, placements = plan.request.model, plan.placements()
    return {
        (module.path, table.name): (label, table, placements.get((module.path, table.name)))
        for label, (module, table) in zip(model.labels(), model.tables(), strict=True)
    }


def _form(table: Table) -> object:
    return table.num_embeddings, table.embedding_dim, table.data_type


def _layout(placement: TablePlacement | None) -> object:
    return placement and (
        placement.sharding_type,
        {(group, shard.rank, shard.offsets, shard.sizes) for group, shard in placement.shards},
    )


def _cuts(placement: TablePlacement) -> object:
    return {(group, shard.rank, shard.offsets) for group, shard in placement.shards}
