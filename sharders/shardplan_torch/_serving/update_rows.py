"""`update_rows`: writes new rows into one model's memory while it serves."""

from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import nn

from shardplan import InvalidRequestError, ModelError
from shardplan._schema import find_table
from shardplan_torch._arguments import check_model
from shardplan_torch._fused.slots import Array
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._modules.padding import check_new_padding
from shardplan_torch._replica.writes import Write, writes_for
from shardplan_torch._rows.new_rows import checked_rows, quantized
from shardplan_torch._serving.dense import DenseWrite, write_dense
from shardplan_torch._serving.served_model import ServedModel, in_turn, served_models
from shardplan_torch._uninterrupted import uninterrupted

_PUBLISH = "Use publish_rows(folder, table, ids, values), which reaches every process"


def update_rows(model: nn.Module, table: str, ids: Any, values: Any) -> None:
    """Quantizes float `values` of shape `[len(ids), embedding_dim]` and writes them at `ids`.

    `table` is a name, or `module.path:name`. Calls may go on in other threads: each sees the
    whole update or none of it, also after Ctrl-C. Where an id is given twice, its last row wins.
    Whatever was tied to the table in the source model changes with it. Bad ids, shapes or values
    change nothing, and no checkpoint is ever changed: `publish_rows` makes updates that last.
    """
    module, name = _find(model, table)
    tied, tensors = module.ties.get(name, ([(ref(module), name)], []))
    holders = [(holder, name) for reference, name in tied if (holder := reference()) is not None]
    hosts = sorted({host for holder, _ in holders for host in served_models(holder)}, key=id)

    def update() -> None:
        rows = checked_rows(next(t for t in module.spec.tables if t.name == name), ids, values)
        if not len(rows[0]):
            return
        writes = [write for each in holders for write in _writes(*each, *rows)]
        dense = [DenseWrite.of(tensor, torch.from_numpy(rows[1]), rows[0]) for tensor in tensors]
        uninterrupted(partial(_commit, hosts, writes, dense))

    in_turn(hosts, "update_rows", update)


def _writes(module: Any, name: str, ids: Array, values: Array) -> list[Write]:
    served, path, rows = module.host, module.spec.path, module.engine.rows
    if served.snapshot.options.follow:
        raise ModelError(f"this model follows its folder, and takes no other writes. {_PUBLISH}")
    if not rows.is_local(name):
        raise ModelError(
            f"table {name!r} has a shard in a worker, which takes no writes. {_PUBLISH}"
        )
    shards = served.snapshot.replica.shards[path, name]
    table, bookmark = shards[0][1].table, served.snapshot.bookmark
    data = quantized(ids, values, table, bookmark.file.quantizer if bookmark else "minmax")
    check_new_padding(table, served.forms[path].padding_rows.get(name), ids, data)
    return writes_for(shards, rows.orders.get(name), ids, data)


def _commit(hosts: list[ServedModel], writes: list[Write], dense: list[DenseWrite]) -> None:
    with ExitStack() as gates:
        for host in hosts:
            gates.enter_context(host.gate.alone())
            host.is_updated = True
        for write in writes:
            write.apply()
        for host in hosts:
            host.refresh_floats(x for x in writes if x.rank in host.snapshot.replica.ranks)
        write_dense(dense)


def _find(model: nn.Module, name: str) -> tuple[ShardedCollection, str]:
    check_model(model)
    modules = [module for module in model.modules() if isinstance(module, ShardedCollection)]
    if not modules:
        raise ModelError("the model has no sharded module: pass the one that shard() returned")
    tables = [(module, table) for module in modules for table in module.spec.tables]
    try:
        module, table = tables[find_table([(module.spec, table) for module, table in tables], name)]
    except InvalidRequestError as error:
        raise ModelError(str(error)) from None
    return module, table.name
