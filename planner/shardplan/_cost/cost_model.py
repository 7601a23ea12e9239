"""The time and the bytes of a shard on a rank. docs/cost-model.md has the reasoning.

A shard costs time on its rank, and time in the gather, which is all that the launcher does one
step after another: it routes the shard's ids, and brings its output to the output rank and merges
it there. `terms.py` has the prices, and `objective.py` adds them up to a placement's latency.

The search and its bound rely on this structure. A shard's time and gather are each a sum of the
non-negative terms in `TERMS`, and depend on no other shard. A shard of a cut table costs at least
what its part of the whole one would. So cutting a table never lessens the total work.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardplan._cost.arrays import Floats, Ints
from shardplan._cost.cache import Segments, cache_levels, first_reads, miss_rates, page_misses
from shardplan._cost.ranks import Ranks
from shardplan._cost.splits import GlobalShard
from shardplan._cost.tables import TableArrays
from shardplan._cost.terms import COLUMNS, COPY, PARTIAL_BYTES, ROWS, WEIGHT_BYTES, WHOLE, Terms
from shardplan._schema import ROW_ALIGNMENT, Request, kernel_call
from shardplan._schema.storage import padded_row_bytes, padded_shard_bytes

# A rank's buffers have room for 64-bit ids and offsets.
ID_BYTES = 8
OFFSET_BYTES = 8

#: One kernel call on a rank: its module, and then its `kernel_call`.
Call = tuple[int, int, tuple[int, ...]]


class ShardArrays(NamedTuple):
    """Many shards at once, with one element for each in every array."""

    table: Ints
    rank: Ints
    row: Ints
    rows: Ints
    columns: Ints
    #: Among how many copies the batch is split.
    copies: Ints


class ShardCosts(NamedTuple):
    """What each of some shards costs, without the fixed costs that a rank's shards share."""

    time_us: Floats
    gather_us: Floats
    weight_bytes: Ints
    buffer_bytes: Ints


