"""A copy of a model that runs with its tables in any types, and has none of them whole."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchrec import KeyedJaggedTensor

from shardplan import ModelError, WeightsError
from shardplan._schema import DataType, Model
from shardplan_torch._lookup.features import join
from shardplan_torch._modules.ties import dense_of, outside, ties_of
from shardplan_torch._precision.stand_in import LookedUpRows
from shardplan_torch._sources.source import Key, WeightSource
from shardplan_torch._sources.step_state import steps_from
from shardplan_torch._sources.training.keys import unwrapped
from shardplan_torch._steps.step import Feature, Features
from shardplan_torch._steps.steps import Steps
from shardplan_torch._torchrec.collections import table_weights
from shardplan_torch._torchrec.internals import collisions_of, processors_of, strides_of
from shardplan_torch._transfer import HOST


class Twin:
    """A copy of a model that runs with its tables in any types. Its rows, its modules' state and
    its dense layers come from `source`. A unit is a table, or tables that are tied."""

    def __init__(
        self, model: nn.Module, spec: Model, modules: Mapping[str, nn.Module], source: WeightSource
    ) -> None:
        ties = {key: tie for tie in ties_of(model, modules) for key in tie}
        weights: dict[Key, Any] = {(None, key): x for key, x in outside(model).items()}
        for path, module in modules.items():
            weights |= {(path, name): x for name, x in table_weights(path, module).items()}
        inside = {id(x): x for module in modules.values() for x in module.buffers()}
        swapped = inside | {id(x): x for x in model.parameters()}
        swapped |= _dense_layers(model, modules, source)
        units: dict[Key, list[int]] = {}
        self.rows: list[LookedUpRows] = []
        for index, (own, table) in enumerate(spec.tables()):
            tie = ties.get(key := (own.path, table.name), [key])
            if tie[0] not in units:
                self.rows.append(rows := LookedUpRows(source, own.path, table, weights[key]))
                swapped |= dict.fromkeys((id(weights[each]) for each in tie), rows.stand_in())
            units.setdefault(tie[0], []).append(index)
        #: Each unit's tables, by their index in `spec`.
        self.units = list(units.values())
        steps = steps_from(source, modules)
        for path, module in modules.items():
            if (processors := processors_of(module)) is not None:
                held = processors.state_dict(keep_vars=True)
                swapped |= {id(held[k]): _like(x, held[k]) for k, x in steps[path].state.items()}
        try:
            self._model = _copied(model, swapped).eval()
        except (TypeError, RuntimeError) as error:
            raise ModelError(f"the model is measured on a copy, but has none: {error}") from error
        for path in modules:
            if (collisions := collisions_of(self._model.get_submodule(path))) is not None:
                vars(collisions)["forward"] = partial(_remapped, steps[path])
        buffers = (x for x in self._model.buffers() if type(x) is Tensor and id(x) not in inside)
        self._buffers = [(x, x._version, x.clone()) for x in buffers]

    def __call__(self, batch: Sequence[Any], types: Mapping[int, DataType]) -> Any:
        """The outputs, with these units in these types and the others as floats."""
        for unit, rows in enumerate(self.rows):
            rows.data_type = types.get(unit, DataType.FP32)
        # Each call starts alike, even if the model draws random numbers, or changes its buffers or
        # its arguments.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for buffer, version, first in self._buffers:
                if buffer._version != version:
                    buffer.resize_(first.shape).copy_(first)
            return self._model(*_copied(batch, {}))


class _Detaching(TorchFunctionMode):
    """Detaches tensors while a model is copied. torch cannot copy a tensor that has a history, such
    as one kept from a training step."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _copied(value: Any, swapped: dict[int, Any]) -> Any:
    with _Detaching():
        return deepcopy(value, swapped)


def _dense_layers(
    model: nn.Module, modules: Mapping[str, nn.Module], source: WeightSource
) -> dict[int, Tensor]:
    """The source's dense tensors, by the identity of the model's own. A source of only tables
    leaves the model its layers."""
    saved = {unwrapped(key): tensor for key, tensor in source.dense().items()}
    own, loaded = dense_of(model, modules), dict[int, Tensor]()
    for key, tensor in own.items():
        if (found := saved.get(unwrapped(key))) and found.shape == tensor.shape:
            loaded[id(tensor)] = _like(found.whole(), tensor)
    for key, tensor in own.items():
        if id(tensor) not in loaded and (saved or tensor.is_meta):
            raise WeightsError(
                f"the weights have no {key!r} of shape {list(tensor.shape)}. Drift is measured on "
                "the whole trained model, so give a checkpoint with its dense layers"
            )
    return loaded


def _like(values: Tensor, own: Tensor) -> Tensor:
    return values.to(HOST if own.is_meta else own.device, own.dtype)


def _remapped(steps: Steps, batch: KeyedJaggedTensor, *_: Any, **__: Any) -> KeyedJaggedTensor:
    """Managed collision as it is served, which TorchRec's own on the meta device cannot do."""
    features = Features((key, Feature.of(part)) for key, part in batch.to_dict().items())
    steps(features, True)
    joined = join([features[key] for key in batch.keys()])  # noqa: SIM118
    ids, lengths, *weights = (tensor.to(batch.device()) for tensor in joined)
    return KeyedJaggedTensor(
        batch.keys(),
        ids,
        weights[0] if weights else None,
        lengths,
        stride_per_key_per_rank=strides_of(batch),
        inverse_indices=batch.inverse_indices_or_none(),
    )
