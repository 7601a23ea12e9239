"""Small changes to a table's split: one piece, or its last rows, to another rank."""

from collections.abc import Iterator

import numpy as np

from shardplan._cost import GlobalShard, Split
from shardplan._planner.replan.previous import GONE
from shardplan._schema import ShardingType
from shardplan._search.packing import Packing
from shardplan._sharding.check import split_fault
from shardplan._space.space import KINDS, Option, Space

_TARGETS = 2


def allows(space: Space, table: int, split: Split) -> bool:
    groups = space.cost.ranks.group[[piece.rank for piece in split.shards]]
    permitted = space.permits[table, groups, KINDS.index(split.kind)].all()
    return bool(permitted) and not split_fault(space.cost, table, space.rules[table], split)


def shifts(packing: Packing, unit: int, rank: int, excess_us: float) -> list[Option]:
    """Ways to relieve a rank of a unit's piece: move all, half or the excess, or copy it."""
    space, option = packing.space, packing.options[unit]
    if option is None or space.colocated[unit]:
        return []
    (split,), table = option.splits, space.members[unit][0]
    index = max(
        range(len(split.shards)), key=lambda i: (option.loads[i][0] == rank, option.loads[i])
    )
    piece, (_, time_us, size) = split.shards[index], option.loads[index]
    counts = [piece.rows]
    if split.kind in (ShardingType.TABLE_WISE, ShardingType.ROW_WISE):
        row_bytes = packing.shardings.rows.row_bytes(unit, rank)
        # A partial shard's buffers and rounding may be larger than the whole one's.
        too_many = -(packing.free.item(rank) - 256) // row_bytes if packing.free[rank] < 0 else 0
        too_slow = int(piece.rows * 1.1 * excess_us / (time_us + 1e-30)) if excess_us > 0 else 0
        counts += [n for n in (piece.rows // 2, too_many, too_slow) if 0 < n < piece.rows]
    beside = split.shards[max(index - 1, 0) : index + 2] if len(counts) > 1 else ()
    neighbours = [other.rank for other in beside if other.rank != rank]
    splits = [
        shifted
        for count in counts
        for target in (*_targets(packing, unit, rank, size * count // piece.rows), *neighbours)
        if allows(space, table, shifted := _shifted(split, index, count, target))
    ]
    if split.kind in (ShardingType.TABLE_WISE, ShardingType.DATA_PARALLEL):
        more = (
            [*split.shards, piece._replace(rank=r)] for r in _targets(packing, unit, rank, size)
        )
        fewer = [other for other in split.shards if other is not piece]
        copies = (
            _joined(ShardingType.DATA_PARALLEL, pieces) for pieces in (*more, fewer) if pieces
        )
        splits += [copied for copied in copies if allows(space, table, copied)]
    return space.options(unit, splits)


def rehome(packing: Packing, unit: int, split: Split) -> Option | None:
    """Find ranks for the pieces whose device is gone, and leave the others where they are."""
    space, table = packing.space, packing.space.members[unit][0]
    free, time_us = packing.free.copy(), packing.time_us.copy()
    kept = [piece for piece in split.shards if piece.rank != GONE]
    if not kept:
        return None
    usable = (
        space.eligible(unit) & space.permits[table, space.cost.ranks.group, KINDS.index(split.kind)]
    )
    if split.kind is not ShardingType.ROW_WISE:
        usable &= space.cost.ranks.group == space.cost.ranks.group[kept[0].rank]
    for rank, load_us, size in space.options(unit, [Split(split.kind, tuple(kept))])[0].loads:
        free[rank] -= size
        time_us[rank] += load_us
    lost = [piece for piece in split.shards if piece.rank == GONE]
    while lost and len(kept) + len(lost) <= len(split.shards) + 4 * len(free):
        piece = lost.pop()
        on_each = Split(
            split.kind, tuple(piece._replace(rank=r) for r in space.pool_first.tolist())
        )
        _, load_us, size = np.array(space.options(unit, [on_each])[0].loads)[space.pool].T
        after = np.where(usable & (size <= free), time_us + load_us, np.inf)
        if after[best := int(after.argmin())] < np.inf:
            kept.append(piece._replace(rank=best))
            free[best] -= int(size[best])
            time_us[best] = after[best]
        elif split.kind is ShardingType.ROW_WISE and piece.rows > 1:
            lost += _cut(piece, piece.rows // 2, GONE)
        else:
            return None
    whole = _joined(split.kind, kept)
    return space.options(unit, [whole])[0] if not lost and allows(space, table, whole) else None


def _targets(packing: Packing, unit: int, rank: int, size: int) -> Iterator[int]:
    """The least loaded ranks that have room, in each group."""
    space = packing.space
    usable = space.eligible(unit) & (packing.free >= size)
    usable[rank] = False
    for group in np.unique(space.cost.ranks.group[usable]):
        ranks = np.flatnonzero(usable & (space.cost.ranks.group == group))
        yield from ranks[np.argsort(packing.time_us[ranks], kind="stable")[:_TARGETS]].tolist()


def _shifted(split: Split, index: int, rows: int, target: int) -> Split:
    piece = split.shards[index]
    if rows == piece.rows:
        kind, new = split.kind, [piece._replace(rank=target)]
    else:
        kind, new = ShardingType.ROW_WISE, _cut(piece, rows, target)
    if len(new) > 1 and index and split.shards[index - 1].rank == target:
        new = _cut(piece._replace(rank=target), piece.rows - rows, piece.rank)
    return _joined(kind, [*split.shards[:index], *new, *split.shards[index + 1 :]])


def _joined(kind: ShardingType, pieces: list[GlobalShard]) -> Split:
    """In order, with ranges of rows that meet on one rank made one."""
    joined: list[GlobalShard] = []
    for piece in sorted(pieces, key=lambda piece: (piece.row, piece.column, piece.rank)):
        if kind is ShardingType.ROW_WISE and joined and joined[-1].rank == piece.rank:
            joined[-1] = joined[-1]._replace(rows=joined[-1].rows + piece.rows)
        else:
            joined.append(piece)
    return Split(kind if len(joined) > 1 else ShardingType.TABLE_WISE, tuple(joined))


def _cut(piece: GlobalShard, rows: int, target: int) -> list[GlobalShard]:
    """The piece's last `rows` rows go to `target`."""
    stay = piece.rows - rows
    return [piece._replace(rows=stay), piece._replace(rank=target, row=piece.row + stay, rows=rows)]
