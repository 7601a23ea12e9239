"""A rank in this process: one buffer on one device, and the kernels that read it."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from shardplan import DeviceError, Plan
from shardplan._schema import DeviceGroup, RankId, format_bytes
from shardplan_torch._fused import has_numba
from shardplan_torch._layout import INT32_MAX, RankLayout
from shardplan_torch._ranks.fbgemm import FbgemmKernel, gpu_fault
from shardplan_torch._ranks.protocol import Job, Kernel, Pending, RowWrite
from shardplan_torch._transfer import HOST, move
from shardplan_torch._weights.source import Advance, WeightSource, progress_bar

# A CUDA kernel gives each bag to one warp, so a sequence job is cut into bags of this many ids.
_IDS_PER_WARP = 8
_HUGE_PAGE_BYTES = 2 << 20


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


def kernels_of(layout: RankLayout, buffer: torch.Tensor, threads: int = 1) -> list[Kernel]:
    """A rank's kernels: the fused one on a cpu group, and FBGEMM's on a cuda group."""
    if layout.compute_device == "cuda" or not has_numba():
        return [FbgemmKernel(kernel, buffer, layout.compute_device) for kernel in layout.kernels]
    from shardplan_torch._ranks.fused import FusedKernel

    return [FusedKernel(kernel, buffer, threads) for kernel in layout.kernels]


class LocalRank:
    """A `Rank` in this process, on a CPU or a GPU."""

    remote = False

    def __init__(
        self,
        layout: RankLayout,
        device: torch.device,
        source: WeightSource,
        advance: Advance,
        threads: int,
    ) -> None:
        self.layout = layout
        self.device = device
        self.buffer = _allocate(layout, device)
        for stored in layout.shards:
            view = self.view(stored.index)
            source.fill(stored.table, stored.shard, layout.compute_device, view, advance=advance)
        self._kernels = kernels_of(layout, self.buffer, threads)
        self._on_cuda = device.type == "cuda"
        self._settle()

    def is_up(self) -> bool:
        return True

    def start(self, jobs: Sequence[Job], to_host: bool) -> Pending:
        if self.layout.compute_device == "cuda":
            jobs = [self._shaped_for_cuda(job) for job in jobs]
        if not self._on_cuda:
            return Deferred(self._run, jobs)
        answers = []
        for job in jobs:
            weights = None if job.weights is None else move(job.weights, self.device)
            ids, offsets = move(job.ids, self.device), move(job.offsets, self.device)
            answers.append(self._kernels[job.kernel](ids, offsets, weights))
        return _Launched(answers, self.device, to_host)

    def write_rows(self, writes: Sequence[RowWrite]) -> None:
        self._settle()
        for shard, rows, data in writes:
            self.view(shard)[rows.to(self.device)] = data.to(self.device)
        self._settle()

    def read_rows(self, shard: int, start: int, stop: int) -> torch.Tensor:
        return self.view(shard)[start:stop].cpu()

    def view(self, shard: int) -> torch.Tensor:
        """A shard's padded rows, as uint8."""
        stored = self.layout.shards[shard]
        flat = self.buffer.narrow(0, stored.byte_offset, stored.rows * stored.row_bytes)
        return flat.view(stored.rows, stored.row_bytes)

    def _run(self, jobs: Sequence[Job]) -> list[torch.Tensor]:
        return [self._kernels[k](ids, offsets, weights) for k, ids, offsets, weights in jobs]

    def _shaped_for_cuda(self, job: Job) -> Job:
        kernel, ids, offsets, weights = job
        if not self.layout.kernels[kernel].module.pooled:
            offsets = _short_bags(offsets)
        return Job(kernel, ids.int(), offsets.int(), weights)

    def _settle(self) -> None:
        """Orders a write against the lookups of every stream."""
        if self._on_cuda:
            torch.cuda.synchronize(self.device)


def load_ranks(
    plan: Plan, layouts: Sequence[RankLayout], source: WeightSource, emulate: bool, threads: int = 1
) -> dict[RankId, LocalRank]:
    """Loads these ranks' shards, once their devices and all of the plan's tables are found."""
    group = plan.request.topology.group
    devices = [device_of(group(x.place.device_group), x.place.rank, emulate) for x in layouts]
    for layout, device in zip(layouts, devices, strict=True):
        _check_runnable(layout, device)
    for module in plan.request.model.modules:
        source.check(module)
    with progress_bar("Loading weights", sum(x.size_bytes for x in layouts)) as advance:
        return {
            layout.place: LocalRank(layout, device, source, advance, threads)
            for layout, device in zip(layouts, devices, strict=True)
        }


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


class Deferred(NamedTuple):
    """A CPU rank's jobs. They run when collected, which is after all ranks have started."""

    run: Callable[[Sequence[Job]], list[torch.Tensor]]
    jobs: Sequence[Job]

    def collect(self) -> list[torch.Tensor]:
        return self.run(self.jobs)

    def abandon(self) -> None:
        """Nothing has run."""


class _Launched:
    """Answers that a GPU is still making. The host waits only for those that it reads."""

    def __init__(self, answers: list[torch.Tensor], device: torch.device, to_host: bool) -> None:
        self._answers = answers
        self._copied = None
        if to_host:
            self._answers = [answer.to(HOST, non_blocking=True) for answer in answers]
            self._copied = torch.cuda.current_stream(device).record_event()

    def collect(self) -> list[torch.Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._answers

    def abandon(self) -> None:
        """The streams finish by themselves."""


def _allocate(layout: RankLayout, device: torch.device) -> torch.Tensor:
    try:
        # A buffer made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            if device.type == "cpu" and layout.size_bytes >= _HUGE_PAGE_BYTES:
                return on_huge_pages(layout.size_bytes)
            return torch.empty(layout.size_bytes, dtype=torch.uint8, device=device)
    except (RuntimeError, OSError, OverflowError) as error:
        raise DeviceError(
            f"{layout.place} needs {format_bytes(layout.size_bytes)} on {device}: {error}"
        ) from error


def on_huge_pages(size_bytes: int) -> torch.Tensor:
    """Random rows miss the TLB on nearly every read of small pages. A mapping of its own also
    goes back to the system when the rank does."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only some Linux kernels have them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _short_bags(offsets: torch.Tensor) -> torch.Tensor:
    """One bag per slot, cut into equally many short ones per slot."""
    longest = int(offsets.diff().max())
    steps = torch.arange(0, longest + 1, _IDS_PER_WARP, dtype=offsets.dtype, device=offsets.device)
    starts = torch.minimum(offsets[:-1, None] + steps, offsets[1:, None])
    return torch.cat([starts.flatten(), offsets[-1:]])
