"""The cost model's prices: what the hardware figures make of each step that the runtime takes.

A shard on one of the launcher's cpu ranks is looked up directly, in one pass with the others. Any
other is routed: the launcher makes its job, starts its rank, and merges its answer.
"""

import numpy as np

from shardplan._cost.arrays import Bools, Floats
from shardplan._cost.ranks import Ranks
from shardplan._cost.tables import TableArrays
from shardplan._schema import (
    LEAST_SAVED_BYTES,
    OVERHEAD_COLUMNS,
    PAGE_BYTES,
    WORK_PER_THREAD,
    DataType,
    Module,
    Request,
    cuda_kernels,
)
from shardplan._schema.hardware import Hardware
from shardplan._schema.storage import ROW_ALIGNMENT, padded_row_bytes

# What a coefficient multiplies. `batch` is the shard's part of the batch, `share` its part of the
# table's lookups, `missed` the part of the table's lookups that are its own and miss the cache:
# the processor's, or for a disk group the page cache.
TERMS = (
    "1",
    "batch",
    "batch * columns",
    "batch * share",
    "batch * share * columns",
    "batch * missed",
    "batch * missed * columns",
)
TIME, GATHER = 0, 1
# A shard's extent is what it has of its table: all; some rows; some columns; or all, as one of
# several copies. Its costs follow from that, whatever its sharding type is called.
WHOLE, ROWS, COLUMNS, COPY = EXTENTS = range(4)
_EXTENT = np.array(EXTENTS)[:, None]
# In times the cost of routing an id: scattering a sequence's row into its output, and finding an
# id's shard in the direct lookup.
_SCATTER_IN_ROUTES, _LOCATE_IN_ROUTES = 2, 0.25
# Waking a call's threads takes about as long as this part of the least work that each gets.
_WAKING = 0.4
# The microseconds of a step for a module, a feature and an id, measured where `call_us` was this.
# Other hosts are taken to be slower or quicker in proportion.
_STEP_US = {"mch": (42, 6.3, 0.03), "mpzch": (55, 24, 0.25), "processor": (54, 2.8, 0.01)}
_STEP_CALL_US = 17

# Ids and offsets are sent as 32-bit numbers.
_SENT_BYTES = 4
WEIGHT_BYTES = 4
# Partial sums stay FP32 until they are added up.
PARTIAL_BYTES = 4


