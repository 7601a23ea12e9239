"""What each lookup leaves behind: its counts, and now and then a sample of its ids."""

from shardplan_torch._arguments import OnBadId
from shardplan_torch._counters import Tally, count
from shardplan_torch._fused.slots import Bags
from shardplan_torch._lookup.batch import BatchReader
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.recent_ids import RecentIds


class Bookkeeper:
    """The counts of one module's lookups. A lookup adds its ids to `tally`. If it had bad ones, or
    `recent_ids.turns` says that it is to be sampled, it also calls `note`."""

    def __init__(
        self, outputs: Outputs, tally: Tally, recent_ids: RecentIds, on_bad_id: OnBadId
    ) -> None:
        self.reader, self.tally, self.recent_ids = BatchReader(outputs), tally, recent_ids
        self._outputs, self._refuses = outputs, on_bad_id == "raise"

    def allow_bad_ids(self, batch: Bags) -> None:
        if self._refuses:
            self.reader.refuse_bad_ids(batch)

    def note(self, batch: Bags, bad_ids: int, is_sampled: bool) -> None:
        if bad_ids:
            self.allow_bad_ids(batch)
            count(bad_ids=bad_ids)
            for table, found in self.reader.bad_ids_by_table(batch):
                self.tally.bad_ids[self._outputs.module.path, table] += found
        if is_sampled:
            self.recent_ids.add(self._outputs, batch)
