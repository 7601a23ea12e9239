"""Loads the ranks of this process. Each shard is mapped, kept from an earlier load, or copied."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from shardplan import DeviceError, InvalidRequestError, Plan
from shardplan._schema import DeviceGroup, RankId
from shardplan_torch._fused.row_order import Orders, RowOrder, stored_rows
from shardplan_torch._layout import INT32_MAX, RankLayout, StoredShard
from shardplan_torch._ranks.fbgemm import gpu_fault
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.memory import ShardRows, apart, one_buffer
from shardplan_torch._rows.quantize import copy_columns
from shardplan_torch._sources.source import Advance, WeightSource, progress_bar
from shardplan_torch._store.folder_weights import FolderWeights
from shardplan_torch._store.mapping import MappedFile
from shardplan_torch._transfer import HOST


def load_ranks(
    plan: Plan,
    layouts: Sequence[RankLayout],
    source: WeightSource,
    emulate: bool,
    threads: int = 1,
    mmap: bool = False,
    earlier: Iterable[LocalRank] = (),
    orders: Mapping[str, Orders] | None = None,
) -> dict[RankId, LocalRank]:
    """Loads these ranks' shards, once their devices and all of the plan's tables are found.

    Disk shards stay in the file. With `mmap` all cpu shards do, if `source` has one. `earlier` are
    ranks with the same rows as `source`: the new ranks share the shards that they have in common.
    A launcher gives the source's `orders`, by module path.
    """
    devices = devices_of(plan, layouts, emulate)
    for module in plan.request.model.modules:
        source.check(module)
    in_place = [x for x in layouts if x.on_disk or (mmap and x.compute_device == "cpu")]
    shards = [(x.table, x.shard) for layout in in_place for x in layout.shards]
    mapped = MappedFile(source, shards) if shards and isinstance(source, FolderWeights) else None
    with progress_bar("Loading weights", sum(x.size_bytes for x in layouts)) as advance:
        by_id = {} if mapped and mmap else _wholly_in_memory(plan, orders or {})
        loader = _Loader(source, mapped, mmap, by_id, list(earlier), threads, advance)
        ranks = {x.place: loader.rank(x, on) for x, on in zip(layouts, devices, strict=True)}
        loader.fill_by_id()
    if mapped:
        mapped.finish()
    return ranks


def devices_of(plan: Plan, layouts: Sequence[RankLayout], emulate: bool) -> list[torch.device]:
    """The device of each rank. It raises for one that cannot run its shards."""
    group = plan.request.topology.group
    devices = [device_of(group(x.place.device_group), x.place.rank, emulate) for x in layouts]
    for layout, device in zip(layouts, devices, strict=True):
        _check_runnable(layout, device)
    return devices


def device_of(group: DeviceGroup, rank: int, emulate: bool) -> torch.device:
    """The device that a rank runs on. A missing GPU is an error, never a fallback."""
    if emulate or group.compute_device == "cpu":
        return HOST
    assert group.devices is not None
    index, count = group.devices[rank], torch.cuda.device_count()
    if index >= count:
        noun = "devices" if count > 1 else "device"
        found = f"only {count} CUDA {noun}" if count else "no CUDA device"
        raise DeviceError(
            f"rank {rank} of device group {group.name!r} runs on cuda:{index}, but torch sees "
            f"{found}. Pass emulate=True, or --emulate, to run cuda groups on the CPU"
        )
    return torch.device("cuda", index)


class _Loader:
    """Makes one rank after another."""

    def __init__(
        self,
        source: WeightSource,
        mapped: MappedFile | None,
        maps_all: bool,
        by_id: Mapping[tuple[str, str], RowOrder],
        earlier: list[LocalRank],
        threads: int,
        advance: Advance,
    ) -> None:
        self._source, self._mapped, self._maps_all = source, mapped, maps_all
        self._threads, self._advance, self._by_id = threads, advance, by_id
        self._unfilled: dict[tuple[str, str], list[tuple[StoredShard, torch.Tensor]]] = {}
        self._earlier_ranks = {_contents(x.layout, x.device): x for x in earlier}
        self._earlier_shards = {
            (stored.contents, rank.layout.on_disk, _key(stored) in rank.by_id): rows
            for rank in earlier
            if rank.buffer is None
            for stored, rows in zip(rank.layout.shards, rank.shards, strict=True)
        }

    def rank(self, layout: RankLayout, device: torch.device) -> LocalRank:
        if layout.compute_device == "cuda":
            if same := self._earlier_ranks.get(_contents(layout, device)):
                return LocalRank(layout, device, same.shards, same.buffer, self._threads)
            buffer, shards = one_buffer(layout, device)
            self._fill(layout, layout.shards, shards)
            return LocalRank(layout, device, shards, buffer, self._threads)
        found = [self._without_copying(stored, layout.on_disk) for stored in layout.shards]
        missing = [stored for stored in layout.shards if found[stored.index] is None]
        copied = iter(self._fill(layout, missing, apart(layout, missing)))
        shards = [x or next(copied) for x in found]
        return LocalRank(layout, device, shards, None, self._threads, set(self._by_id))

    def fill_by_id(self) -> None:
        """Fills the shards that hold an ordered table by id. One pass over the table sends its
        stored rows to whichever shards have their ids."""
        for (path, name), shards in self._unfilled.items():
            table, back = shards[0][0].table, self._by_id[path, name].inverse()
            for start, rows in self._source.runs(path, table, 0, table.num_embeddings):
                ids = stored_rows(back, np.arange(start, start + len(rows)))
                for stored, out in shards:
                    (top, left), width = stored.shard.offsets, stored.shard.sizes[1]
                    own = np.flatnonzero((ids >= top) & (ids < top + len(out)))
                    cut = torch.empty(len(own), out.shape[1], dtype=torch.uint8, device=HOST)
                    copy_columns(
                        torch.from_numpy(rows.numpy()[own]), table.data_type, left, width, cut
                    )
                    out.numpy()[ids[own] - top] = cut.numpy()
                    self._advance(cut.numel())
            for stored, _ in shards if self._mapped else ():
                self._mapped.count_as_verified(stored.shard)  # type: ignore[union-attr]

    def _without_copying(self, stored: StoredShard, on_disk: bool) -> ShardRows | None:
        if (mapped := self._mapped) and (on_disk or self._maps_all):
            assert isinstance(self._source, FolderWeights)
            rows = mapped.rows(self._source, stored.table, stored.shard, on_disk, self._advance)
            return ShardRows(
                rows, stored.shard.offsets[1], mapped, mapped.pages if on_disk else None
            )
        kept = self._earlier_shards.get((stored.contents, on_disk, _key(stored) in self._by_id))
        if on_disk and kept is None:
            problem = (
                f"is needed, since table {stored.table.name!r} of module {stored.shard.module!r} "
                "is to be served from disk, and no folder has the rows that the model serves. "
                "save_weights(model, folder) writes one"
            )
            raise InvalidRequestError.at("weights", problem)
        return kept

    def _fill(
        self, layout: RankLayout, shards: Sequence[StoredShard], into: list[ShardRows]
    ) -> list[ShardRows]:
        for stored, (rows, *_) in zip(shards, into, strict=True):
            if _key(stored) in self._by_id:
                self._unfilled.setdefault(_key(stored), []).append((stored, rows))
                continue
            self._source.fill(
                stored.table, stored.shard, layout.compute_device, rows, self._advance
            )
            if self._mapped:
                self._mapped.count_as_verified(stored.shard)
        return into


def _key(stored: StoredShard) -> tuple[str, str]:
    return stored.shard.module, stored.table.name


def _wholly_in_memory(plan: Plan, orders: Mapping[str, Orders]) -> dict[tuple[str, str], RowOrder]:
    """The ordered tables that are copied to the launcher's cpu ranks alone. There an order puts no
    row in quicker memory, and its search would cost as much as the lookup. So it is undone."""
    groups = plan.request.topology.device_groups
    own = {g.name for g in groups if g.compute_device == "cpu" and not (g.remote or g.on_disk)}
    ordered = {(path, name): x for path in orders for name, x in orders[path].items()}
    placements = plan.placements() if ordered else {}
    return {k: x for k, x in ordered.items() if all(g in own for g, _ in placements[k].shards)}


def _contents(layout: RankLayout, device: torch.device) -> tuple[object, ...]:
    return layout.place, layout.compute_device, device, *(x.contents for x in layout.shards)


def _check_runnable(layout: RankLayout, device: torch.device) -> None:
    if device.type == "cuda" and (fault := gpu_fault(device)):
        raise DeviceError(f"{layout.place} cannot run: {fault}")
    for stored in layout.shards:
        if layout.compute_device == "cuda" and stored.rows > INT32_MAX:
            raise DeviceError(
                f"table {stored.table.name!r} of module {stored.shard.module!r} has "
                f"{stored.rows:,} rows on {layout.place}, but CUDA kernels cut ids to 32 bits. "
                "Plan again, which gives smaller shards"
            )
