"""The engine that runs any plan: it routes a batch to the ranks, and merges their answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import TypeVar

import torch
from torch import Tensor

from shardplan import RankDownError
from shardplan._schema import RankId
from shardplan_torch._layout import OUTPUT_DTYPES
from shardplan_torch._lookup.batch import Array, Batch, BatchReader
from shardplan_torch._lookup.engine import LookupResult, OnBadId, ShardedLayout
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.merge_bags import BagMerge
from shardplan_torch._lookup.merge_sequences import SequenceMerge
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.routing import Answers, Router, Share
from shardplan_torch._lookup.rows import TableRows
from shardplan_torch._lookup.sharded_outputs import ShardedMerge
from shardplan_torch._ranks.protocol import Pending, Rank
from shardplan_torch._transfer import move

Merged = TypeVar("Merged")


class RoutedEngine:
    """An `Engine` over local and remote ranks, for every sharding type."""

    def __init__(
        self,
        plan_id: str,
        outputs: Outputs,
        ranks: Mapping[RankId, Rank],
        device: torch.device,
        *,
        sharded: bool = False,
        need_indices: bool = False,
        on_bad_id: OnBadId = "raise",
    ) -> None:
        module = outputs.module
        self.plan_id = plan_id
        self.outputs = outputs
        self.device = device
        self.dtype = OUTPUT_DTYPES[module.output_dtype]
        self.need_indices = need_indices
        self.on_bad_id = on_bad_id
        self._pooled = module.pooled
        self._on_host = device.type == "cpu"
        # Answers are taken in this order: CPU ranks work while GPUs and workers do.
        ordered = sorted(ranks.values(), key=lambda rank: (rank.remote, rank.device.type != "cpu"))
        kernels = [k for r in ordered for k in r.layout.kernels if k.module.path == module.path]
        self.ranks: Mapping[RankId, Rank] = {k.place: ranks[k.place] for k in kernels}
        self._needed = {kernel.place for kernel in kernels if not kernel.copies}
        counts = Counter(kernel.place for kernel in kernels)
        spans = starmap(slice, pairwise(accumulate(counts.values(), initial=0)))
        self._spans = list(zip(counts, spans, strict=True))
        self._gate = Gate()
        self.rows = TableRows(kernels, ranks, self._gate)
        self.reader = BatchReader(outputs, on_bad_id == "zero")
        self.router = Router(kernels, outputs)
        by_rows = self.router.by_rows.outputs
        self._merge: BagMerge | SequenceMerge = (
            BagMerge(kernels, outputs, device)
            if module.pooled
            else SequenceMerge(kernels, outputs, by_rows, device)
        )
        self._in_pieces = (
            ShardedMerge(kernels, outputs, by_rows, ranks, device) if sharded else None
        )
        self.sharded_layouts: Sequence[ShardedLayout] = (
            self._in_pieces.layouts if self._in_pieces else ()
        )

    def __call__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None
    ) -> LookupResult:
        batch = self.reader.read(keys, values, lengths, weights)
        by_output = () if self._pooled else self._lengths(batch)
        if self._in_pieces is None:
            gathered = self.gathered(batch)
            ids = self._ids(batch) if self.need_indices else ()
            return LookupResult(gathered, (), by_output, ids)
        sharded = self._run(batch, self._in_pieces, to_host=False)
        for output, its_lengths in enumerate(by_output):
            sharded[output].lengths = its_lengths
        return LookupResult(sharded=sharded, lengths=by_output)

    def gathered(self, batch: Batch) -> list[Tensor]:
        return self._run(batch, self._merge, self._on_host)

    def _lengths(self, batch: Batch) -> Sequence[Tensor]:
        every = batch.lengths.take(batch.key_of, 0).ravel()
        return self._split_on_device(every, [batch.size] * len(batch.key_of))

    def _ids(self, batch: Batch) -> Sequence[Tensor]:
        ids, _, counts, _ = batch.gather(batch.key_of)
        return self._split_on_device(ids.copy(), counts.tolist())

    def _split_on_device(self, array: Array, sizes: list[int]) -> Sequence[Tensor]:
        return move(torch.from_numpy(array), self.device).unsafe_split_with_sizes(sizes)

    def _run(
        self, batch: Batch, merge: Callable[[Batch, Answers], Merged], to_host: bool
    ) -> Merged:
        batch = self.reader.in_range(batch)
        failed: list[RankId] = []
        while True:
            shares = self.router.route(batch, partial(self._is_up, failed))
            started: list[tuple[Pending, list[Share]]] = []
            with self._gate:
                try:
                    for place, mine in reversed(self._by_rank(shares)):
                        jobs = [share.job for share in mine]
                        started.append((self.ranks[place].start(jobs, to_host), mine))
                    return merge(batch, _collect(started))
                except RankDownError as error:
                    # A rank that holds only copies is done without, as long as others hold them.
                    place = RankId(error.device_group, error.rank)
                    if place in self._needed or place in failed:
                        raise
                    failed.append(place)
                finally:
                    for pending, _ in started:
                        pending.abandon()

    def _is_up(self, failed: list[RankId], place: RankId) -> bool:
        return place not in failed and self.ranks[place].is_up()

    def _by_rank(self, shares: list[Share]) -> list[tuple[RankId, list[Share]]]:
        if not self.router.copies:
            return [(place, shares[span]) for place, span in self._spans]
        by_place: dict[RankId, list[Share]] = {place: [] for place in self.ranks}
        for share in shares:
            by_place[share.kernel.place].append(share)
        return [item for item in by_place.items() if item[1]]


def _collect(started: list[tuple[Pending, list[Share]]]) -> Iterator[tuple[Share, Tensor]]:
    """Collects the last started first, and removes it from `started`."""
    while started:
        pending, shares = started.pop()
        yield from zip(shares, pending.collect(), strict=True)
