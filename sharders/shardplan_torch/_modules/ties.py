"""Tied weights: tables that were one tensor in the source model, so that an update changes all."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, cast
from weakref import ref

from torch import Tensor, nn

from shardplan._schema import Table
from shardplan_torch._torchrec.collections import table_weights


class Tie(NamedTuple):
    """Everything that shared one tensor: sharded tables, and other layers' parameters."""

    tables: list[tuple[ref[Any], Table]]  # weakly, since each of these modules holds the tie
    parameters: list[nn.Parameter]

    @property
    def label(self) -> str:
        """A name for it that a saved export can hold."""
        return min(f"{module.spec.path}:{t.name}" for held, t in self.tables if (module := held()))


def keep_ties(
    model: nn.Module, sources: Mapping[str, nn.Module], sharded: Mapping[str, Any]
) -> None:
    """Gives the sharded modules the ties of the collections that they are about to replace."""
    ties: dict[object, Tie] = defaultdict(lambda: Tie([], []))
    weights = {path: table_weights(source) for path, source in sources.items()}
    for path, module in sharded.items():
        for table in module.spec.tables:
            ties[_identity(weights[path][table.name])].tables.append((ref(module), table))
    replaced = {inner for source in sources.values() for inner in source.modules()}
    for layer in model.modules():
        for parameter in () if layer in replaced else layer.parameters(recurse=False):
            if tie := ties.get(_identity(parameter)):
                tie.parameters.append(parameter)
    for tie in ties.values():
        for reference, table in tie.tables if len(tie.tables) + len(tie.parameters) > 1 else ():
            cast(Any, reference()).ties[table.name] = tie


def _identity(weight: Tensor) -> object:
    if type(weight) not in (Tensor, nn.Parameter) or weight.is_sparse:
        return id(weight)  # such as a lazy layer's parameter, which has no storage yet
    # Unlike an address, the storage's identity also tells tensors on the meta device apart.
    return weight.untyped_storage()._cdata, weight.storage_offset(), weight.shape, weight.stride()
