"""The names, signatures, flags and routes that a program can rely on, as plain data.

`python -m tests.release.surface` prints them, to be kept with a release.
"""

import inspect
import json
import typing
from pathlib import Path

import pytest
import torch
import typer

import shardplan
import shardplan_torch
from shardplan_api._cli import app
from tests.support.builders import Table, collection, plan_for, table_wise

KEPT = Path(__file__).with_name("88369fe")
PACKAGES = {"shardplan": shardplan, "shardplan_torch": shardplan_torch}
# Of a sharded module, only these are promised: TorchRec's own methods.
MODULE_MEMBERS = {
    *("forward", "device", "output_dtype", "embedding_bag_configs", "is_weighted"),
    *("embedding_configs", "embedding_dim", "embedding_names_by_table", "need_indices"),
}


def python_surface():
    """Each name's parameters as `[name, kind, default]`, or None if it is not a function."""
    found = {}
    for package in PACKAGES.values():
        for name in package.__all__:
            found[f"{package.__name__}.{name}"] = _parameters(getattr(package, name))
    for label, value in _values().items():
        for name in _members(value):
            member = getattr(value if isinstance(value, type) else type(value), name, None)
            found[f"{label}: {name}"] = _parameters(member) if inspect.isroutine(member) else None
    return found


def command_surface():
    """Each command's arguments, in order, and its options by each of their spellings."""
    root = typer.main.get_command(app)
    found = {}
    for name, command in {"": root, **root.commands}.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            keys = [arguments.index(parameter)] if parameter in arguments else parameter.opts
            for key in keys:
                found[f"shardplan {name} {key}"] = {
                    "required": parameter.required,
                    "nargs": parameter.nargs,
                    "is_flag": getattr(parameter, "is_flag", False),
                    "envvar": parameter.envvar,
                    # This one counts the machine's cores.
                    "default": None if key == "--workers" else parameter.default,
                }
        found[f"shardplan {name}"] = None
    return found


def _parameters(function):
    if isinstance(function, type) and not inspect.isfunction(function.__init__):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _spelt(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _spelt(default):
    return json.dumps(default, default=lambda _: "an object")


def _members(value):
    kind = value if isinstance(value, type) else type(value)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shardplan")]
    names = {name for owner in [*ours, value] for name in getattr(owner, "__dict__", ())}
    names -= {"model_config", "model_post_init"}  # pydantic's own
    if isinstance(value, torch.nn.Module):
        names &= MODULE_MEMBERS
    return sorted(name for name in names if not name.startswith("_"))


def _values():
    """One of each exported class, and of each class that the public names give out."""
    before, plan = (shardplan.Plan.load(KEPT / name) for name in ("plan.json", "replan.json"))
    request, changes = plan.request, shardplan.diff(before, plan)
    module, group = request.model.modules[0], request.topology.device_groups[0]
    placement = next(iter(plan.placements().values()))
    tiny = {"device_groups": [{"name": "host", "compute_device": "cpu", "memory": "1KiB"}]}
    source = collection([Table("a")])
    local = plan_for(source, {"a": table_wise(0)})
    with pytest.raises(shardplan.NoPlanError) as refused:
        shardplan.make_plan(shardplan.Request(model=local.request.model, topology=tiny))
    invalid = shardplan.InvalidRequestError.at("path", "message")
    mesh = shardplan_torch.Mesh(local, "host")
    sharded = shardplan_torch.mark_sharding(torch.ones(4), mesh, (0,))
    sequences = collection([Table("a")], pooled=False)
    workers = typing.get_type_hints(shardplan_torch.workers)["return"]
    return {
        "client": shardplan.Client("http://127.0.0.1:8000"),
        "request": request,
        "request.model": request.model,
        "a module": module,
        "an output device": module.output_device,
        "a table": module.tables[0],
        "a constraint": next(iter(request.constraints.values())),
        "a rule": request.rules()[0],
        "request.previous": request.previous,
        "topology": request.topology,
        "a device group": group,
        "hardware": group.hardware,
        "a link": group.hardware.host_link,
        "plan": plan,
        "a group of shards": plan.groups[0],
        "a shard": plan.groups[0].shards[0],
        "an output": plan.outputs[0],
        "a rank": plan.ranks[0],
        "plan.preferences": plan.preferences,
        "plan.replan": plan.replan,
        "a placement": placement,
        "a placed shard": placement.shards[0],
        "diff": changes,
        "a changed table": changes.tables[0],
        "InvalidRequestError": invalid,
        "a problem": invalid.problems[0],
        "NoPlanError": refused.value,
        "a refusal": refused.value.refusal,
        "a remedy": refused.value.remedies[0],
        "a remedy's change": refused.value.remedies[0].patch[0],
        "ServiceError": shardplan.ServiceError("message"),
        "mesh": mesh,
        "sharded": sharded,
        "a tile": sharded.tiles[0],
        "sharded bags": shardplan_torch.shard(source, local),
        "sharded sequences": shardplan_torch.shard(
            sequences, plan_for(sequences, {"a": table_wise(0)})
        ),
        "workers": workers,
        "a worker's status": typing.get_args(typing.get_type_hints(workers.status)["return"])[0],
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in python_surface().items()]
    lines += [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in command_surface().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
