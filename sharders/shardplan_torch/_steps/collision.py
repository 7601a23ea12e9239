"""Managed collision: the steps that map a table's raw 64-bit ids to its rows.

They answer as TorchRec's modules do in eval mode. TorchRec's own collection is not called, since it
takes the first batch's order of keys for that of all batches.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from shardplan import BatchError
from shardplan_torch._fused.id_map import IdMap
from shardplan_torch._fused.map_loops import compiled_find
from shardplan_torch._steps.step import Array, Features, Run, State, Step, form

#: How each table's state is named, after the table's name and a dot.
RAW_IDS, ROWS, IDENTITIES = (
    "_mch_sorted_raw_ids",
    "_mch_remapped_ids_mapping",
    "_hash_zch_identities",
)


def id_map_in(state: Callable[[str], torch.Tensor | None], table: str) -> list[torch.Tensor]:
    """A table's id map, from its module's state by name. Equal maps give equal tensors."""
    raw_ids, rows, identities = (state(f"{table}.{name}") for name in (RAW_IDS, ROWS, IDENTITIES))
    if raw_ids is None or rows is None:
        return [] if identities is None else [identities]
    order = raw_ids.argsort(stable=True)
    return [raw_ids[order], rows[order]]


class Remap(Step):
    """A step that maps the raw ids of one table's features to its rows."""

    table: str
    rows: int


class SortedRemap(Remap):
    """TorchRec's MCH: a sorted list of the known ids, with each one's row. An unknown id reads the
    last row. It is searched through a hash map, where TorchRec bisects."""

    kind: Literal["mch"] = "mch"
    hash_ids: Callable[[torch.Tensor], torch.Tensor] | None = Field(default=None, exclude=True)

    def needs(self) -> State:
        return {f"{self.table}.{name}": form(self.rows) for name in (RAW_IDS, ROWS)}

    def code(self) -> object:
        return self.hash_ids

    def bind(self, state: State) -> Run:
        raw_ids, rows = (state[name].numpy() for name in self.needs())
        if (raw_ids[1:] < raw_ids[:-1]).any():
            # A sharded trainer saves one sorted list for each of its ranks.
            order = raw_ids.argsort(kind="stable")
            raw_ids[:], rows[:] = raw_ids[order], rows[order]
        find = _search(raw_ids, rows, self.rows - 1)

        def run(features: Features, strict: bool) -> None:
            for name in self.features:
                ids = features[name].ids
                if self.hash_ids:
                    ids = self.hash_ids(torch.from_numpy(ids.copy())).numpy()
                features[name] = features[name]._replace(ids=find(ids))

        return run


def _search(raw_ids: Array, rows: Array, unknown_row: int) -> Callable[[Array], Array]:
    """The function from ids to rows. `raw_ids` rises, and repeats only in its free places."""
    is_first = np.r_[True, raw_ids[1:] != raw_ids[:-1]]
    known = IdMap.of(raw_ids[is_first], rows[is_first], np.uint64)
    return compiled_find(known, unknown_row)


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

    def needs(self) -> State:
        return {f"{self.table}.{IDENTITIES}": form(self.rows, 1)}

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
