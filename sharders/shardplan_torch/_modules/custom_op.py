"""A module's whole lookup as one custom op, which runs the eager code.

The op finds its module by a number that comes in as a tensor. So the graph holds no weights and
names no instance: it sees `update_rows`, and serves every model of the same form.
"""

import json
import secrets
from functools import lru_cache
from threading import local
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from shardplan import ModelError
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.features import RawBatch
from shardplan_torch._lookup.results import LookupResult
from shardplan_torch._modules.export_record import record_of
from shardplan_torch._modules.flat_outputs import (
    SAMPLES,
    FlatOutputs,
    TensorForm,
    flatten,
    forms_of,
)
from shardplan_torch._modules.ties import Tie


class HasEngine(Protocol):
    """A sharded module, as the op sees it. The op reads `engine` anew in each call."""

    traced: "TracedLookup"
    ties: dict[str, Tie]

    @property
    def engine(self) -> Engine: ...

    def run(self, batch: RawBatch, remapped: bool) -> tuple[LookupResult, list[Tensor]]: ...


_modules: WeakValueDictionary[int, HasEngine] = WeakValueDictionary()


class TracedLookup:
    """What a module's `forward` does while it is traced. It holds only constants and the handle."""

    def __init__(self, module: HasEngine) -> None:
        # Random, so that a handle saved by another process never finds some model of this one.
        self.number = secrets.randbits(63)
        _modules[self.number] = module
        self.handle = torch.tensor([self.number], device="cpu")
        self.forms = forms_of(module.engine)
        self._variable_forms = forms_of(module.engine, variable=True)
        self._outputs = FlatOutputs(module.engine)

    def __call__(
        self, module: HasEngine, batch: RawBatch, remapped: bool
    ) -> tuple[Any, list[Tensor]]:
        keys, values, lengths, weights, strides, inverse_keys, inverse = batch
        variable = strides is not None
        record = _record(module, self.number) if torch.compiler.is_exporting() else ""
        tensors = _LOOKUP(
            self.handle,
            _encode(list(keys)),
            values,
            lengths,
            None if weights is None else weights.detach(),
            self._variable_forms if variable else self.forms,
            record,
            strides,
            _encode(list(inverse_keys)),
            inverse,
            remapped,
        )
        count = len(tensors) - len(_remapped_types(lengths, weights) if remapped else [])
        return self._outputs.unflatten(tensors[:count], variable), tensors[count:]


def _remapped_types(lengths: Tensor, weights: Tensor | None) -> list[torch.dtype]:
    """The types of the remapped ids, their lengths and their weights, which follow a lookup's
    outputs."""
    return [torch.int64, _index_type(lengths), *([] if weights is None else [torch.float32])]


def _index_type(given: Tensor) -> torch.dtype:
    return torch.int32 if given.dtype == torch.int32 else torch.int64


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode(keys: list[str]) -> str:
    return json.dumps(keys)


@lru_cache(64)
def _decode(keys: str) -> tuple[str, ...]:
    return tuple(json.loads(keys))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _record(module: HasEngine, handle: int) -> str:
    return record_of(module.engine, module.ties, handle).model_dump_json()


# Not `torch.library.custom_op`, whose wrappers take longer than a small lookup. The lookup reads
# the ids on the host, which a CUDA graph could not replay.
torch.library.define(
    "shardplan::lookup",
    "(Tensor handle, str keys, Tensor values, Tensor lengths, Tensor? weights, str forms,"
    " str record, Tensor? strides=None, str inverse_keys='[]', Tensor? inverse=None,"
    " bool remapped=False) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)
_LOOKUP = torch.ops.shardplan.lookup.default
#: The place of `record` among its arguments.
RECORD = 6
#: Its `error` is the last that a lookup raised in this thread. AOTInductor's code loses it.
failed = local()


# Where a graph breaks at the op, it runs eagerly, and torch.compile would trace into the engine.
@torch.library.impl("shardplan::lookup", "default")
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _lookup(
    handle: Tensor,
    keys: str,
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    forms: str,
    record: str,
    strides: Tensor | None = None,
    inverse_keys: str = "[]",
    inverse: Tensor | None = None,
    remapped: bool = False,
) -> list[Tensor]:
    """The op: one module's lookup, as a flat list of tensors. `forms` is for tracing, and `record`
    for `load_exported`."""
    module = _modules.get(number := int(handle))
    if module is None:
        raise ModelError(
            "this program looks up tables that are not in this process. "
            "Open it with load_exported(path, plan, weights)"
        )
    batch = RawBatch(
        _decode(keys), values, lengths, weights, strides, _decode(inverse_keys), inverse
    )
    try:
        result, features = module.run(batch, remapped)
    except BaseException as error:
        if hasattr(failed, "error"):
            failed.error = error
        raise
    if module.traced.number != number:
        raise ModelError(
            "this program was traced before a reload, whose plan cuts the sharded outputs in "
            "another way. Export it again, or if it is compiled, call it again"
        )
    if module.engine.one_call and result.values and not (result.lengths or features):
        return [*result.values]  # bags, in a new tensor
    return _unshared(flatten(result, strides is not None) + features)


def lookups_in(graph: fx.GraphModule) -> list[fx.Node]:
    """The op's nodes, including those in the subgraphs of `no_grad` and `cond`."""
    modules = [module for module in graph.modules() if isinstance(module, fx.GraphModule)]
    return [node for module in modules for node in module.graph.nodes if node.target is _LOOKUP]


def _unshared(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors, with no storage shared. An op's results may not share a storage, and a lookup's
    may be parts of one answer. No two of those overlap, so each is given a storage of its own over
    the same memory."""
    # Inductor takes every result to be contiguous, and aligned to 16 bytes.
    return [
        from_dlpack(to_dlpack(tensor))
        if tensor.is_contiguous() and tensor.numel() and not tensor.data_ptr() % 16
        else tensor.clone(memory_format=torch.contiguous_format)
        for tensor in tensors
    ]


@torch.library.register_fake("shardplan::lookup")  # type: ignore[untyped-decorator]
def _(
    handle: Tensor,
    keys: str,
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    forms: str,
    record: str,
    strides: Tensor | None = None,
    inverse_keys: str = "[]",
    inverse: Tensor | None = None,
    remapped: bool = False,
) -> list[Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    sizes: dict[int, Any] = {}
    if inverse is not None:
        sizes[SAMPLES] = inverse.shape[-1]
    elif strides is None:
        key_count = max(len(_decode(keys)), 1)
        if record:
            # torch would assume in many ways that the quotient is 2 or more. Told so here, it
            # keeps only this one bound, which `load_exported` lifts.
            guard_or_false(lengths.numel() >= 2 * key_count)
        sizes[SAMPLES] = lengths.numel() // key_count
    inputs = {"values": values, "lengths": lengths}
    tensors = []
    for form in map(TensorForm._make, json.loads(forms)):
        if form.shape[0] < 0 and form.shape[0] not in sizes:
            sizes[form.shape[0]] = new_size()
        dtype = (
            _index_type(inputs[form.dtype]) if form.dtype in inputs else getattr(torch, form.dtype)
        )
        shape = [sizes.get(size, size) for size in form.shape]
        tensors.append(torch.empty(shape, dtype=dtype, device=form.device))
    if remapped:
        ids, bags = new_size(), new_size()
        for size, dtype in zip([ids, bags, ids], _remapped_types(lengths, weights), strict=False):
            tensors.append(torch.empty(size, dtype=dtype, device="cpu"))
    return tensors
