"""A loaded export, whose batches are checked against the one that it was traced with."""

import json
import re
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from shardplan import BatchError, ModelError
from shardplan_torch._export.compiled import CompiledGraph
from shardplan_torch._modules.collections import lengths_of
from shardplan_torch._modules.custom_op import lookups_in
from shardplan_torch._torchrec.internals import leaves_of, strides_of


class LoadedExport(nn.Module):
    """A loaded export as a module. Its sharded modules are its children, for `update_rows`."""

    tables: nn.Module

    def __init__(self, program: ExportedProgram, package: bytes | None) -> None:
        super().__init__()
        for lookup in lookups_in(program.graph_module):
            _allow_batches_of_one(program, lookup)
        self.graph_module = program.module()
        self._traced, self._specs = _traced_batches(program), program.call_spec
        self._compiled = package and CompiledGraph(package, program, self.graph_module)
        args, kwargs = pytree.tree_unflatten(_inputs(program), self._specs.in_spec)
        #: For each argument, None for a tensor, and a batch's form. Most programs take nothing
        #: else.
        is_simple = not kwargs and all(isinstance(x, torch.Tensor) or _is_batch(x) for x in args)
        self._forms = [_form_of(x) if _is_batch(x) else None for x in args] if is_simple else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if not self._compiled:
                args, kwargs = self._all_as_traced(args, kwargs)
                return self.graph_module(*args, **kwargs)
            made = self._compiled(self._leaves(args, kwargs))
            spec = self._specs.out_spec
            return made[0] if spec.is_leaf() else pytree.tree_unflatten(made, spec)
        except AssertionError as error:
            if not str(error).startswith("Guard failed"):
                raise
            raise BatchError(
                f"the inputs have sizes that the export does not take ({error}). "
                "A size that varies must be named in its dynamic_shapes"
            ) from None

    def train(self, mode: bool = True) -> "LoadedExport":
        """Does nothing. An export keeps the mode that it was traced in, and torch refuses even
        `eval()`."""
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        tensors = (*self.graph_module.parameters(), *self.graph_module.buffers())
        probes = (x.new_empty(0) for x in tensors if self._compiled)
        if any((x.dtype, x.device) != ((y := fn(x)).dtype, y.device) for x in probes):
            raise ModelError(
                "a compiled program cannot be cast or moved. Do that before the export"
            )
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _leaves(self, args: Any, kwargs: Any) -> list[Any]:
        """The leaves of the arguments, found without pytree where possible, since that takes as
        long as a small model."""
        if (
            self._forms
            and not kwargs
            and self._forms == [_form_of(x) if _is_batch(x) else None for x in args]
        ):
            return [leaf for x in args for leaf in (leaves_of(x) if _is_batch(x) else [x])]
        names = self._specs.in_spec.child(1).context
        kwargs = {name: kwargs[name] for name in names if name in kwargs} | kwargs
        leaves, spec = pytree.tree_flatten(self._all_as_traced(args, kwargs))
        if spec != self._specs.in_spec:
            raise BatchError(f"the program takes {self._specs.in_spec}, and was given {spec}")
        return leaves

    def _all_as_traced(self, args: Any, kwargs: Any) -> Any:
        return pytree.tree_map_with_path(self._as_traced, (args, kwargs), is_leaf=_is_batch)

    def _as_traced(self, where: Any, given: Any) -> Any:
        """A batch with exactly the traced one's fields: torch would refuse any more or fewer."""
        traced = self._traced.get(pytree.keystr(where))
        if traced is None:
            return given
        if not _is_batch(given):
            raise BatchError(f"a batch is a KeyedJaggedTensor, not a {type(given).__name__}")
        keys = list(traced.keys())
        if list(given.keys()) != keys:
            raise BatchError(
                f"an export fixes the order of keys: this one takes {keys}, and the batch "
                f"has {given.keys()}. KeyedJaggedTensor.permute() reorders them"
            )
        strides, inverse = strides_of(given), given.inverse_indices_or_none()
        for field, found, exported in (
            ("a stride per key", strides, strides_of(traced)),
            ("inverse_indices", inverse, traced.inverse_indices_or_none()),
        ):
            if (found is None) != (exported is None):
                has = "was exported with" if found is None else "cannot take a batch with"
                raise BatchError(f"the program {has} {field}: its example batch decides that")
        if inverse is not None and list(inverse[0]) != keys:
            raise BatchError(
                f"an export takes inverse_indices for its keys {keys}, in that order, and the "
                f"batch has them for {inverse[0]}"
            )
        has_weights = traced.weights_or_none() is not None
        if has_weights and given.weights_or_none() is None:
            raise BatchError("the program was exported with weights, and the batch has none")
        lengths, offsets = lengths_of(given), given.offsets_or_none()
        if traced.offsets_or_none() is None:
            offsets = None
        elif offsets is None:
            offsets = nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
        return KeyedJaggedTensor(
            keys=keys,
            values=given.values(),
            weights=given.weights() if has_weights else None,
            lengths=None if traced.lengths_or_none() is None else lengths,
            offsets=offsets,
            stride_per_key_per_rank=strides,
            inverse_indices=inverse,
        )


def _allow_batches_of_one(program: ExportedProgram, lookup: Any) -> None:
    """Lets the program take a batch of one sample. torch traces a dynamic size as 2 or more, and
    then lets 1 pass too. A batch size is a quotient, which it does not treat so: lift the bound
    that the lookup was traced with."""
    keys, lengths = lookup.args[1], lookup.args[3].meta["val"].numel()
    if not isinstance(lengths, torch.SymInt):
        return
    least, size = 2 * len(json.loads(keys)), lengths.node.expr
    for index, leaf in enumerate(_inputs(program)):
        given = leaf.shape[0] if isinstance(leaf, torch.Tensor) and leaf.dim() == 1 else None
        if not isinstance(given, torch.SymInt) or size - given.node.expr not in (0, -1):
            continue  # neither the lookup's lengths, nor the offsets that they came from
        bounds = program.range_constraints.get(given.node.expr)
        if bounds is not None and size.subs(given.node.expr, bounds.lower) == least:
            program.range_constraints[given.node.expr] = type(bounds)(2, bounds.upper)
        source = rf"(_lengths|_offsets|flat_args'\]\[{index}\])\.size\(\)\[0\]"
        guard = re.compile(rf"{source}\)? >= {least}$")
        program._guards_code = [code for code in program._guards_code if not guard.search(code)]


def _form_of(batch: KeyedJaggedTensor) -> object:
    """A batch's form: its keys, which fields it has, and the keys of its inverse indices."""
    inverse = batch.inverse_indices_or_none()
    return batch.keys(), [x is None for x in leaves_of(batch)], inverse and inverse[0]


def _is_batch(value: object) -> bool:
    return isinstance(value, KeyedJaggedTensor)


def _inputs(program: ExportedProgram) -> list[Any]:
    """The leaves of the example inputs, with fake tensors for the real ones."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    return [nodes[s.arg.name].meta.get("val") for s in specs if s.kind == InputKind.USER_INPUT]


def _traced_batches(program: ExportedProgram) -> dict[str, KeyedJaggedTensor]:
    """Each batch among the example inputs, by its path in them."""
    inputs = pytree.tree_unflatten(_inputs(program), program.call_spec.in_spec)
    placed, _ = pytree.tree_flatten_with_path(inputs, is_leaf=_is_batch)
    return {pytree.keystr(where): value for where, value in placed if _is_batch(value)}
