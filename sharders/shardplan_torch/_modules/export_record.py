"""What an export notes of each sharded module, so that it can be rebuilt and checked."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel
from torch import Tensor, uint8

from shardplan import ModelError
from shardplan._schema import Module, Table
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._modules.flat_outputs import forms_of
from shardplan_torch._modules.ties import Tie
from shardplan_torch._sources.source import chunks
from shardplan_torch._steps.collision import rows_name
from shardplan_torch._steps.steps import AnyStep, Steps

# Format 1 has no `clamp_bad_ids`, and format 2 no `steps`.
FORMAT_VERSION = 3


class ExportRecord(BaseModel):
    """One sharded module in a saved program. Its JSON is an argument of the lookup op."""

    format_version: int
    handle: int
    plan_id: str
    spec: Module
    table_order: list[str]
    need_indices: bool
    zero_bad_ids: bool
    clamp_bad_ids: bool = False
    ties: dict[str, str] = {}  # by table name: a label that tied tables share
    heads: dict[str, int] = {}  # by such a label: the checksum of the layer that shares it too
    on_cuda: bool
    forms: str
    spreads: list[str]  # empty where the outputs are gathered
    checksums: dict[str, int]
    steps: tuple[AnyStep, ...] = ()
    state_checksums: dict[str, int] = {}


def record_of(engine: Engine, ties: Mapping[str, Tie], handle: int) -> ExportRecord:
    steps = engine.steps
    if any(step.code() is not None for step in steps.all):
        raise ModelError(
            f"module {engine.outputs.module.path!r} cannot be exported: it has an input_hash_func "
            "or a feature processor of your own, and an export is loaded with no model code. "
            "Apply that in front of the module, or use torch.compile"
        )
    devices = [engine.device, *(rank.device for rank in engine.ranks.values())]
    # Tracing makes every tensor in its thread a fake one, and these must be read.
    with ThreadPoolExecutor(1) as untraced:
        sums = untraced.submit(checksums, engine).result()
        state_sums = untraced.submit(state_checksums, steps).result()
        tied = {tie.label: tie.tensors[0] for tie in ties.values() if tie.tensors}
        heads = dict(zip(tied, untraced.map(tensor_checksum, tied.values()), strict=True))
    return ExportRecord(
        format_version=FORMAT_VERSION,
        handle=handle,
        plan_id=engine.plan_id,
        spec=engine.outputs.module,
        table_order=list(dict.fromkeys(output.table.name for output in engine.outputs.all)),
        need_indices=engine.need_indices,
        zero_bad_ids=engine.on_bad_id == "zero",
        clamp_bad_ids=engine.on_bad_id == "clamp",
        ties={name: tie.label for name, tie in ties.items()},
        heads=heads,
        on_cuda=any(device.type == "cuda" for device in devices),
        forms=forms_of(engine),
        spreads=spreads_of(engine),
        checksums=sums,
        steps=steps.all,
        state_checksums=state_sums,
    )


def spreads_of(engine: Engine) -> list[str]:
    return [repr(tuple(layout.spread)) for layout in engine.sharded_layouts]


def checksums(engine: Engine) -> dict[str, int]:
    """The CRC-32 of the quantized rows of each table that is wholly in this process."""
    tables = engine.outputs.module.tables
    return {t.name: _checksum(engine, t) for t in tables if engine.rows.is_local(t.name)}


def state_checksums(steps: Steps) -> dict[str, int]:
    """The CRC-32 of each tensor of a module's state. MCH's map is taken as a sorted list, which it
    no longer is once changes have been written to it."""
    state = {name: tensor.numpy() for name, tensor in steps.state.items()}
    for name in steps.state:
        if rows := rows_name(name):
            rising = state[name].argsort(kind="stable")
            state[name], state[rows] = state[name][rising], state[rows][rising]
    return {name: zlib.crc32(array.data) for name, array in state.items()}


def tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(uint8).numpy().data)


def _checksum(engine: Engine, table: Table) -> int:
    crc = 0
    for start, stop in chunks(table, 0, table.num_embeddings):
        crc = zlib.crc32(engine.rows.read(table.name, start, stop).numpy().data, crc)
    return crc
