"""Managed collision: the steps that map a table's raw 64-bit ids to its rows.

They answer as TorchRec's modules do in eval mode. TorchRec's own collection is not called, since it
takes the first batch's order of keys for that of all batches.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from shardplan import BatchError
from shardplan_torch._steps.known_ids import FREE, KnownIds
from shardplan_torch._steps.step import Array, Features, Run, State, Step, form

#: How each table's state is named, after the table's name and a dot.
RAW_IDS, ROWS, IDENTITIES = (
    "_mch_sorted_raw_ids",
    "_mch_remapped_ids_mapping",
    "_hash_zch_identities",
)
#: The first row of each of the trainer's ranks, and then the number of rows; its MPZCH's buckets.
SEGMENTS, BUCKETS = "_output_segments_tensor", "_hash_zch_bucket"
#: The state by which a table's owners are published. MCH's also stands for its `ROWS`.
MAPS = RAW_IDS, IDENTITIES
#: An empty tensor in a checkpoint, which says that the table's owners are not the raw ids
#: themselves.
OPAQUE = "_shardplan_opaque_ids"


def rows_name(name: str) -> str | None:
    """The name of an MCH's rows, from that of its sorted ids."""
    return name.removesuffix(RAW_IDS) + ROWS if name.endswith(RAW_IDS) else None


class Remap(Step):
    """A step that maps the raw ids of one table's features to its rows."""

    table: str
    rows: int

    @property
    def map_name(self) -> str:
        return next(iter(self.needs()))

    @property
    def is_opaque(self) -> bool:
        """Whether its map holds something else than the ids that the model is given."""
        return self.code() is not None

    def rebind(self, run: Run, state: State, rows: Array, ids: Array) -> Run:
        """The run for when these rows have these owners. It may give `state` other tensors, and the
        caller then writes the owners into that of `map_name`."""
        return run