class Terms:
    """A request's prices. Arrays are by table, unless they say otherwise."""

    def __init__(self, request: Request, ranks: Ranks, tables: TableArrays) -> None:
        self._request, self._ranks, self._tables = request, ranks, tables
        self._modules = request.model.modules
        self._groups = [ranks.groups[site.group] for site in ranks.sites]
        self._outputs = [ranks.group_of(rank) for rank in ranks.output_ranks]
        self._bags = request.batch_size * tables.features
        sharded = np.array([module.output == "sharded" for module in self._modules])
        #: [module, site]: whether ids go through the router. Outputs that stay sharded are made
        #: rank by rank, in the launcher too.
        self._routed = sharded[:, None] | [not site.in_launcher for site in ranks.sites]
        #: [module, site]: how many times as quick as one core it is.
        self.speed = np.stack([self._speed(site) for site in range(len(ranks.sites))], axis=1)

    def python_us(self) -> float:
        """Each module's call, and the objects that its outputs become."""
        tables = self._tables
        objects = tables.features * ~(tables.pooled & tables.gathered)
        calls_us = sum(group.hardware.call_us for group in self._outputs)
        return float(calls_us + objects @ self._host("output_us"))

    def steps_us(self) -> tuple[float, float]:
        """Managed collision and feature processors: their Python, and their work on each id."""
        tables = self._tables
        costs = np.zeros((len(tables.ids), 3))
        for index, (_, table) in enumerate(tables.tables):
            for step in table.steps:
                costs[index] += _STEP_US.get(step, 0)
        module_us, feature_us, id_us = costs.T * self._host("call_us") / _STEP_CALL_US
        calls_us = np.zeros(len(self._modules))
        np.maximum.at(calls_us, tables.module, module_us)
        return float(calls_us.sum() + feature_us @ tables.features), float(id_us @ tables.ids)

    def check_us(self) -> float:
        return float(self._bags @ self._host("check_ns")) / 1e3

    def launch_us(self) -> Floats:
        """[module, site]: the time to launch one kernel call. A CUDA call is taken to have all of
        its module's types and widths."""
        more = np.array([_kernels(module) - 1 for module in self._modules])[:, None]
        return np.asarray((self._own("launch_us") + more * self._own("kernel_us")) * self._routed)

    def start_us(self) -> Floats:
        """[module, site]: the launcher's time to start one kernel call there."""
        return np.asarray((self._own("start_us") + self._remote("message_us")) * self._routed)

    def trip_us(self) -> Floats:
        """[module, site]: the latency of the way there and back."""
        sites, gathered = self._ranks.sites, [m.output == "gathered" for m in self._modules]
        back = np.array([[link.latency_us for link in site.links] for site in sites]) * gathered
        there = np.array([site.ids_link.latency_us for site in sites]) + self._remote("worker_us")
        return np.asarray(back.T + there)

    def awaited(self) -> Bools:
        """[module, site]: whether the launcher waits for that site before the next module.
        It does not wait for its GPUs, if the output stays there."""
        own_gpu = [
            g.compute_device == "cuda" and not g.remote for g in (*self._groups, *self._outputs)
        ]
        sites, outputs = np.split(np.array(own_gpu), [len(self._groups)])
        stays = outputs | [module.output == "sharded" for module in self._modules]
        return np.asarray(~(stays[:, None] & sites))

    def of_site(self, number: int) -> Floats:
        """[table, extent, TIME or GATHER, term], in microseconds."""
        direct = np.tile(~self._routed[self._tables.module, number], (len(EXTENTS), 1))
        if direct.any():
            # The price of a shard cannot depend on where its table's others are. So rows are taken
            # to be routed if some of the table may be outside the launcher.
            direct[ROWS] &= self._confined()
        as_rows = self._sends_rows(number)
        terms = self._time_ns(number, direct, as_rows), self._gather_ns(number, direct, as_rows)
        return np.ascontiguousarray(np.transpose(terms, (3, 2, 0, 1))) / 1e3

    def _time_ns(self, number: int, direct: Bools, as_rows: Bools) -> Floats:
        """[term, extent, table]. `direct` and `as_rows` are by extent and table."""
        tables = self._tables
        group, ids, pooled = self._groups[number], tables.ids, tables.pooled
        own, bags = group.hardware, self._bags * pooled
        copied = as_rows[WHOLE]
        column_bytes = self._output_bytes(direct) / own.write_gb_per_s * ~copied
        # A CUDA kernel reads a row's padding too. Each width is taken to have the whole row's.
        align = np.full_like(tables.dim, ROW_ALIGNMENT[group.compute_device])
        beside = (
            padded_row_bytes(tables.dim, tables.bits, tables.scale_bias, align)
            - tables.dim * tables.bits // 8
        )
        time = np.zeros((len(TERMS), *direct.shape))
        # A rank's sequence tables are stacked into one, unless they are looked up directly.
        time[0] = tables.features * (pooled | direct) * own.feature_us * 1e3
        time[1] = bags * own.bag_ns
        time[2] = bags * column_bytes
        time[3] = ids * (own.id_ns + own.bag_ns * ~pooled)
        copy_ns = tables.bits / 8 / own.write_gb_per_s
        time[4] = ids * np.where(copied, copy_ns, self._decode_ns(own) + column_bytes * ~pooled)
        # A gigabyte a second is a byte a nanosecond.
        time[5] = ids * (own.miss_ns + beside / own.read_gb_per_s)
        time[6] = ids * tables.bits / 8 / own.read_gb_per_s
        # The direct lookup makes each bag once, so a shard of rows pays only its share of that.
        time[3:5, ROWS] += time[1:3, ROWS] * direct[ROWS]
        time[1:3, ROWS] *= ~direct[ROWS]
        time[3, ROWS] += ids * own.route_ns * _LOCATE_IN_ROUTES * direct[ROWS]
        time /= self.speed[tables.module, number]
        if own.disk is not None:
            # Each row is taken to miss the processor's cache. Threads do not speed up the disk,
            # and the longer a row is, the more likely it is to reach into one more page.
            time[3:5] += time[5:7]
            page_ns = ids * own.disk.page_us * 1e3
            time[5] = page_ns * (1 + beside / PAGE_BYTES)
            time[6] = page_ns * tables.bits / 8 / PAGE_BYTES
        byte_ns = 1 / self._ranks.sites[number].ids_link.gb_per_s
        time[1] += bags * _SENT_BYTES * byte_ns
        time[3] += ids * (_SENT_BYTES + WEIGHT_BYTES * tables.weighted) * byte_ns
        return time

    def _gather_ns(self, number: int, direct: Bools, as_rows: Bools) -> Floats:
        """[term, extent, table]"""
        tables, extent = self._tables, _EXTENT
        ids, pooled, gathered = tables.ids, tables.pooled, tables.gathered
        bags, size = self._bags * pooled, self._output_bytes(direct) * gathered
        links = self._ranks.sites[number].links
        link_ns = np.array([1 / link.gb_per_s for link in links])[tables.module]
        on_gpu = np.array([group.compute_device == "cuda" for group in self._outputs])[
            tables.module
        ]
        # A whole table's sequences are handed on as they are, and so is all that the direct lookup
        # makes for the host.
        merged = gathered & np.where(pooled, on_gpu | ~direct, ~direct & (extent != WHOLE))
        cpu = self._groups[number].hardware
        byte_ns = np.where(as_rows, 1 / cpu.write_gb_per_s, link_ns)
        byte_ns += merged / self._host("merge_gb_per_s")
        route_ns, send_ns = self._host("route_ns"), self._host("send_ns")
        id_ns = np.maximum(route_ns * (extent == ROWS), send_ns) * ~direct
        id_ns += route_ns * _SCATTER_IN_ROUTES * (merged & ~pooled)
        # A table that is wholly in the launcher's memory is kept by id, and needs no map.
        by_id = direct & (extent != ROWS) & (not self._groups[number].on_disk)
        id_ns += route_ns * (tables.ordered & ~by_id)
        gather = np.zeros((len(TERMS), *direct.shape))
        gather[0] = (
            (self._host("piece_us") * gathered + self._host("copy_us") * (extent == COPY))
            * ~direct
            * 1e3
        )
        gather[1] = bags * self._host("check_ns") * ~direct
        gather[2] = bags * size * byte_ns
        gather[3] = ids * id_ns
        gather[4] = ids * size * byte_ns * ~pooled
        # The launcher decodes stored rows as quickly as their worker would have.
        gather[1] += as_rows * bags * cpu.bag_ns
        gather[3] += (
            as_rows * ids * (tables.scale_bias * link_ns + cpu.id_ns + cpu.bag_ns * ~pooled)
        )
        gather[4] += as_rows * ids * (tables.bits / 8 * link_ns + self._decode_ns(cpu))
        gather[4, ROWS] += gather[2, ROWS] * direct[ROWS]
        gather[2, ROWS] *= ~direct[ROWS]
        return gather

    def _sends_rows(self, number: int) -> Bools:
        """[extent, table]: whether a worker there sends stored rows, because they are smaller than
        their answer. It is taken to have an even part of the module, and of a table that is cut by
        rows."""
        tables, group, extent = self._tables, self._groups[number], _EXTENT
        if not (group.remote and group.compute_device == "cpu"):
            return np.zeros((len(EXTENTS), len(tables.ids)), bool)
        rows = tables.ids * (tables.dim * tables.bits / 8 + tables.scale_bias)
        answer = np.where(tables.pooled, self._bags, tables.ids) * tables.dim * tables.output_bytes
        saved = np.bincount(tables.module, np.maximum(answer - rows, 0))[tables.module]
        part = np.where(tables.pooled & (extent == ROWS), 1 / group.world_size, 1)
        is_worthwhile = tables.gathered & (saved >= LEAST_SAVED_BYTES * group.world_size)
        return np.asarray(is_worthwhile & (rows * part < answer))

    def _decode_ns(self, hardware: Hardware) -> Floats:
        return np.asarray(hardware.element_ns + hardware.unpack_ns * (self._tables.bits < 8))

    def _output_bytes(self, direct: Bools) -> Floats:
        tables, extent = self._tables, _EXTENT
        is_partial = tables.pooled & ~direct & (extent == ROWS)
        return np.where(is_partial, PARTIAL_BYTES, tables.output_bytes)

    def _speed(self, number: int) -> Floats:
        """[module]: how many times faster its threads make a lookup. A call's threads follow from
        its work: all of the module's for the launcher, and an even part of it for a worker."""
        tables = self._tables
        group, items = self._groups[number], np.where(tables.pooled, self._bags, tables.ids)
        work: Floats = np.zeros(len(self._modules))
        np.add.at(work, tables.module, (tables.ids + items) * (tables.dim + OVERHEAD_COLUMNS))
        if group.compute_device == "cuda":
            return np.ones(len(work))
        cores: float = self._request.topology.launcher_cores
        if not self._ranks.sites[number].in_launcher:
            cores, work = group.host_cores / group.ranks_per_host, work / group.world_size
        threads = np.clip(work // WORK_PER_THREAD, 1, max(int(cores), 1))
        speed = min(cores, 1) + (threads - 1) * group.hardware.thread_gain
        waking = (threads > 1) * _WAKING * WORK_PER_THREAD / np.maximum(work, 1)
        return np.asarray(1 / (1 / speed + waking))

    def _confined(self) -> Bools:
        """Whether a table may be only on the launcher's cpu ranks."""
        sites = zip(self._ranks.sites, self._groups, strict=True)
        outside = {group.name for site, group in sites if not site.in_launcher}
        allowed = (rule.device_group or outside for rule in self._request.rules())
        return np.array([outside.isdisjoint(groups) for groups in allowed])

    def _own(self, figure: str) -> Floats:
        """[site]: one figure of its hardware."""
        return np.array([getattr(group.hardware, figure) for group in self._groups])

    def _remote(self, figure: str) -> Floats:
        return np.asarray(self._own(figure) * [group.remote for group in self._groups])

    def _host(self, figure: str) -> Floats:
        """A figure of each table's output device, which stands for the launcher's host too."""
        return np.array([getattr(group.hardware, figure) for group in self._outputs])[
            self._tables.module
        ]


def _kernels(module: Module) -> int:
    widest: dict[DataType, int] = {}
    for table in module.tables:
        widest[table.data_type] = max(widest.get(table.data_type, 0), table.embedding_dim)
    return sum(cuda_kernels(*pair) for pair in widest.items())
