"""What tells a plan from the others in a list: its model, its topology and its throughput."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardplan import Plan, Topology
from shardplan._pictures.words import counted, printable, short
from shardplan._schema import DeviceGroup, format_bytes

_NAMED_TABLES = 3


@dataclass(frozen=True)
class Description:
    """The fields that the list of plans shows for one plan, and the words that a search finds."""

    plan_id: str
    fields: dict[str, Any]
    #: As `searchable` spells them.
    words: str

    @classmethod
    def of(cls, plan: Plan, topologies: Mapping[str, Topology]) -> Self:
        """A topology gets the name that it has among `topologies`."""
        model, topology = plan.request.model, plan.request.topology
        tables = sorted((t for _, t in model.tables()), key=lambda t: -t.num_embeddings)
        weights = format_bytes(sum(rank.weight_bytes for rank in plan.ranks))
        size = [counted(len(tables), "table"), weights, f"batch {plan.request.batch_size:,}"]
        names = [printable(name) for name, named in topologies.items() if named == topology]
        groups = [_devices(group) for group in topology.device_groups]
        fields = {
            "size": size,
            "longest": [short(table.name) for table in tables[:_NAMED_TABLES]],
            "topology": names[0] if names else None,
            "groups": groups,
            "samples_per_s": plan.samples_per_s,
            "figures": plan.figures,
        }
        words = [*size, *names, *groups, plan.figures]
        words += [f"{module.path}:{table.name}" for module, table in model.tables()]
        words += [group.name for group in topology.device_groups]
        return cls(plan.id, fields, searchable(" ".join(words)))


def searchable(text: str) -> str:
    """Text in one case, with no NUL, which PostgreSQL refuses, and with `1,024` as `1024`."""
    return printable(text).casefold().replace(",", "")


def _devices(group: DeviceGroup) -> str:
    """`gpu: 2 x l4, 22 GiB`, with the largest rank's memory."""
    memory = max(group.memory) if isinstance(group.memory, tuple) else group.memory
    size = format_bytes(memory).replace(".00", "")
    kind = ("remote " if group.remote else "") + (
        "disk" if group.on_disk else short(group.hardware.preset)
    )
    return f"{short(group.name)}: {group.world_size} × {kind}, {size}"  # noqa: RUF001
