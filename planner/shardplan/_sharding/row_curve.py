"""The cost of any range of a table's rows, and how to cut the rows to fit some ranks."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from shardplan._cost import Floats, Ints

#: (rank, the row after its last) of each shard
Ends = list[tuple[int, int]]


class RowCurve:
    """One table's cumulative cost by row, which is linear within each segment."""

    def __init__(self, counts: Ints, work: Floats) -> None:
        #: [segment]: its rows.
        self.counts = counts
        #: [TIME or GATHER, segment, class]
        self.work = work
        self.edges: list[int] = [0, *np.cumsum(counts).tolist()]
        self.rows = self.edges[-1]
        self._time = _running(work[0])
        self._time_lists: list[list[float]] = self._time.T.tolist()

    def segment(self, row: int) -> int:
        """The segment that has this row; the last one for the table's end."""
        return min(bisect_right(self.edges, row), len(self.counts)) - 1

    def prices(self, time_price: Floats, row_price: Floats) -> Floats:
        """[edge, class]: the price of all rows before each edge."""
        return _running(self.work[1] + self.work[0] * time_price + self.counts[:, None] * row_price)

    def middle(self) -> int:
        """The row that halves the load."""
        return min(max(self._reach(0, 0, self._time[-1, 0] / 2), 1), self.rows - 1)

    def routes(self, prices: Floats, classes: Ints, class_group: Ints) -> list[list[int]]:
        """Lists of rows to stop at: where the cheapest group changes, and a segment after that."""
        groups = class_group[classes[np.diff(prices[:, classes], axis=0).argmin(axis=1)]]
        changes = (np.flatnonzero(np.diff(groups)) + 1).tolist()
        if not changes:  # One group is cheapest throughout, and may have no room for all.
            drops = -np.diff(self.work[0, :, 0] / self.counts)
            return [[self.edges[int(np.abs(drops).argmax()) + 1], self.rows]]
        return [sorted({self.rows, *(self.edges[c + later] for c in changes)}) for later in (0, 1)]

    def fill(
        self,
        ranks: Ints,
        classes: Ints,
        time_us: Floats,
        most_rows: Ints,
        prices: Floats,
        shard_price: Floats,
        stops: Sequence[int],
    ) -> Ends | None:
        """Cut greedily: the rank where the next rows are cheapest takes as many as it can.

        A shard also ends at each of `stops`. None if the ranks cannot take all rows.
        """
        ends, row = [], 0
        # Among equals the least loaded rank is taken.
        spent = np.where(time_us < time_us.max(), 1 + 1e-9, 1.0)
        fixed = shard_price[classes]
        limits = list(zip(classes.tolist(), time_us.tolist(), most_rows.tolist(), strict=True))
        for stop in stops:
            time_to_stop, price_to_stop = self._at(self._time, stop), self._at(prices, stop)
            while row < stop:
                needed = (time_to_stop - self._at(self._time, row))[classes] + 1e-30
                part = np.minimum(np.minimum(time_us / needed, most_rows / (stop - row)), 1)
                price = (price_to_stop - self._at(prices, row))[classes] + fixed / (part + 1e-30)
                order = ((price + 1e-30) * spent).argsort(kind="stable").tolist()
                # The order holds until the rest is so small that some rank could take it all.
                again = stop - (stop - row) * part.max(where=spent < np.inf, initial=0)
                for best in order:
                    if spent[best] == np.inf:
                        return None
                    spent[best] = np.inf
                    rank_class, time, most = limits[best]
                    end = min(stop, row + most, self._reach(row, rank_class, time))
                    if end > row:
                        ends.append((ranks.item(best), end))
                        row = end
                    if row >= again:
                        break
        return ends

    def fill_in_order(
        self, ends: Ends, ranks: Ints, classes: Ints, time_us: Floats, most_rows: Ints
    ) -> Ends | None:
        """Cut again for TorchRec: the same ranks in rising order, then higher ones if needed."""
        chosen = {rank for rank, _ in ends}
        ordered, row = [], 0
        for at, rank in enumerate(ranks.tolist()):
            if row < self.rows and (rank in chosen or rank > max(chosen)):
                reach = min(self._reach(row, classes[at], time_us[at]), row + most_rows.item(at))
                row = min(reach, self.middle()) if reach == self.rows and not row else reach
                ordered.append((rank, row))
        kept = {row: rank for rank, row in reversed(ordered) if row}
        return sorted((rank, row) for row, rank in kept.items()) if row == self.rows else None

    def fill_evenly(self, limits: Sequence[tuple[int, int]]) -> Ends | None:
        """Each `(rank, most rows)` in turn takes its part of the load that is left, if it can."""
        ends, row, later = [], 0, sum(most for _, most in limits)
        if later < self.rows or len(limits) > self.rows:
            return None
        for left, (rank, most) in zip(range(len(limits), 0, -1), limits, strict=True):
            later -= most
            end = row + (self.rows - row) // left
            if len(self.counts) > 1 and self._time[-1, 0] > 0:
                end = self._reach(row, 0, (self._time[-1] - self._at(self._time, row))[0] / left)
            row = min(max(end, row + 1, self.rows - later), row + most, self.rows - left + 1)
            ends.append((rank, row))
        return ends

    def _at(self, running: Floats, row: int) -> Floats:
        at = self.segment(row)
        along = (row - self.edges[at]) / (self.edges[at + 1] - self.edges[at])
        return np.asarray(running[at] + along * (running[at + 1] - running[at]))

    def _reach(self, row: int, rank_class: int, time_us: float) -> int:
        """The end of the longest range from `row` that takes no more than this time."""
        running, edges, at = self._time_lists[rank_class], self.edges, self.segment(row)
        along = (row - edges[at]) / (edges[at + 1] - edges[at])
        goal = running[at] + along * (running[at + 1] - running[at]) + time_us
        at = bisect_right(running, goal) - 1
        if at >= len(self.counts):
            return self.rows
        along = (goal - running[at]) / (running[at + 1] - running[at])
        return max(row, edges[at] + int(along * (edges[at + 1] - edges[at])))


def _running(amounts: Floats) -> Floats:
    sums = np.zeros((len(amounts) + 1, amounts.shape[1]))
    np.cumsum(amounts, axis=0, out=sums[1:])
    return sums
