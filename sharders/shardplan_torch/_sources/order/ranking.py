"""Finds each table's hottest rows in a stream of ids, in bounded memory, and makes its order.

Rows look hotter in the samples that chose them than they are. So a table's last ids are held out
of the count. They decide how many rows move, and whether any do, and they give the order's curve.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import sqrt

import numpy as np

from shardplan_torch._fused.row_order import RowOrder, stored_rows
from shardplan_torch._fused.slots import Array
from shardplan_torch._torchrec.access_curve import AccessHistogram

#: The most rows that are counted, and so that are stored first, over all tables.
MOST_ROWS = 1 << 24
# A tenth of a table's ids are held out, within these limits, and never more than half.
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 2_000, 100_000
# A smaller table stays in the processor's cache, where its map would cost more than it saves.
_FEWEST_ROWS = 1_000
# An order must give some number of first rows this much more of the lookups than they had.
_LEAST_GAIN = 0.05


class Ranking:
    """The orders of tables with these numbers of rows."""

    def __init__(self, heights: Sequence[int]) -> None:
        self._heights = heights
        self._tops = [0, *accumulate(heights)]  # all tables' rows are counted on one line
        self._counts = _RowCounts()
        self._most_held = min(max(MOST_ROWS // len(heights), _FEWEST_HELD_OUT), _MOST_HELD_OUT)
        self._latest: list[deque[Array]] = [deque() for _ in heights]
        self._waiting, self._totals = [0] * len(heights), [0] * len(heights)

    def add(self, table: int, ids: Array) -> None:
        """Takes over a batch's int64 ids."""
        if self._heights[table] < _FEWEST_ROWS or not len(ids):
            return
        latest = self._latest[table]
        latest.append(ids)
        self._totals[table] += len(ids)
        self._waiting[table] += len(ids)
        while self._waiting[table] - len(latest[0]) >= self._most_held:
            self._waiting[table] -= len(latest[0])
            self._counts.add(latest.popleft() + self._tops[table])

    def orders(self) -> list[RowOrder | None]:
        """Each table's order, or None for a table that would gain nothing. No ids can be added
        after this."""
        held_out = [self._held_out(table) for table in range(len(self._heights))]
        rows, counts = self._counts.finish()
        bounds = rows.searchsorted(self._tops)
        return [
            _order(rows[first:last] - top, counts[first:last], unseen, height)
            for height, top, first, last, unseen in zip(
                self._heights, self._tops, bounds, bounds[1:], held_out, strict=False
            )
        ]

    def _held_out(self, table: int) -> Array:
        total, latest = self._totals[table], self._latest[table]
        ids = np.concatenate([np.empty(0, np.int64), *latest])
        latest.clear()
        counted = len(ids) - min(max(total // 10, _FEWEST_HELD_OUT), self._most_held, total // 2)
        self._counts.add(ids[:counted] + self._tops[table])
        return ids[counted:].copy()


class _RowCounts:
    """How often each row was read. Beyond `MOST_ROWS` rows, the coldest are forgotten."""

    def __init__(self) -> None:
        self._rows, self._counts = np.empty(0, np.int64), np.empty(0, np.int64)
        self._new: list[Array] = []
        self._waiting = 0
        self._ties = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        self._new.append(rows)
        self._waiting += len(rows)
        if self._waiting > max(len(self._rows) // 2, MOST_ROWS // 16):
            self._merge()

    def finish(self) -> tuple[Array, Array]:
        """The rising rows, and their counts."""
        self._merge()
        return self._rows, self._counts

    def _merge(self) -> None:
        rows, counts = np.unique(np.concatenate([self._rows[:0], *self._new]), return_counts=True)
        self._new, self._waiting = [], 0
        places = self._rows.searchsorted(rows)
        known = places < self._rows.searchsorted(rows, "right")
        self._counts[places[known]] += counts[known]
        self._rows = np.insert(self._rows, places[~known], rows[~known])
        self._counts = np.insert(self._counts, places[~known], counts[~known])
        if (excess := len(self._rows) - MOST_ROWS) > 0:
            scores = self._counts + self._ties.random(len(self._rows), np.float32)
            kept = scores > np.partition(scores, excess - 1)[excess - 1]
            self._rows, self._counts = self._rows[kept], self._counts[kept]


def _order(ids: Array, counts: Array, unseen: Array, height: int) -> RowOrder | None:
    if not (len(ids) and len(unseen)):
        return None
    places = ids.searchsorted(unseen).clip(max=len(ids) - 1)
    unseen_counts = np.where(ids[places] == unseen, counts[places], 0)
    hot = ids[np.argsort(-counts, kind="stable")[: _worth_moving(counts, unseen_counts, height)]]
    order = RowOrder.hot_first(hot, height)
    before, after = AccessHistogram(height, (len(hot),)), AccessHistogram(height, (len(hot),))
    before.add(unseen)
    after.add(stored_rows(order, unseen))
    if (after.shares() - before.shares()).max() < _LEAST_GAIN + after.noise():
        return None
    return replace(order, curve=after.curve())


def _worth_moving(counts: Array, unseen_counts: Array, height: int) -> int:
    """How many of the hottest rows to store first. `unseen_counts` has the count of the row that
    each held-out id reads.

    All rows move that are hotter than the table's average. Colder ones move while they are clearly
    hotter than those behind them, up to an eighth of the table, since each takes room in the map.
    """
    # Classes of rows, hottest first: ..., those read 4 to 7 times, 2 or 3 times, and once.
    least = 2 ** np.arange(int(counts.max()).bit_length() + 1)[::-1]
    rows = np.array([np.count_nonzero(counts >= count) for count in least])
    hits = np.array([np.count_nonzero(unseen_counts >= count) for count in least])
    hot = int((hits / len(unseen_counts) - rows / height).argmax())
    for last in range(len(least) - 1, hot, -1):
        rate_behind = (len(unseen_counts) - hits[last]) / max(height - rows[last], 1)
        if_cold = rate_behind * (rows[last] - rows[last - 1])
        if hits[last] - hits[last - 1] > 2 * if_cold + 3 * sqrt(if_cold):
            return int(max(rows[hot], min(rows[last], height // 8)))
    return int(rows[hot])
