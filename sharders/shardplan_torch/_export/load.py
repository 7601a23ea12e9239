"""Opens a saved `torch.export` program, and gives its lookups their tables again."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torchrec
from torch import nn
from torch.export import ExportedProgram

from shardplan import ModelError, Plan, WeightsError
from shardplan._schema import Module
from shardplan_torch._arguments import check_plan
from shardplan_torch._bucket.place import place_of
from shardplan_torch._export.compiled import compiled_package
from shardplan_torch._export.program import LoadedExport
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._modules.custom_op import RECORD, lookups_in
from shardplan_torch._modules.export_record import (
    FORMAT_VERSION,
    ExportRecord,
    checksums,
    spreads_of,
    state_checksums,
    tensor_checksum,
)
from shardplan_torch._modules.flat_outputs import forms_of
from shardplan_torch._modules.ties import ELSEWHERE, STAND_IN
from shardplan_torch._serving.calls import gate_calls
from shardplan_torch._serving.served_model import served_model
from shardplan_torch._serving.shard import shard
from shardplan_torch._store.opening import Weights
from shardplan_torch._torchrec.collections import float_tables
from shardplan_torch._torchrec.mismatch import refuse_mismatch
from shardplan_torch._torchrec.stand_ins import WithSteps, collection_of, rows_only, stand_ins


def load_exported(
    path: str | os.PathLike[str],
    plan: Plan,
    weights: Weights,
    *,
    check_weights: bool = True,
    **options: Any,
) -> nn.Module:
    """A program that `torch.export.save` or `save_compiled` wrote, as a module that is ready to
    run.

    `plan` may be any plan for the same tables that leaves the outputs on the same devices.
    `weights` is a checkpoint, as in `shard`. Its rows must be those that the model held when it
    was exported, unless `check_weights=False`. `options` go to `shard`; `emulate` and `on_bad_id`
    default to what the exported model had. Like any pickle, the file must be one that you trust.
    """
    check_plan(plan)
    program, package = _open(path)
    records = _records(program, path)
    specs = {spec.path: spec for spec in plan.request.model.modules}
    for record in records.values():
        if record.spec.path not in specs:
            raise ModelError(
                f"{path} looks up module {record.spec.path!r}, and the plan has only {list(specs)}"
            )
        refuse_mismatch(specs[record.spec.path], record.spec, False)
    options = _as_exported(records.values(), plan) | options
    handles = {x.spec.path: _new_handle(program, x) for x in records.values()}
    loaded = LoadedExport(program, package)
    heads = _heads(records.values(), loaded.graph_module)
    model = stand_ins(specs.values(), partial(_collection, records, heads))
    vars(model)[ELSEWHERE] = loaded.graph_module
    loaded.tables = vars(loaded)[STAND_IN] = shard(model, plan, weights=weights, **options)
    vars(loaded.tables)[ELSEWHERE] = loaded.graph_module
    gate_calls(loaded, served := served_model(loaded))
    with served.owner.turn, torch.inference_mode():
        for record in records.values():
            module = loaded.tables.get_submodule(record.spec.path)
            assert isinstance(module, ShardedCollection)
            _check_outputs(module.engine, record)
            if check_weights:
                _check_rows(module, record, weights)
            handles[record.spec.path].copy_(module.traced.handle)
    return loaded


def _open(path: str | os.PathLike[str]) -> tuple[ExportedProgram, bytes | None]:
    # The file has the example inputs, and torch would warn that it must unpickle these freely.
    known = torch.serialization.get_safe_globals()
    inputs = [torchrec.KeyedJaggedTensor, torchrec.JaggedTensor, torchrec.KeyedTensor]
    unknown = [kind for kind in inputs if kind not in known]
    try:
        content = io.BytesIO(place_of(path).read_bytes())
    except OSError as error:
        raise ModelError(f"cannot open {path}: {error.strerror}") from None
    package = compiled_package(content, path)
    content.seek(0)
    try:
        with torch.serialization.safe_globals(unknown):
            return torch.export.load(content), package
    except Exception as error:  # torch has no one type for a file that it cannot read
        raise ModelError(f"{path} is not a program that torch.export can load: {error}") from error


def _records(program: ExportedProgram, path: object) -> dict[str, ExportRecord]:
    """The record of each sharded module in the program, by module path."""
    records: dict[str, ExportRecord] = {}
    for node in lookups_in(program.graph_module):
        fields = json.loads(str(node.args[RECORD]))
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format {fields['format_version']}, from a newer shardplan. "
                f"This one reads up to {FORMAT_VERSION}"
            )
        record = ExportRecord.model_validate(fields)
        if records.setdefault(record.spec.path, record).handle != record.handle:
            raise ModelError(f"{path} has modules of two plans: shard the whole model with one")
    if not records:
        raise ModelError(f"{path} has no sharded lookup: export the model that shard() returned")
    return records


def _as_exported(records: Iterable[ExportRecord], plan: Plan) -> dict[str, Any]:
    first, *_ = records
    return {
        "output": "sharded" if first.spreads else "gathered",
        "on_bad_id": "zero" if first.zero_bad_ids else "clamp" if first.clamp_bad_ids else "raise",
        "emulate": all(record.plan_id == plan.id and not record.on_cuda for record in records),
    }


def _heads(records: Iterable[ExportRecord], layers: nn.Module) -> dict[str, nn.Parameter]:
    """By label, the weight of each tie that the program's layers use, as an output head does."""
    heads: dict[str, nn.Parameter] = {}
    for record in records:
        for table in record.spec.tables:
            checksum = record.heads.get(label := record.ties.get(table.name, ""))
            for tensor in () if checksum is None else (*layers.parameters(), *layers.buffers()):
                shape = table.num_embeddings, table.embedding_dim
                if tensor.shape == shape and tensor_checksum(tensor) == checksum:
                    tensor.data = heads.setdefault(label, nn.Parameter(tensor.data, False)).data
    return heads


