"""What tells a plan from the others in a list: its model, its topology and its throughput."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardplan import Plan
from shardplan._pictures.words import counted, printable, short
from shardplan._schema import DeviceGroup, Model, format_bytes

#: How the words of every description start. Those of earlier versions start otherwise.
FIRST_WORD = "model"
_NAMED_MODULES, _NAMED_TABLES = 2, 3


@dataclass(frozen=True)
class Description:
    """The fields that the list of plans shows for one plan, and the words that a search finds."""

    plan_id: str
    fields: dict[str, Any]
    #: As `searchable` spells them.
    words: str

    @classmethod
    def of(cls, plan: Plan, topologies: Mapping[str, object], known_as: str | None = None) -> Self:
        """A topology gets the name that it is `known_as`, or that it has among `topologies`."""
        model, topology = plan.request.model, plan.request.topology
        tables = sorted((t for _, t in model.tables()), key=lambda t: -t.num_embeddings)
        weights = format_bytes(sum(rank.weight_bytes for rank in plan.ranks))
        size = [counted(len(tables), "table"), weights, f"batch {plan.request.batch_size:,}"]
        names = [printable(name) for name, named in topologies.items() if named == topology]
        names = [known_as, *names] if known_as else names
        paths = [short(module.path) for module in model.modules if module.path]
        groups = [_devices(group) for group in topology.device_groups]
        fields = {
            "model": (digest := _digest(model)),
            "modules": paths[:_NAMED_MODULES] + ["…"] * (len(paths) > _NAMED_MODULES),
            "size": size,
            "longest": [short(table.name) for table in tables[:_NAMED_TABLES]],
            "topology": names[0] if names else None,
            "groups": groups,
            "samples_per_s": plan.samples_per_s,
            "figures": plan.figures,
        }
        words = [FIRST_WORD, digest, *size, *names, *groups, plan.figures]
        words += [f"{module.path}:{table.name}" for module, table in model.tables()]
        words += [f"{group.name} {group.hardware.preset}" for group in topology.device_groups]
        return cls(plan.id, fields, searchable(" ".join(words)))


def searchable(text: str) -> str:
    """Words in one case, with no NUL, which PostgreSQL refuses, and with `1,024` as `1024`."""
    return printable(text).casefold().replace(",", "").replace(":", " ")


def _digest(model: Model) -> str:
    """Six digits that the plans of one model share, whatever their topology and batch size."""
    tables = model.model_dump_json(exclude={"modules": {"__all__": {"output_device"}}})
    return hashlib.sha256(tables.encode()).hexdigest()[:6]


def _devices(group: DeviceGroup) -> str:
    """`gpu: 2 x l4, 22 GiB`, with the largest rank's memory."""
    memory = max(group.memory) if isinstance(group.memory, tuple) else group.memory
    size = format_bytes(memory).replace(".00", "")
    kind = ("remote " if group.remote else "") + (
        "disk" if group.on_disk else short(group.hardware.preset)
    )
    return f"{short(group.name)}: {group.world_size} × {kind}, {size}"  # noqa: RUF001
