"""One module's whole lookup, from a batch to its outputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import TypeVar

import torch

from shardplan import RankDownError
from shardplan._schema import RankId
from shardplan_torch._layout import OUTPUT_DTYPES
from shardplan_torch._lookup.batch import Batch, BatchReader
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.merge_bags import BagMerge
from shardplan_torch._lookup.merge_sequences import SequenceMerge
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.routing import Answers, Router, Share
from shardplan_torch._ranks.protocol import Pending, Rank

Result = TypeVar("Result")


class Lookup:
    def __init__(
        self,
        outputs: Outputs,
        ranks: Mapping[RankId, Rank],
        device: torch.device,
        zero_bad_ids: bool,
    ) -> None:
        module = outputs.module
        self.outputs = outputs
        self.device = device
        self._on_host = device.type == "cpu"
        self.dtype = OUTPUT_DTYPES[module.output_dtype]
        self.reader = BatchReader(outputs, zero_bad_ids)
        self.gate = Gate()
        # Answers are taken in this order: CPU ranks work while GPUs and workers do.
        ordered = sorted(ranks.values(), key=lambda rank: (rank.remote, rank.device.type != "cpu"))
        self.kernels = [
            k for r in ordered for k in r.layout.kernels if k.module.path == module.path
        ]
        self.ranks = {kernel.place: ranks[kernel.place] for kernel in self.kernels}
        self._needed = {kernel.place for kernel in self.kernels if not kernel.copies}
        counts = Counter(kernel.place for kernel in self.kernels)
        spans = starmap(slice, pairwise(accumulate(counts.values(), initial=0)))
        self._spans = list(zip(counts, spans, strict=True))
        self.router = Router(self.kernels, outputs)
        self.merge: BagMerge | SequenceMerge = (
            BagMerge(self.kernels, outputs, device)
            if module.pooled
            else SequenceMerge(self.kernels, outputs, self.router.by_rows.outputs, device)
        )

    def __call__(
        self,
        keys: Sequence[str],
        values: torch.Tensor,
        lengths: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        return self.gathered(self.reader.read(keys, values, lengths, weights))

    def gathered(self, batch: Batch) -> list[torch.Tensor]:
        """For bags one tensor `[samples, all widths]`; for sequences `[ids, width]` per output.

        The latter may be views of one another's storage, and never of the input's.
        """
        return self.run(batch, self.merge, self._on_host)

    def run(
        self,
        batch: Batch,
        merge: Callable[[Batch, Answers], Result],
        to_host: bool,
    ) -> Result:
        batch = self.reader.in_range(batch)
        failed: list[RankId] = []
        while True:
            shares = self.router.route(batch, partial(self._is_up, failed))
            started: list[tuple[Pending, list[Share]]] = []
            with self.gate:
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


def _collect(started: list[tuple[Pending, list[Share]]]) -> Iterator[tuple[Share, torch.Tensor]]:
    """The last to start is the first to be collected. What is left in `started` was not."""
    while started:
        pending, shares = started.pop()
        yield from zip(shares, pending.collect(), strict=True)
