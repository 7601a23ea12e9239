"""The engine that runs any plan, on any ranks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardplan import RankDownError
from shardplan._schema import RankId
from shardplan_torch._arguments import OnBadId
from shardplan_torch._counters import Tally
from shardplan_torch._fused.row_order import Orders
from shardplan_torch._fused.slots import Array, Bags
from shardplan_torch._layout import OUTPUT_DTYPES
from shardplan_torch._lookup.batch import ids_by_output
from shardplan_torch._lookup.bookkeeper import Bookkeeper
from shardplan_torch._lookup.direct import DirectLookup
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.merging import BagMerger, SequenceMerger
from shardplan_torch._lookup.one_call import OneCall
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.recent_ids import RecentIds
from shardplan_torch._lookup.results import LookupResult, ShardedLayout
from shardplan_torch._lookup.routing import Router, Share
from shardplan_torch._lookup.rows import TableRows
from shardplan_torch._lookup.sharded_outputs import PieceMaker
from shardplan_torch._ranks.local import LocalRank
from shardplan_torch._ranks.protocol import Pending, Rank
from shardplan_torch._steps.steps import Steps
from shardplan_torch._transfer import move


class Engine:
    """One module's lookups under one plan. Threads may share it.

    Tables that are wholly on this process's cpu groups are looked up directly. For the others it
    routes the batch to their ranks, and merges the answers. `steps` come first, if there are any.
    """

    def __init__(
        self,
        plan_id: str,
        outputs: Outputs,
        ranks: Mapping[RankId, Rank],
        orders: Orders,
        device: torch.device,
        steps: Steps,
        gate: Gate,
        tally: Tally,
        recent_ids: RecentIds,
        *,
        sharded: bool = False,
        need_indices: bool = False,
        on_bad_id: OnBadId = "raise",
        threads: int = 1,
    ) -> None:
        module, clamp = outputs.module, on_bad_id == "clamp"
        self.steps = steps
        self.plan_id = plan_id
        self.outputs = outputs
        self.device = device
        self.dtype = OUTPUT_DTYPES[module.output_dtype]
        self.need_indices = need_indices
        self.on_bad_id = on_bad_id
        # Answers are taken in this order: CPU ranks work while GPUs and workers do.
        ordered = sorted(ranks.values(), key=lambda rank: (rank.remote, rank.device.type != "cpu"))
        kernels = [k for r in ordered for k in r.layout.kernels if k.module.path == module.path]
        self.ranks: Mapping[RankId, Rank] = {k.place: ranks[k.place] for k in kernels}
        self.rows = TableRows(kernels, ranks, orders, gate)
        self._books, self._pooled = Bookkeeper(outputs, tally, recent_ids, on_bad_id), module.pooled
        self._needed = {kernel.place for kernel in kernels if not kernel.copies}
        orders = {name: x for name, x in orders.items() if not self.rows.is_by_id(name)}

        memory = {p: rank.shards for p, rank in self.ranks.items() if isinstance(rank, LocalRank)}
        fused = [k for k in kernels if not sharded and k.in_process and k.place in memory]
        routed = [kernel for kernel in kernels if kernel not in fused]
        self._router = Router(routed, outputs, orders, clamp) if routed else None
        self._pieces = PieceMaker(routed, outputs, ranks, device) if sharded else None
        self.sharded_layouts: Sequence[ShardedLayout] = self._pieces.layouts if self._pieces else ()
        direct = DirectLookup(fused, memory, outputs, orders, clamp, threads) if fused else None
        merger = BagMerger if module.pooled else SequenceMerger
        self._merge: Any = self._pieces or merger(routed, direct, outputs, device)
        self._to_host = device.type == "cpu" and not sharded
        is_short = self._to_host and not routed and not need_indices
        self.one_call = OneCall(direct.fused, outputs, self._books) if direct and is_short else None

    def __call__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None
    ) -> LookupResult:
        """Looks up a `KeyedJaggedTensor`'s fields, which are unchecked and on any device.

        `keys` come in any order, and those that no table reads are ignored. `values` has the ids,
        and `lengths` has one bag per key and sample, key by key. `weights` has one per id, and
        only a weighted module reads it. None of them is changed. The result's lengths and ids are
        int32 where the batch's are, and otherwise int64.

        Raises `BatchError` for a malformed batch, and `RankDownError` if it needs a rank that is
        down.
        """
        if self.one_call and (result := self.one_call.keyed(keys, values, lengths, weights)):
            return result
        books = self._books
        batch, bag_lengths, id_count = books.reader.read(keys, values, lengths, weights)
        made, bad_ids = (
            self._routed(self._router, batch) if self._router else self._merge(batch, ())
        )
        books.note(batch, bad_ids, next(books.recent_ids.turns))
        books.tally.ids += id_count
        if self._pooled:
            return LookupResult(sharded=made) if self._pieces else LookupResult(made)
        every = bag_lengths.reshape(len(keys), batch.size).take(batch.key_of, 0).ravel()
        by_output = self._on_device(every, [batch.size] * len(batch.key_of))
        if self._pieces:
            for value, its_lengths in zip(made, by_output, strict=True):
                value.lengths = its_lengths
            return LookupResult(sharded=made, lengths=by_output)
        if not self.need_indices:
            return LookupResult(made, (), by_output)
        ids = ids_by_output(batch)
        return LookupResult(
            made, (), by_output, self._on_device(np.concatenate(ids), list(map(len, ids)))
        )

    def _on_device(self, array: Array, sizes: list[int]) -> Sequence[Tensor]:
        return move(torch.from_numpy(array), self.device).unsafe_split_with_sizes(sizes)

    def _routed(self, router: Router, batch: Bags) -> tuple[Any, int]:
        failed: list[RankId] = []
        while True:
            shares, bad_ids = router.route(batch, partial(self._is_up, failed))
            if bad_ids:
                self._books.allow_bad_ids(batch)
            by_rank: dict[RankId, list[Share]] = {place: [] for place in self.ranks}
            for share in shares:
                by_rank[share.kernel.place].append(share)
            started: list[tuple[Pending, list[Share]]] = []
            try:
                for place, mine in reversed(by_rank.items()):
                    if jobs := [share.job for share in mine]:
                        started.append((self.ranks[place].start(jobs, self._to_host), mine))
                made, more_bad_ids = self._merge(batch, _collect(started))
                return made, bad_ids + more_bad_ids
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


def _collect(started: list[tuple[Pending, list[Share]]]) -> Iterator[tuple[Share, Tensor]]:
    """Collects the last started first, and removes it from `started`."""
    while started:
        pending, shares = started.pop()
        yield from zip(shares, pending.collect(), strict=True)
