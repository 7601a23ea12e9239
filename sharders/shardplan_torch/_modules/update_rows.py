"""Writes new rows into a model while it serves."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import nn

from shardplan import BatchError, InvalidRequestError, ModelError
from shardplan._schema import Table, find_table
from shardplan_torch._arguments import check_model
from shardplan_torch._lookup.engine import Host
from shardplan_torch._lookup.rows import TableRows, Update
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._rows.new_rows import checked_rows, quantized
from shardplan_torch._uninterrupted import uninterrupted


def update_rows(model: nn.Module, table: str, ids: Any, values: Any) -> None:
    """Quantizes float `values` of shape `[len(ids), embedding_dim]` and writes them at `ids`.

    `table` is a name, or `module.path:name`. Lookups may go on in other threads: each sees the
    whole update or none of it, also after Ctrl-C. Where an id is given twice, its last row wins.
    Whatever was tied to the table in the source model changes with it. Bad ids, shapes or values
    change nothing, and no checkpoint is ever changed: `publish_rows` makes updates that last.
    """
    module, spec = _find(model, table)
    ids, values = checked_rows(spec, ids, values)
    tied, tensors = module.ties.get(spec.name, ([(ref(module), spec.name)], []))
    holders = [(holder, name) for reference, name in tied if (holder := reference()) is not None]
    # Modules share a host if one `shard` call made them.
    hosts = sorted({holder.engine.host for holder, _ in holders}, key=id)
    _without_reloads(hosts, partial(_update, holders, tensors, ids, values))


def _without_reloads(hosts: list[Host], update: Callable[[], None]) -> None:
    """Nested `with` statements release their locks wherever Ctrl-C strikes."""
    if not hosts:
        uninterrupted(update)
        return
    hosts[0].gate.refuse_own_thread("update_rows")
    with hosts[0].gate.switching:
        if hosts[0].follows:
            raise ModelError(
                "this model follows its checkpoint's folder, and takes no other writes. Use "
                "publish_rows(folder, table, ids, values), which reaches every process"
            )
        _without_reloads(hosts[1:], update)


def _update(
    holders: list[tuple[ShardedCollection, str]],
    tensors: list[torch.Tensor],
    ids: torch.Tensor,
    values: torch.Tensor,
) -> None:
    if not len(ids):
        return
    writes: dict[Host, tuple[TableRows, list[Update]]] = {}
    for holder, name in holders:
        table, rows = next(t for t in holder.spec.tables if t.name == name), holder.engine.rows
        _check_padding(ids, values, table, holder.padding_rows.get(name))
        update = rows.prepare(table, ids, quantized(ids, values, table))
        writes.setdefault(holder.engine.host, (rows, []))[1].append(update)
    for host, (rows, updates) in writes.items():
        host.is_updated = True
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
