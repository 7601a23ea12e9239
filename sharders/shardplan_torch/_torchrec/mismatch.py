"""How a model differs from the one that a plan was made for."""

from collections.abc import Iterator

from shardplan import ModelError
from shardplan._schema import Module, Table

_SHOWN = 10


def refuse_mismatch(planned: Module, found: Module, is_float: bool, any_rows: bool = False) -> None:
    """Raises with the differences. A float module's types may differ: it takes the plan's."""
    differences = list(_differences(planned, found, is_float, any_rows))
    if not differences:
        return
    lines = [f"the plan does not match module {planned.path!r}:", *differences[:_SHOWN]]
    if len(differences) > _SHOWN:
        lines.append(f"and {len(differences) - _SHOWN} more")
    raise ModelError("\n  ".join(lines) + "\nPlan again from describe(model).")


def _differences(planned: Module, found: Module, is_float: bool, any_rows: bool) -> Iterator[str]:
    module_fields = ["kind", "is_weighted"]
    fields = ["num_embeddings", "embedding_dim", "feature_names"][any_rows:]
    if planned.pooled and found.pooled:
        fields.append("pooling")
    if not is_float:
        module_fields.append("output_dtype")
        fields.append("data_type")
    yield from _fields(planned, found, module_fields)
    unplanned = {table.name: table for table in found.tables}
    for table in planned.tables:
        if table.name in unplanned:
            for difference in _fields(table, unplanned.pop(table.name), fields):
                yield f"table {table.name!r}: {difference}"
        else:
            yield f"table {table.name!r} is in the plan and not in the model"
    for name in unplanned:
        yield f"table {name!r} is in the model and not in the plan"


def _fields(planned: Module | Table, found: Module | Table, names: list[str]) -> Iterator[str]:
    for name in names:
        ours, theirs = getattr(planned, name), getattr(found, name)
        if ours != theirs:
            yield f"{name} is {_shown(ours)} in the plan and {_shown(theirs)} in the model"


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
