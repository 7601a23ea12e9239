"""A trainer's model, whose state dict reads as one checkpoint, on whichever ranks its parts lie."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchrec.distributed.model_parallel import get_unwrapped_module

from shardplan_torch._arguments import check_model
from shardplan_torch._sources.trainer.peers import Peers
from shardplan_torch._sources.training.files import Box
from shardplan_torch._sources.training.state_dict import in_memory, tensors_in
from shardplan_torch._sources.training.tensors import Chunk, SavedState, SavedTensor
from shardplan_torch._torchrec.internals import process_group_of
from shardplan_torch._torchrec.unsharded import unsharded


class Held(NamedTuple):
    """A chunk, and the rank that has it. Of one that several have, that is the first."""

    rank: int
    number: int  # among that rank's chunks
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class TrainerState(NamedTuple):
    """All ranks' tensors at one moment."""

    saved: SavedState
    held: dict[str, list[Held]]
    rank: int

    def own_rows(self, key: str) -> list[range]:
        """This rank's share of a table. Rows whose columns are cut are dealt out to their
        holders."""
        held, own = self.held[key], []
        edges = sorted({x.offsets[0] + end for x in held for end in (0, x.sizes[0])})
        for start, stop in pairwise(edges):
            ranks = sorted({x.rank for x in held if 0 <= start - x.offsets[0] < x.sizes[0]})
            if self.rank in ranks:
                turn, size = ranks.index(self.rank), stop - start
                own.append(range(*(start + size * x // len(ranks) for x in (turn, turn + 1))))
        return [rows for rows in own if rows]


def is_spread(model: nn.Module) -> bool:
    """Whether a trainer has sharded it, so that all of its ranks must take part."""
    return bool(_ranks_of(model))


class Trainer:
    """A running trainer's model, as a source of weights. Every rank makes one, if the model
    `is_spread`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.peers = model, Peers(_ranks_of(model))
        inner = get_unwrapped_module(getattr(model, "_orig_mod", model))
        #: The model as it was built, but with any sharded tables on the meta device.
        self.twin = unsharded(getattr(inner, "_orig_mod", inner))

    @contextmanager
    def state(self) -> Iterator[TrainerState]:
        """The trainer's tensors, for the length of the block. No values are copied. Reading another
        rank's rows asks it for them, until the block ends. Its last statement must be a call of
        `peers`."""
        own: dict[str, SavedTensor] = {}
        chunks: list[Chunk] = []

        def listing() -> dict[str, tuple[SavedTensor, list[Held]]]:
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()  # the optimizer may still be at work on another stream
            own.update(tensors_in(self._model.state_dict(), in_memory))
            listed = {}
            for key, tensor in own.items():
                numbered = enumerate(tensor.chunks, len(chunks))
                held = [Held(self.peers.rank, n, x.offsets, x.sizes) for n, x in numbered]
                listed[key] = replace(tensor, chunks=[], place=None), held
                chunks.extend(tensor.chunks)
            return listed

        def read(number: int, start: int, stop: int) -> Tensor:
            chunk = chunks[number]
            return chunk.read((slice(start, stop),) if chunk.sizes else ())

        tensors: dict[str, SavedTensor] = {}
        found: dict[str, dict[object, Held]] = defaultdict(dict)
        for key, (form, held) in (x for of in self.peers.each(listing) for x in of.items()):
            if not found[key]:  # a rank that has no shard of it may not know its type
                tensors[key] = replace(form, place=own[key].place if key in own else None)
            for each in held:
                found[key].setdefault((each.offsets, each.sizes), each)
        for key, tensor in tensors.items():
            tensor.chunks = [
                chunks[x.number]
                if x.rank == self.peers.rank
                else Chunk(x.offsets, x.sizes, partial(self._ask, x, tensor.dtype))
                for x in found[key].values()
            ]
        by_key = {key: list(held.values()) for key, held in found.items()}
        with self.peers.answering(read):
            yield TrainerState(SavedState("the trainer", tensors), by_key, self.peers.rank)

    def _ask(self, held: Held, dtype: torch.dtype, box: Box) -> Tensor:
        start, stop = (box[0].start, box[0].stop) if box else (0, 1)
        shape = (stop - start, *held.sizes[1:]) if box else ()
        data = self.peers.ask(held.rank, held.number, start, stop, prod(shape) * dtype.itemsize)
        return data.view(dtype).view(shape)[(slice(None), *box[1:]) if box else ()]


def _ranks_of(model: nn.Module) -> list[int]:
    check_model(model)
    ranks: set[int] = set()
    for module in model.modules():
        if (group := process_group_of(module)) is not None:
            ranks.update(dist.get_process_group_ranks(group))
        if isinstance(module, FSDPModule):
            module.reshard()  # which a forward pass with no backward pass leaves undone
    meshes = {x.device_mesh for x in model.parameters() if isinstance(x, DTensor)}
    return sorted(ranks.union(*(mesh.mesh.flatten().tolist() for mesh in meshes)))