def _collection(
    records: dict[str, ExportRecord], tied: dict[str, nn.Parameter], spec: Module
) -> nn.Module:
    """A stand-in for a module as it was exported. `tied` has each tie's weight, by its label."""
    if (record := records.get(spec.path)) is None:
        return rows_only(spec)
    collection = collection_of(spec, record.table_order, record.need_indices)
    for name, label in record.ties.items():
        table = float_tables(collection)[name]
        table.weight = tied.setdefault(label, table.weight)
    return WithSteps(collection, record.steps) if record.steps else collection


def _check_outputs(engine: Engine, record: ExportRecord) -> None:
    if (forms_of(engine), spreads_of(engine)) == (record.forms, record.spreads):
        return
    exported, loaded = (
        sorted({form[-1] for form in json.loads(forms)})
        for forms in (record.forms, forms_of(engine))
    )
    cause = f"on {loaded}, not {exported}" if loaded != exported else "in another layout"
    raise ModelError(
        f"module {record.spec.path!r} was exported under plan {record.plan_id[:12]}, and plan "
        f"{engine.plan_id[:12]} gives its outputs {cause}. Use that plan, or export again"
    )


def _check_rows(module: ShardedCollection, record: ExportRecord, weights: Weights) -> None:
    where = "the state dict" if isinstance(weights, Mapping) else weights
    for subject, noun, sums, exported in (
        ("table", "rows", checksums(module.engine), record.checksums),
        ("state", "values", state_checksums(module.steps), record.state_checksums),
    ):
        for name, found in sums.items():
            if exported.get(name, found) != found:
                raise WeightsError(
                    f"{subject} {name!r} in {where} has other {noun} than the model had when it "
                    "was exported. If that is meant, pass check_weights=False"
                )


def _new_handle(program: ExportedProgram, record: ExportRecord) -> torch.Tensor:
    """A new constant by which the program's lookups find a module, for the caller to fill in."""
    names = [
        name
        for name, constant in program.constants.items()
        if isinstance(constant, torch.Tensor)
        and constant.shape == (1,)
        and constant.tolist() == [record.handle]
    ]
    if not names:
        raise ModelError(
            f"the program has lost its link to module {record.spec.path!r}: "
            "save what torch.export gives for the model that shard() returned"
        )
    program.constants.update(dict.fromkeys(names, handle := torch.tensor([0], device="cpu")))
    return handle
