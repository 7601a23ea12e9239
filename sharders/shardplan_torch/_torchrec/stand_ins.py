"""A model of nothing but a plan's collections, with no weights, for `shard` to swap."""

from collections.abc import Callable, Iterable

import torch
import torchrec
from torch import nn

from shardplan import ModelError
from shardplan._schema import Module
from shardplan_torch._steps.steps import AnyStep

TAKES_ROWS = "_shardplan_takes_rows"


class WithSteps(nn.Module):
    """A stand-in for a module that had steps in front of its lookup."""

    def __init__(self, collection: nn.Module, steps: Iterable[AnyStep]) -> None:
        super().__init__()
        self.collection = collection
        self.steps = list(steps)


def rows_only(spec: Module) -> nn.Module:
    """A stand-in that is given rows for ids, whatever steps its weights were trained behind."""
    vars(collection := collection_of(spec))[TAKES_ROWS] = True
    return collection


def collection_of(spec: Module, order: Iterable[str] = (), need_indices: bool = False) -> nn.Module:
    """A collection on the meta device, with its tables in this order or in the plan's."""
    tables = {table.name: table for table in spec.tables}
    configs = []
    for name in order or tables:
        if "." in name:
            raise ModelError(
                f"table {name!r} of module {spec.path!r} cannot be built: torch allows no dot in "
                "a table's name. Rename it, and plan again"
            )
        table = tables[name]
        fields = {
            "name": name,
            "num_embeddings": table.num_embeddings,
            "embedding_dim": table.embedding_dim,
            "feature_names": list(table.feature_names),
        }
        configs.append(
            torchrec.EmbeddingBagConfig(**fields, pooling=torchrec.PoolingType[table.pooling])
            if spec.pooled
            else torchrec.EmbeddingConfig(**fields)
        )
    meta = torch.device("meta")
    collection: nn.Module = (
        torchrec.EmbeddingBagCollection(configs, is_weighted=spec.is_weighted, device=meta)
        if spec.pooled
        else torchrec.EmbeddingCollection(configs, meta, need_indices)
    )
    return collection


def stand_ins(
    specs: Iterable[Module], build: Callable[[Module], nn.Module] = rows_only
) -> nn.Module:
    root = nn.Module()
    for spec in specs:
        if not spec.path:
            return build(spec)
        parent, (*steps, name) = root, spec.path.split(".")
        for step in steps:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(name, build(spec))
    return root
