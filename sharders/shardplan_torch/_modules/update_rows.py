"""Writes new rows into a model while it serves."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import nn

from shardplan import BatchError, InvalidRequestError, ModelError
from shardplan._schema import Table, find_table
from shardplan_torch._arguments import check_model
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._lookup.rows import TableRows, Update
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._uninterrupted import uninterrupted
from shardplan_torch._weights.new_rows import checked_rows, quantized


def update_rows(model: nn.Module, table: str, ids: Any, values: Any) -> None:
    """Quantizes float `values` of shape `[len(ids), embedding_dim]` and writes them at `ids`.

    `table` is a name, or `module.path:name`. Lookups may go on in other threads: each sees the
    whole update or none of it, also after Ctrl-C. Where an id is given twice, its last row wins.
    Whatever was tied to the table in the source model changes with it. Bad ids, shapes or values
    change nothing, and no checkpoint is ever changed.
    """
    module, spec = _find(model, table)
    if module.engine.rows.gate.read_by_this_thread():
        raise ModelError(
            "update_rows was called in the middle of this thread's own lookup, as by a signal "
            "handler, and would wait for ever. Hand the update to another thread"
        )
    ids, values = checked_rows(spec, ids, values)
    if len(ids):
        uninterrupted(partial(_update, module, spec, ids, values))


def _update(
    module: ShardedCollection, spec: Table, ids: torch.Tensor, values: torch.Tensor
) -> None:
    tied, tensors = module.ties.get(spec.name, ([(ref(module), spec)], []))
    # Modules share a gate if one `shard` call made them.
    writes: dict[Gate, tuple[TableRows, list[Update]]] = {}
    for reference, table in tied:
        if (holder := reference()) is not None:
            _check_padding(ids, values, table, holder.padding_rows.get(table.name))
            rows = holder.engine.rows
            update = rows.prepare(table, ids, quantized(ids, values, table))
            writes.setdefault(rows.gate, (rows, []))[1].append(update)
    with ExitStack() as held:
        for gate in sorted(writes, key=id):
            held.enter_context(gate.updating)
        for rows, updates in writes.values():
            rows.write(*updates)
        with torch.inference_mode():
            for tensor in tensors:
                tensor[ids.to(tensor.device)] = values.to(tensor)


def _check_padding(ids: torch.Tensor, values: torch.Tensor, table: Table, row: int | None) -> None:
    if row is not None and values[ids == row].any():
        raise BatchError(f"id {row} is the padding_idx of table {table.name!r}, and stays zeros")


def _find(model: nn.Module, name: str) -> tuple[ShardedCollection, Table]:
    check_model(model)
    modules = [module for module in model.modules() if isinstance(module, ShardedCollection)]
    if not modules:
        raise ModelError("the model has no sharded module: pass the one that shard() returned")
    tables = [(module, table) for module in modules for table in module.spec.tables]
    try:
        return tables[find_table([(module.spec, table) for module, table in tables], name)]
    except InvalidRequestError as error:
        raise ModelError(str(error)) from None
