"""Reads a module's steps, and their state, from what TorchRec puts in front of its lookup."""

from typing import Any

from torch import nn
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import ManagedCollisionCollection, MCHManagedCollisionModule

from shardplan import ModelError
from shardplan_torch._steps.processing import OwnProcessors, PositionWeights
from shardplan_torch._steps.step import State
from shardplan_torch._steps.steps import AnyStep, Steps, needs
from shardplan_torch._torchrec import internals
from shardplan_torch._torchrec.patches import patches
from shardplan_torch._torchrec.plain import PLAIN, plain_steps
from shardplan_torch._torchrec.stand_ins import WithSteps


def steps_of(path: str, module: Any) -> list[AnyStep]:
    """A module's steps, whether or not it is sharded. One that cannot be kept is an error."""
    if isinstance(getattr(module, "steps", None), Steps):
        return [*module.steps.all]
    if isinstance(module, PLAIN):
        return [*plain_steps(path, module)]
    if isinstance(module, WithSteps):
        return module.steps
    if (collisions := internals.collisions_of(module)) is not None:
        try:
            return _remaps(collisions)
        except ModelError as error:
            raise ModelError(f"module {path!r} cannot be sharded: {error}") from None
    if (processors := internals.processors_of(module)) is not None:
        return [processing_step(processors, internals.lookup_of(module).embedding_bag_configs())]
    return []


def state_of(path: str, module: Any) -> State:
    """What its steps need of a module's own tensors. They may be on any device."""
    if isinstance(bound := getattr(module, "steps", None), Steps):
        return bound.state
    collisions, processors = internals.collisions_of(module), internals.processors_of(module)
    holder = processors if collisions is None else internals.remaps_in(collisions)
    held = {} if holder is None else holder.state_dict()
    steps = steps_of(path, module)
    extras = (name for step in steps for name in step.extras() if name in held)
    return {name: held[name] for name in (*needs(steps), *extras)}


def _remaps(collisions: Any) -> list[AnyStep]:
    _refuse_other("its managed collision", collisions, ManagedCollisionCollection)
    modules, configs = internals.remaps_in(collisions), collisions.embedding_configs()
    if list(modules) != (names := [config.name for config in configs]):
        # TorchRec pairs them by their order in one process, and by their names when it shards.
        raise ModelError(
            f"its managed collision modules are {list(modules)}, but its tables are {names}. "
            "List both in the same order"
        )
    features = [name for config in configs for name in config.feature_names]
    if shared := [name for name in features if features.count(name) > 1]:
        raise ModelError(
            f"several tables read feature {shared[0]!r}, and TorchRec would give them all the rows "
            "of one. Give each table a feature of its own"
        )
    return [_remap(config, modules[config.name]) for config in configs]


def _remap(config: Any, module: nn.Module) -> AnyStep:
    what = f"the managed collision of table {config.name!r}"
    _refuse_other(what, module, MCHManagedCollisionModule, HashZchManagedCollisionModule)
    if fault := internals.remap_fault(module):
        raise ModelError(f"{what} {fault}, which is not supported")
    return internals.remap_step(config, module)


def _refuse_other(what: str, module: nn.Module, *kinds: type) -> None:
    if type(module) not in kinds:
        raise ModelError(
            f"{what} is a {type(module).__name__}, whose own behaviour would be lost. Use "
            f"TorchRec's own {' or '.join(kind.__name__ for kind in kinds)}"
        )
    for patch in patches(what, module):
        raise ModelError(patch)


def processing_step(processors: Any, configs: Any) -> AnyStep:
    features = tuple(dict.fromkeys(name for config in configs for name in config.feature_names))
    if _is_stock(processors, PositionWeightedModuleCollection):
        names = {key: f"position_weights.{key}" for key in processors.position_weights}
    elif isinstance(processors, nn.ModuleDict) and all(
        _is_stock(processor, PositionWeightedModule) for processor in processors.values()
    ):
        names = {key: f"{key}.position_weight" for key in processors}
    else:
        return OwnProcessors(features=features, processors=processors)
    state = processors.state_dict()
    tensors = {feature: (name, len(state[name])) for feature, name in names.items()}
    return PositionWeights(features=features, tensors=tensors)


def _is_stock(processor: nn.Module, kind: type) -> bool:
    return (
        type(processor) is kind
        and not any(patches("", processor))
        and not internals.reads_positions_from_weights(processor)
    )