class CostModel(TableArrays):
    """A request's tables and ranks as arrays, and the price of any shard on any rank."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.request = request
        self.batch_size = request.batch_size
        self.ranks = Ranks(request)
        self.segments = Segments([table for _, table in self.tables])
        self.id_bytes = ID_BYTES + WEIGHT_BYTES * self.weighted
        self._outputs = np.where(self.pooled, self.features, self.max_ids)
        sites = self.ranks.sites
        #: [site]
        self.alignment = np.array(
            [ROW_ALIGNMENT[self.ranks.groups[site.group].compute_device] for site in sites]
        )
        prices = Terms(request, self.ranks, self)
        steps_python_us, steps_ids_us = prices.steps_us()
        #: What the launcher spends under any placement, and the part of that which is Python.
        self.python_us = prices.python_us() + steps_python_us
        self.fixed_us = self.python_us + prices.check_us() + steps_ids_us
        #: [segment, site]
        self.missed = self._missed()
        #: [module, site]: one kernel call, in its rank's time and in the launcher's.
        self.launch_us = prices.launch_us() + self._first_page_us()
        self.start_us = prices.start_us()
        #: [module, site]: the ids' way there and the output's way back, for all a rank's calls.
        self.trip_us = prices.trip_us()
        #: [module, site]: a rank's first call.
        self.call_us = self.launch_us + self.trip_us
        #: [module, rank]: whether the launcher waits for it before it begins the next module.
        self.awaited = prices.awaited()[:, self.ranks.site]
        #: [module, site]: how many times as quick as one core it is.
        self.speed = prices.speed
        #: [table, site, extent, TIME or GATHER, term]
        self.terms = np.stack([prices.of_site(site) for site in range(len(sites))], axis=1)
        self._share_before = self.segments.before(self.segments.share)
        self._missed_before = self.segments.before(self.missed)
        #: [rank]: the modules' state that it holds.
        self.state_bytes = self._state_bytes()
        #: [rank]: what it holds under any plan: that state, and an output rank's buffers.
        self.fixed_bytes = self._output_rank_bytes() + self.state_bytes
        #: [rank]: the bytes that are left for shards.
        self.room = self.ranks.capacity - self.fixed_bytes

    def price(self, shards: ShardArrays) -> ShardCosts:
        table, columns = shards.table, shards.columns
        site = self.ranks.site[shards.rank]
        share, missed = self._lookups(table, site, shards.row + shards.rows)
        earlier_share, earlier_missed = self._lookups(table, site, shards.row)
        samples = -(-self.batch_size // shards.copies)
        extent = np.where(shards.copies > 1, COPY, WHOLE)
        extent[shards.rows < self.rows[table]] = ROWS
        extent[columns < self.dim[table]] = COLUMNS
        k = self.terms[table, site, extent].T
        work = (
            k[1]
            + k[2] * columns
            + (share - earlier_share) * (k[3] + k[4] * columns)
            + (missed - earlier_missed) * (k[5] + k[6] * columns)
        )
        time_us, gather_us = k[0] + work * (samples / self.batch_size)
        return ShardCosts(
            time_us,
            gather_us,
            self.weight_bytes(table, shards.rows, columns, self.alignment[site]),
            self.buffer_bytes(table, columns, samples),
        )

    def missed_ids(self, table: int, shard: GlobalShard) -> float:
        """How many of a batch's ids are in a shard's rows, and miss its rank's cache."""
        rows, site = np.array([shard.row, shard.row + shard.rows]), self.ranks.site[shard.rank]
        before, through = self._lookups(np.full(2, table), np.full(2, site), rows)[1]
        return float(self.ids[table] * (through - before))

    def price_whole(self, tables: Ints, ranks: Ints) -> ShardCosts:
        """[table, rank]: the costs of each of these tables, uncut, on each of these ranks."""
        table, rank = np.repeat(tables, len(ranks)), np.tile(ranks, len(tables))
        row, copies = np.zeros_like(table), np.ones_like(table)
        costs = self.price(ShardArrays(table, rank, row, self.rows[table], self.dim[table], copies))
        return ShardCosts._make(values.reshape(-1, len(ranks)) for values in costs)

    def whole_terms(self, table: Ints, site: Ints, extent: int) -> tuple[Floats, Floats, Floats]:
        """What a shard with all rows costs: once, for a whole batch, and for each of its columns.

        Each is [TIME or GATHER, table, site].
        """
        k = self.terms[:, :, extent][np.ix_(table, site)].transpose(3, 2, 0, 1)
        missed = np.add.reduceat(self.missed, self.segments.first[:-1])[np.ix_(table, site)]
        return k[0], k[1] + k[3] + missed * k[5], k[2] + k[4] + missed * k[6]

    def partial_terms(self, site: Ints) -> tuple[Floats, Floats]:
        """What a shard with some rows costs: once, and for each whole segment that it has.

        They are [TIME or GATHER, table, site] and [TIME or GATHER, segment, site].
        """
        k = self.terms[:, site, ROWS].transpose(3, 2, 0, 1)
        dim, table = self.dim[:, None], self.segments.table
        by_share, by_miss = (k[3] + k[4] * dim)[:, table], (k[5] + k[6] * dim)[:, table]
        segments = self.segments.share[:, None] * by_share + self.missed[:, site] * by_miss
        return k[0] + k[1] + k[2] * dim, segments

    def segment_us(self, site: int) -> Floats:
        """[segment]: its part of its whole table's time there. No shard of it takes less."""
        k, dim = self.terms[self.segments.table, site, WHOLE, 0].T, self.dim[self.segments.table]
        by_share = k[0] + k[1] + k[3] + (k[2] + k[4]) * dim
        return np.asarray(
            self.segments.share * by_share + self.missed[:, site] * (k[5] + k[6] * dim)
        )

    def most_us(self) -> Floats:
        """[table]: a ceiling on the time plus the gather of any one of its shards, on any rank."""
        k = self.terms.max(axis=(1, 2)).sum(axis=1)
        return np.asarray(k[:, [0, 1, 3, 5]].sum(axis=1) + self.dim * k[:, [2, 4, 6]].sum(axis=1))

    def calls(self, table: Ints, columns: Ints) -> list[Call]:
        """The kernel call of each shard that serves the whole batch."""
        shards = zip(
            self.module[table].tolist(), self.pooled[table].tolist(), columns.tolist(), strict=True
        )
        return [(module, *kernel_call(pooled, width, ())) for module, pooled, width in shards]

    def row_bytes(self, table: Ints, columns: Ints, alignment: Ints) -> Ints:
        return padded_row_bytes(columns, self.bits[table], self.scale_bias[table], alignment)

    def weight_bytes(self, table: Ints, rows: Ints, columns: Ints, alignment: Ints) -> Ints:
        return padded_shard_bytes(rows, self.row_bytes(table, columns, alignment))

    def buffer_bytes(self, table: Ints, columns: Ints, samples: Ints | int) -> Ints:
        """A shard's ids, offsets and output.

        All of a batch's ids may fall in one range of rows, and one row-wise table makes all the
        sums of its module FP32.
        """
        ids = np.ceil(samples * self.max_ids[table]).astype(np.int64)
        bags = samples * self.features[table]
        element = np.where(self.pooled[table], PARTIAL_BYTES, self.output_bytes[table])
        output = self.output_rows(table, samples) * columns * element
        return np.asarray(ids * self.id_bytes[table] + bags * OFFSET_BYTES + output)

    def output_rows(self, table: Ints, samples: Ints | int) -> Ints:
        """The most rows in a shard's output: one for each bag, or for each id of a sequence."""
        return np.ceil(samples * self._outputs[table]).astype(np.int64)

    def _missed(self) -> Floats:
        """[segment, site]: the part of its table's lookups that fall in it and miss the cache.

        Each group's caches are taken to serve the whole model, wherever its tables are. A disk
        group's page cache serves all the tables that their constraints allow there.
        """
        segments = self.segments
        ids = self.ids[segments.table] * segments.share
        row_bytes = (self.dim * self.bits / 8 + self.scale_bias)[segments.table]
        rates = []
        for group in self.ranks.groups:
            if group.on_disk:
                allowed = [
                    group.name in (r.device_group or [group.name]) for r in self.request.rules()
                ]
                served = ids * np.array(allowed)[segments.table]
                cache_bytes = group.page_cache * group.world_size
                rates.append(
                    page_misses(served, segments.rows, row_bytes, cache_bytes) * (served > 0)
                )
                continue
            # The launcher's threads all read all of its tables, so their caches hold the same rows.
            shared = group.compute_device == "cpu" and not group.remote
            near = group.hardware.cache_bytes * (1 if shared else group.world_size)
            levels = cache_levels(near, group.hardware.cache_reach)
            missed = np.array([miss_rates(ids, segments.rows, row_bytes, size) for size in levels])
            if group.compute_device == "cpu":
                missed *= [first_reads(segments, ids, row_bytes, size) for size in levels]
            rates.append(missed.mean(axis=0))
        return np.stack([rates[site.group] * segments.share for site in self.ranks.sites], axis=1)

    def _first_page_us(self) -> Floats:
        """[module, site]: a disk's latency, times the chance that any of a batch's rows is cold."""
        table = self.segments.table
        misses = np.zeros((len(self.request.model.modules), len(self.ranks.sites)))
        np.add.at(misses, self.module[table], self.missed * self.ids[table, None])
        disks = (self.ranks.groups[site.group].hardware.disk for site in self.ranks.sites)
        return np.asarray(-np.expm1(-misses) * [disk.latency_us if disk else 0 for disk in disks])

    def _lookups(self, table: Ints, site: Ints, row: Ints) -> tuple[Floats, Floats]:
        """The `share` and `missed` of a table's rows before `row`."""
        segment, along = self.segments.locate(table, row)
        return (
            self._share_before[segment] + along * self.segments.share[segment],
            self._missed_before[segment, site] + along * self.missed[segment, site],
        )

    def _state_bytes(self) -> Ints:
        """Each rank's share of the modules' state. State is in the launcher's memory, so its cpu
        ranks share it by the room that they have. With no such rank, the topology does not describe
        that memory."""
        ranks, total = self.ranks, sum(m.state_bytes for m in self.request.model.modules)
        held = np.zeros(ranks.count, dtype=np.int64)
        sharing = ranks.in_launcher & ~ranks.on_disk
        left = np.maximum(ranks.capacity - self._output_rank_bytes(), 1)[sharing]
        edges = [0, *accumulate(left.tolist())]  # Python's integers, which do not overflow
        held[sharing] = np.diff([total * edge // max(edges[-1], 1) for edge in edges])
        return held

    def _output_rank_bytes(self) -> Ints:
        """The batch, the output, and room for one more output of that size on its way in."""
        tables = np.arange(len(self.tables))
        batch = self.buffer_bytes(tables, 0 * self.dim, self.batch_size)
        output = self.buffer_bytes(tables, self.dim, self.batch_size) - batch
        # FP32 sums are rounded into an output of half their size.
        rounded = output // 2 * (self.pooled & (self.output_bytes < PARTIAL_BYTES))
        held = np.zeros(self.ranks.count, dtype=np.int64)
        output_ranks = np.array(self.ranks.output_ranks)[self.module]
        np.add.at(held, output_ranks, batch + (2 * output + rounded) * self.gathered)
        # With a remote output device, the launcher holds these instead.
        return np.where(self.ranks.remote, 0, held)
