"""Loads the ranks of this process. Each shard is mapped, kept from an earlier load, or copied."""

from collections.abc import Iterable, Sequence

import torch

from shardplan import DeviceError, InvalidRequestError, Plan
from shardplan._schema import DeviceGroup, RankId
from shardplan_torch._layout import INT32_MAX, RankLayout, StoredShard
from shardplan_torch._ranks.fbgemm import gpu_fault
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.memory import ShardRows, apart, one_buffer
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
) -> dict[RankId, LocalRank]:
    """Loads these ranks' shards, once their devices and all of the plan's tables are found.

    Disk shards stay in the file. With `mmap` all cpu shards do, if `source` has one. `earlier` are
    ranks with the same rows as `source`: the new ranks share the shards that they have in common.
    """
    group = plan.request.topology.group
    devices = [device_of(group(x.place.device_group), x.place.rank, emulate) for x in layouts]
    for layout, device in zip(layouts, devices, strict=True):
        _check_runnable(layout, device)
    for module in plan.request.model.modules:
        source.check(module)
    in_place = [x for x in layouts if x.on_disk or (mmap and x.compute_device == "cpu")]
    mapped = _mapped(source, in_place) if in_place and isinstance(source, FolderWeights) else None
    with progress_bar("Loading weights", sum(x.size_bytes for x in layouts)) as advance:
        loader = _Loader(source, mapped, mmap, list(earlier), threads, advance)
        ranks = {x.place: loader.rank(x, on) for x, on in zip(layouts, devices, strict=True)}
    if mapped:
        mapped.finish()
    return ranks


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
        earlier: list[LocalRank],
        threads: int,
        advance: Advance,
    ) -> None:
        self._source, self._mapped, self._maps_all = source, mapped, maps_all
        self._threads, self._advance = threads, advance
        self._earlier_ranks = {_contents(x.layout, x.device): x for x in earlier}
        self._earlier_shards = {
            (stored.contents, rank.layout.on_disk): rows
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
        return LocalRank(layout, device, [x or next(copied) for x in found], None, self._threads)

    def _without_copying(self, stored: StoredShard, on_disk: bool) -> ShardRows | None:
        if (mapped := self._mapped) and (on_disk or self._maps_all):
            assert isinstance(self._source, FolderWeights)
            rows = mapped.rows(self._source, stored.table, stored.shard, on_disk, self._advance)
            return ShardRows(
                rows, stored.shard.offsets[1], mapped, mapped.pages if on_disk else None
            )
        kept = self._earlier_shards.get((stored.contents, on_disk))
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
            self._source.fill(
                stored.table, stored.shard, layout.compute_device, rows, self._advance
            )
            if self._mapped:
                self._mapped.count_as_verified(stored.shard)
        return into


def _contents(layout: RankLayout, device: torch.device) -> tuple[object, ...]:
    return layout.place, layout.compute_device, device, *(x.contents for x in layout.shards)


def _mapped(weights: FolderWeights, layouts: Sequence[RankLayout]) -> MappedFile:
    mapped = MappedFile(weights)
    for stored in (stored for layout in layouts for stored in layout.shards):
        mapped.check(stored.shard.module, stored.table)
    return mapped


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
