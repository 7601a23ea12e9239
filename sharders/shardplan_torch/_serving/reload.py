"""`reload`: switches a serving model to new weights, a new plan or other workers."""

from collections.abc import Iterable
from contextlib import suppress

from torch import nn

from shardplan import InvalidRequestError, ModelError, Plan, WeightsError
from shardplan_torch._arguments import check_plan
from shardplan_torch._serving.deployment import output_device, warn_of_cores
from shardplan_torch._serving.options import Options, check_source, checked_connect
from shardplan_torch._serving.served_model import ServedModel, served_model
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._store.opening import Weights, open_weights
from shardplan_torch._store.own_format import naming_tables
from shardplan_torch._torchrec.mismatch import refuse_mismatch


def reload(
    model: nn.Module,
    plan: Plan | None = None,
    weights: Weights | None = None,
    connect: Iterable[str] | None = None,
) -> None:
    """Switches a sharded model in place, while it serves. What is left out stays.

    Each lookup sees the old or the new, and none fails for it. After an error the old goes on
    serving. Until the switch both are loaded, but CPU shards that they have in common only once.
    `plan` must have the same tables, and leave the outputs' types and devices as they are.
    `weights` and `connect` are as in `shard`. The dense layers are not changed.
    """
    served = served_model(model)
    served.gate.refuse_own_thread("reload")
    with served.gate.switching:
        options = served.deployment.options
        if plan is None:
            plan = served.deployment.plan
        else:
            _check_plan(plan, served)
            warn_of_cores(plan)
        if connect is not None:
            options = options._replace(connect=checked_connect(connect), follow=True)
        if weights is None:
            source, same_rows = _own_rows(served, plan, options), True
        else:
            source, same_rows = _new_rows(served, plan, weights, options)
        try:
            served.switch(plan, source, options, same_rows)
        finally:
            if source is not served.deployment.follower.checkpoint:
                source.close()


def _check_plan(plan: Plan, served: ServedModel) -> None:
    check_plan(plan)
    current, emulate = served.deployment.plan, served.deployment.options.emulate
    old, new = ({m.path: m for m in each.request.model.modules} for each in (current, plan))
    if old.keys() != new.keys():
        raise ModelError(f"the plan has the modules {list(new)}, and the model has {list(old)}")
    for path, spec in new.items():
        refuse_mismatch(spec, old[path], True)
        before = f"{old[path].output_dtype} on {output_device(current, old[path], emulate)}"
        after = f"{spec.output_dtype} on {output_device(plan, spec, emulate)}"
        if before != after:
            raise ModelError(
                f"module {path!r} gives the layers after it {before}, and under this plan it would "
                f"give {after}. Plan again with its output_dtype and output_device as they were"
            )


def _own_rows(served: ServedModel, plan: Plan, options: Options) -> WeightSource:
    """The rows that it serves: from its folder if that still has them, or else from its shards."""
    old, follower = served.deployment, served.deployment.follower
    if follower.checkpoint is not None and not served.is_updated:
        with suppress(WeightsError):
            return _reopened(follower.checkpoint, served)
    pairs = zip(*(_tables(each) for each in (old.plan, plan)), strict=True)
    if retyped := [(name, was, now) for (name, was), (_, now) in pairs if was != now]:
        raise InvalidRequestError.at(
            "weights", "is needed, since table {!r} is {} and the plan has {}".format(*retyped[0])
        )
    if options.follow:
        problem = (
            "is needed, since a model that follows a folder must have that folder's rows, and "
            "these were changed by update_rows or are no longer in a folder"
        )
        raise InvalidRequestError.at("weights", problem)
    return ModuleWeights(dict(served.modules))


def _new_rows(
    served: ServedModel, plan: Plan, weights: Weights, options: Options
) -> tuple[WeightSource, bool]:
    """The source, and whether it has the rows that are being served."""
    with naming_tables(plan.disk_shards()):
        source = open_weights(weights, plan.request.model.modules)
        check_source(source, weights, options, plan)
    old = served.deployment.follower
    if not (isinstance(source, Checkpoint) and old.checkpoint) or served.is_updated:
        return source, False
    if (source.lineage, source.folder) != (old.checkpoint.lineage, old.checkpoint.folder):
        return source, False
    if source.version == old.version:
        return source, True
    if not served.follows or old.fault:
        return source, False
    source.close()
    served.follow()
    return _reopened(old.checkpoint, served), True


def _reopened(checkpoint: Checkpoint, served: ServedModel) -> Checkpoint:
    version = served.deployment.follower.version
    if (again := checkpoint.reopened(version.number)).version != version:
        again.close()
        raise WeightsError(f"{checkpoint.folder} has other rows at version {version.number} now")
    return again


def _tables(plan: Plan) -> list[tuple[str, str]]:
    tables = sorted((m.path, t.name, t.data_type) for m, t in plan.request.model.tables())
    return [(name, data_type) for _, name, data_type in tables]
