"""Tied weights: tables that were one tensor in the source model, so that an update changes all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, cast
from weakref import ref

from torch import Tensor, nn, strided

from shardplan_torch._sources.source import Key, Ties
from shardplan_torch._torchrec.collections import is_sharded, outermost, table_weights
from shardplan_torch._torchrec.plain import PLAIN

#: A loaded export has its tables in a stand-in for the model, which it keeps under the first name.
#: The stand-in has the module with the dense layers under the second.
STAND_IN, ELSEWHERE = "_shardplan_stand_in", "_shardplan_dense_layers"


class Tie(NamedTuple):
    """Everything that shared one tensor: sharded tables, and what other layers still use of it."""

    tables: list[tuple[ref[Any], str]]  # weakly, since each of these modules holds the tie
    tensors: list[Tensor]

    @property
    def label(self) -> str:
        """A name for it that a saved export can hold."""
        return min(f"{module.spec.path}:{name}" for held, name in self.tables if (module := held()))


def keep_ties(
    model: nn.Module, sources: Mapping[str, nn.Module], sharded: Mapping[str, Any]
) -> None:
    """Gives the sharded modules the ties of the collections that they are about to replace."""
    ties: dict[object, Tie] = defaultdict(lambda: Tie([], []))
    for layer in model.modules():  # an earlier `shard` may have left ties to these collections
        for tie in layer.ties.values() if is_sharded(layer) else ():  # type: ignore[operator]
            ties.update({_identity(tensor): tie for tensor in tie.tensors})
    replaced = {inner for source in sources.values() for inner in source.modules()}
    kept: dict[int, list[Tensor]] = defaultdict(list)
    for layer in set(with_dense_layers(model).modules()) - replaced:
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            kept[_identity(tensor)[0]].append(tensor)
    for path, module in sharded.items():
        weights = table_weights(path, sources[path])
        for table in module.spec.tables:
            weight = weights[table.name]
            tie = ties[identity := _identity(weight)]
            tie.tables.append((ref(module), table.name))
            # A view, such as a transpose, follows the weight itself.
            users = kept[identity[0]] if weight.is_floating_point() else []
            tie.tensors[:] = {user if _identity(user) == identity else weight for user in users}
    for tie in ties.values():
        for reference, name in tie.tables if len(tie.tables) + len(tie.tensors) > 1 else ():
            if (holder := reference()) is not None:
                holder.ties[name] = tie


def ties_of(model: nn.Module, modules: Mapping[str, Any]) -> Ties:
    """Which of these modules' tables, and of the other layers' keys, are one tensor."""
    groups: dict[object, list[Key]] = defaultdict(list)
    aliases: dict[object, object] = {}
    for path, module in modules.items():
        if not is_sharded(module):
            for name, weight in table_weights(path, module).items():
                groups[_identity(weight)].append((path, name))
            continue
        for name, tie in module.ties.items():
            groups[id(tie)].append((path, name))
            aliases |= {_identity(tensor): id(tie) for tensor in tie.tensors}
    for key, value in outside(model, modules.values()).items():
        identity = _identity(value) if isinstance(value, Tensor) else key
        groups[aliases.get(identity, identity)].append((None, key))
    return [group for group in groups.values() if len(group) > 1]


def dense_of(model: nn.Module, modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """The dense layers beside these modules. A collection that is left out is none, and neither is
    a table's own tensor."""
    collections = (module for module in outermost(model).values() if not isinstance(module, PLAIN))
    tables = (tie for tie in ties_of(model, modules) if tie[0][0] is not None)
    tied = {key for tie in tables for module, key in tie if module is None}
    return {
        key: value
        for key, value in outside(model, [*modules.values(), *collections]).items()
        if isinstance(value, Tensor) and key not in tied and not nn.parameter.is_lazy(value)
        if value.layout == strided and not value.is_quantized
    }


def with_tables(model: nn.Module) -> nn.Module:
    return cast(nn.Module, vars(model).get(STAND_IN, model))


def with_dense_layers(model: nn.Module) -> nn.Module:
    return cast(nn.Module, vars(with_tables(model)).get(ELSEWHERE, model))


def outside(model: nn.Module, modules: Iterable[nn.Module] = ()) -> dict[str, Any]:
    """The model's state dict, without these modules and without those that are sharded."""
    model = with_dense_layers(model)
    own, named = set(modules), model.named_modules(remove_duplicate=False)
    inside = {path for path, module in named if module in own or is_sharded(module)}
    return {
        key: value
        for key, value in ({} if "" in inside else model.state_dict(keep_vars=True)).items()
        if inside.isdisjoint(accumulate(key.split("."), "{}.{}".format))
    }


def storage_of(tensor: Tensor) -> object:
    return _identity(tensor)[0]


def _identity(weight: Tensor) -> tuple[Any, ...]:
    """A key that is equal for tied weights: the storage, and then the place in it."""
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != strided:
        return (id(weight),)  # such as a lazy layer's parameter, which has no storage yet
    # Unlike an address, the storage's identity also tells tensors on the meta device apart.
    return weight.untyped_storage()._cdata, weight.storage_offset(), weight.shape, weight.stride()
