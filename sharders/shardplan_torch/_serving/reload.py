"""`reload`: switches a serving model to new weights, a new plan or other workers."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from torch import nn

from shardplan import InvalidRequestError, ModelError, Plan, WeightsError
from shardplan_torch._arguments import check_plan, checked_number
from shardplan_torch._serving.options import Options, check_source, checked_connect
from shardplan_torch._serving.served_model import ServedModel, in_turn, served_model
from shardplan_torch._serving.snapshot import Snapshot, output_device, warn_of_cores
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.folder_weights import FolderWeights, reopened
from shardplan_torch._store.opening import Weights, naming_tables, open_weights
from shardplan_torch._torchrec.mismatch import refuse_mismatch


def reload(
    model: nn.Module,
    plan: Plan | None = None,
    weights: Weights | None = None,
    connect: Iterable[str] | None = None,
    *,
    version: int | None = None,
) -> None:
    """Switches a sharded model in place, while it serves. What is left out stays.

    Each call sees the old or the new, and none fails for it. After an error the old goes on
    serving. Until the switch both are loaded, but CPU shards that they have in common only once.
    `plan` must have the same tables, if with more or fewer rows, and leave the outputs' types and
    devices as they are. `weights`, `connect` and `version` are as in `shard`. Dense layers switch
    too if they are those of the version that it serves. Any others are left alone.
    """
    served = served_model(model)
    work = partial(_reload, served, plan, weights, connect, checked_number(version, "version"))
    in_turn([served], "reload", work)


def _reload(
    served: ServedModel,
    plan: Plan | None,
    weights: Weights | None,
    connect: Iterable[str] | None,
    version: int | None,
) -> None:
    old, options = served.snapshot, served.snapshot.options
    if plan is None:
        plan = old.plan
    else:
        _check_plan(plan, old)
        warn_of_cores(plan)
    if connect is not None:
        options = options._replace(connect=checked_connect(connect), follow=options.follow or True)
    if version is not None and weights is None:
        if old.bookmark is None:
            raise InvalidRequestError.at(
                "weights", "is needed for version: the model serves no folder"
            )
        weights = old.bookmark.path
    if weights is None:
        served.switch(plan, _own_rows(served, plan, options), options, same_rows=True)
        return
    options = options._replace(is_pinned=version is not None)
    with naming_tables(plan.disk_shards()):
        source = open_weights(weights, plan.request.model.modules, version)
        check_source(source, weights, options, plan)
    if isinstance(source, FolderWeights) and old.bookmark and not served.is_updated:
        is_ahead = source.last_in_common(old.bookmark.history()) == old.replica.version.number
        if (
            is_ahead
            and old.options.follows
            and options.follows
            and source.path == old.bookmark.path
        ):
            served.follow()  # which may spare loading the shards that stay
            if (now := served.snapshot.bookmark) and now.version > source.version:
                source = reopened(now)
        if source.version == served.snapshot.replica.version:
            served.switch(plan, source, options, same_rows=True)
            return
    served.switch(plan, source, options, same_rows=False)


def _check_plan(plan: Plan, snapshot: Snapshot) -> None:
    check_plan(plan)
    current, emulate = snapshot.plan, snapshot.options.emulate
    old, new = ({m.path: m for m in each.request.model.modules} for each in (current, plan))
    if old.keys() != new.keys():
        raise ModelError(f"the plan has the modules {list(new)}, and the model has {list(old)}")
    for path, spec in new.items():
        refuse_mismatch(spec, old[path], is_float=True, any_rows=True)
        before = f"{old[path].output_dtype} on {output_device(current, old[path], emulate)}"
        after = f"{spec.output_dtype} on {output_device(plan, spec, emulate)}"
        if before != after:
            raise ModelError(
                f"module {path!r} gives the layers after it {before}, and under this plan it would "
                f"give {after}. Plan again with its output_dtype and output_device as they were"
            )


def _own_rows(served: ServedModel, plan: Plan, options: Options) -> WeightSource:
    """The rows that it serves: from its folder if that still has them, or else from its shards."""
    old = served.snapshot
    _refuse_other(old.plan, plan, "num_embeddings", "has {:,} rows and the plan has {:,}")
    if old.bookmark is not None and not served.is_updated:
        with suppress(WeightsError):
            return reopened(old.bookmark)
    if served.damage:
        raise WeightsError(served.damage)
    _refuse_other(old.plan, plan, "data_type", "is {} and the plan has {}")
    if options.follow and (served.is_updated or old.bookmark is None):
        problem = (
            "is needed, since a model that follows a folder must have that folder's rows, and "
            "these were changed by update_rows or are in no folder"
        )
        raise InvalidRequestError.at("weights", problem)
    return ModuleWeights(dict(served.modules))


def _refuse_other(old: Plan, new: Plan, field: str, form: str) -> None:
    before = {(m.path, t.name): getattr(t, field) for m, t in old.request.model.tables()}
    for module, table in new.request.model.tables():
        if (was := before[module.path, table.name]) != (now := getattr(table, field)):
            problem = f"is needed, since table {table.name!r} {form.format(was, now)}"
            raise InvalidRequestError.at("weights", problem)