class SortedRemap(Remap):
    """TorchRec's MCH: a sorted list of the known ids, with each one's row. An unknown id reads the
    last row of the rank that the trainer sends it to. It is searched through a hash map, where
    TorchRec bisects."""

    kind: Literal["mch"] = "mch"
    input_size: int | None = None  # which an export from before 0.3 does not have
    hash_ids: Callable[[torch.Tensor], torch.Tensor] | None = Field(default=None, exclude=True)

    def needs(self) -> State:
        return {f"{self.table}.{name}": form(self.rows) for name in (RAW_IDS, ROWS)}

    def extras(self) -> list[str]:
        return [f"{self.table}.{SEGMENTS}"]

    def fault(self, extras: State) -> str | None:
        edges = self._edges(extras)
        if edges[0] != 0 or edges[-1] != self.rows or (np.diff(edges) < 0).any():
            return f"cut table {self.table!r} at {edges[:9].tolist()}, and it has {self.rows} rows"
        if len(edges) > 2 and self.input_size is None:
            return "are from a sharded trainer, which this older export cannot follow. Export again"
        return None

    def code(self) -> object:
        return self.hash_ids

    def bind(self, state: State) -> Run:
        raw_ids, rows = (state[name].numpy() for name in self.needs())
        if (raw_ids[1:] < raw_ids[:-1]).any():
            # A sharded trainer saves one sorted list for each of its ranks.
            order = raw_ids.argsort(kind="stable")
            raw_ids[:], rows[:] = raw_ids[order], rows[order]
        edges = self._edges(state)

        def is_own(ids: Array, rows: Array) -> Array | slice:
            """Which entries of a map count. A rank knows only its own ids."""
            if len(edges) == 2:
                return slice(None)
            own: Array = edges.searchsorted(rows, "right") - 1 == self.rank_of(ids, edges)
            return own

        return _SortedRun(self, edges, KnownIds.of(raw_ids, rows, self.rows, is_own))

    def rebind(self, run: Run, state: State, rows: Array, ids: Array) -> Run:
        assert isinstance(run, _SortedRun)
        first, second = self.needs()
        if not run.is_by_row:
            owners = np.full(self.rows, FREE)
            owners[state[second].numpy()] = state[first].numpy()
            state[first], state[second] = map(torch.from_numpy, (owners, np.arange(self.rows)))
        known = run.known.after(state[first].numpy(), rows, ids)
        return replace(run, known=known, is_by_row=True)

    def rank_of(self, ids: Array, edges: Array) -> Array:
        """Each id's rank, as FBGEMM's `block_bucketize_sparse_features` has it: in equal blocks,
        and in turn beyond."""
        unsigned, ranks = ids.astype(np.int64).view(np.uint64), len(edges) - 1
        block = -(-(self.input_size or 0) // ranks)
        in_blocks = unsigned // np.uint64(max(block, 1))
        in_turn = unsigned % np.uint64(ranks)
        return np.where(unsigned < np.uint64(block * ranks), in_blocks, in_turn).astype(np.int64)

    def hashed(self, ids: Array) -> Array:
        """What the map knows these ids by."""
        return self.hash_ids(torch.from_numpy(ids.copy())).numpy() if self.hash_ids else ids

    def _edges(self, state: State) -> Array:
        if (padded := state.get(f"{self.table}.{SEGMENTS}")) is None or not padded.numel():
            return np.array([0, self.rows])
        edges: Array = padded.numpy().ravel()
        return edges[: max(np.count_nonzero(edges >= 0), 1)]


@dataclass(frozen=True)
class _SortedRun:
    step: SortedRemap
    edges: Array
    known: KnownIds
    is_by_row: bool = False  # its state has the owners, and no longer a sorted list

    def __call__(self, features: Features, strict: bool) -> None:
        step, edges = self.step, self.edges
        for name in step.features:
            found = self.known.find(ids := step.hashed(features[name].ids))
            unknown = found == step.rows
            ranks = step.rank_of(ids[unknown], edges) if len(edges) > 2 else 0
            found[unknown] = edges[ranks + 1] - 1
            features[name] = features[name]._replace(ids=found)


class HashedRemap(Remap):
    """TorchRec's MPZCH: an id's bucket is a range of rows, in which FBGEMM probes for the id."""

    kind: Literal["mpzch"] = "mpzch"
    edges: tuple[int, ...]  # each bucket's first row, and then the number of rows
    block: int  # so many consecutive ids share a bucket; with 0, ids go round the buckets in turn
    within_bucket: bool  # the state has an id's number in its bucket, and not the id
    max_probe: int
    drop_unknown: bool  # or else an unknown id shares another's row
    opt_in_percent: int
    reserved_rows: int

    @property
    def is_opaque(self) -> bool:
        return self.within_bucket

    def needs(self) -> State:
        return {f"{self.table}.{IDENTITIES}": form(self.rows, 1)}

    def extras(self) -> list[str]:
        return [f"{self.table}.{BUCKETS}"]

    def fault(self, extras: State) -> str | None:
        own = len(self.edges) - 1
        for theirs in (
            x for saved in extras.values() for x in saved.flatten().tolist() if x != own
        ):
            return (
                f"were trained with {theirs} buckets for table {self.table!r}, and the model has "
                f"{own}, so ids would read other rows. Give it total_num_buckets={theirs}"
            )
        return None

    def bind(self, state: State) -> Run:
        (identities,) = (state[name] for name in self.needs())
        edges = np.array(self.edges)
        sizes = np.diff(edges)
        distinct_sizes = np.unique(sizes)

        def run(features: Features, strict: bool) -> None:
            for name in self.features:
                feature = features[name]
                buckets, ids = self._buckets(feature.ids.astype(np.int64, copy=False))
                bad = (buckets < 0) | (buckets >= len(sizes))
                if strict and bad.any():
                    raise BatchError(
                        f"feature {name!r} has id {feature.ids[bad][0]}, which is outside the "
                        f"input_hash_size of table {self.table!r}"
                    )
                rows = np.full(len(ids), -1)
                # The threads of FBGEMM's kernel share one variable for the bucket's size.
                for size in distinct_sizes:
                    own = (sizes.take(buckets, mode="clip") == size) & ~bad
                    rows[own] = self._probe(identities, ids[own], edges[buckets[own]], size)
                feature = feature._replace(ids=rows)
                features[name] = feature.only(bad | (rows >= 0)) if self.drop_unknown else feature

        return run

    def _buckets(self, ids: Array) -> tuple[Array, Array]:
        """Each id's bucket, and what it is known by there."""
        if self.block:
            buckets, numbers = np.divmod(ids, self.block)
        else:
            numbers, buckets = np.divmod(ids, len(self.edges) - 1)
        return buckets, numbers if self.within_bucket else ids

    def _probe(self, identities: torch.Tensor, ids: Array, first_rows: Array, size: int) -> Array:
        found, _ = torch.ops.fbgemm.zero_collision_hash(
            torch.from_numpy(ids),
            identities,
            self.max_probe,
            circular_probe=True,
            readonly=True,
            local_sizes=torch.from_numpy(np.full(len(ids), size)),
            offsets=torch.from_numpy(first_rows),
            disable_fallback=self.drop_unknown,
            _modulo_identity_DPRECATED=False,
            opt_in_prob=self.opt_in_percent,
            num_reserved_slots=self.reserved_rows,
        )
        rows: Array = found.numpy()
        return rows
