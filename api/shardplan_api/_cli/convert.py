"""`shardplan convert`, and `shardplan describe`. The runtime is imported only when they run."""

import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from math import isfinite
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len

from shardplan import InvalidRequestError, Plan
from shardplan._documents.document import Value
from shardplan._documents.limits import PLAN_BUDGET
from shardplan._documents.read import located, open_source
from shardplan._documents.yaml_text import to_yaml
from shardplan._pictures.words import counted, printable
from shardplan._schema import DataType, Model, Table, format_bytes, open_part, row_bytes
from shardplan_api._cli.output import report
from shardplan_api._cli.versions import Published

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A torch.distributed.checkpoint folder, a safetensors file or a folder of them, a "
        "torch.save file, or shardplan's own checkpoint. It may be in a bucket.",
    ),
]
DataTypes = Annotated[
    list[str] | None,
    typer.Option(
        "--data-type",
        metavar="[TABLE=]TYPE",
        show_default="as in FOLDER, or as saved",
        help="INT8, INT4, INT2, FP16 or FP32: for all tables, one, or a glob. May be repeated.",
    ),
]
Prefix = Annotated[
    str | None,
    typer.Option(show_default="guessed", help="What the keys have before the modules' paths."),
]
Paths = Annotated[
    list[str] | None,
    typer.Option(
        "--path",
        metavar="GLOB",
        show_default="the collections",
        help="Modules to take, which may be plain embeddings. May be repeated.",
    ),
]


class _Quantizer(Enum):
    MINMAX = "minmax"
    REFIT = "refit"


def describe(
    source: Source, data_type: DataTypes = None, prefix: Prefix = None, paths: Paths = None
) -> None:
    """Print a request's `model` from a checkpoint, with no model code."""
    data_types = _by_table(data_type or ())

    from shardplan_torch._store.convert import open_tables

    model, _, guesses = open_tables(source, data_types, prefix, paths or ())
    fields = model.model_dump(mode="json", exclude_unset=True)
    sys.stdout.buffer.write(to_yaml({"model": fields}).encode())
    sys.stdout.flush()
    report(
        "A checkpoint does not tell these, so they have their defaults. Add any that differ:\n"
        "  feature_names    each table has one feature, with the table's name\n"
        "  pooling          SUM\n"
        "  pooling_factors  one id for each sample\n"
        "  is_weighted      false, but for bags with feature processors"
    )
    for guess in guesses:
        report(guess)


def convert(
    source: Source,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A path, or a bucket's URL.")],
    data_type: DataTypes = None,
    prefix: Prefix = None,
    paths: Paths = None,
    model_file: Annotated[
        Path | None,
        typer.Option(
            "--model", metavar="FILE", help="Take the tables and types of this plan or request."
        ),
    ] = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="The trainer's step.")
    ] = None,
    published: Published = None,
    stage: Annotated[
        bool, typer.Option("--stage", help="Do not make it current until it is promoted.")
    ] = False,
    quantizer: Annotated[
        _Quantizer | None,
        typer.Option(
            case_sensitive=False,
            show_default="as in FOLDER, or minmax",
            help="minmax gives TorchRec's bytes. refit fits each row's scale and bias.",
        ),
    ] = None,
) -> None:
    """Add a trainer's checkpoint to shardplan's folder, and print each table's size and error."""
    if model_file and paths:
        raise InvalidRequestError.at("--path", "cannot go with --model, which names the modules")
    data_types, model = _by_table(data_type or ()), _model_in(model_file) if model_file else None

    from shardplan_torch._store import convert as converter
    from shardplan_torch._store.save import SaveOptions

    tables = converter.open_tables(source, data_types, prefix, paths or (), model, folder)
    for guess in tables.guesses:
        report(guess)
    options = SaveOptions(step, published and published.value, stage, quantizer and quantizer.value)
    version, errors = converter.convert(tables, folder, options)
    _print_costs(tables.model, errors, converter.ALTERNATIVES)
    report(
        f"Saved {counted(len(errors), 'table')} to {folder}, as version {version}"
        + ", staged" * stage
    )


def _by_table(options: Sequence[str]) -> dict[str, str]:
    """`["INT8", "item*=INT4"]` as `{"*": "INT8", "item*": "INT4"}`."""
    data_types: dict[str, str] = {}
    for option in options:
        key, _, name = (part.strip() for part in option.rpartition("="))
        if name.upper() not in list(DataType) or "=" in key:
            problem = f"takes one TYPE or TABLE=TYPE, with a type of {', '.join(DataType)}"
            raise InvalidRequestError.at("--data-type", f"{problem}; not {option!r}")
        if data_types.setdefault(key or "*", name.upper()) != name.upper():
            raise InvalidRequestError.at("--data-type", f"gives {key or '*'!r} two types")
    return data_types


def _model_in(file: Path) -> Model:
    """The model of a plan, of a request, or of a file that has only that part of one."""
    found = open_source(file, PLAN_BUDGET)
    if isinstance(found.data, dict) and "request" in found.data:
        return Plan.load(file).request.model
    part = open_part(file)
    try:
        return _ModelPart.model_validate({k: v for k, v in part.data.items() if k == "model"}).model
    except InvalidRequestError as error:
        raise InvalidRequestError(located(error.problems, [part])) from None


class _ModelPart(Value):
    model: Model


def _print_costs(
    model: Model, errors: Sequence[Mapping[DataType, float]], alternatives: Sequence[DataType]
) -> None:
    """Each table's size and error as it was written, and as each alternative would have them."""
    lines = [["Table", "Shape", "Type", "Size", "Error"]]
    lines[0] += [caption for kind in alternatives for caption in (f"As {kind}", "Error")]
    totals = [0] * (1 + len(alternatives))
    for label, (_, table), error in zip(model.labels(), model.tables(), errors, strict=True):
        line = [printable(label), f"{table.num_embeddings:,} x {table.embedding_dim}"]
        line.append(table.data_type)
        for column, kind in enumerate((table.data_type, *alternatives)):
            possible = kind in error or kind == table.data_type
            size = _size(table, kind if possible else table.data_type)
            totals[column] += size
            line += [format_bytes(size) if possible else "-", _share(error.get(kind))]
        lines.append(line)
    lines.append(
        ["Total", "", "", *(cell for total in totals for cell in (format_bytes(total), ""))]
    )
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        figures = "".join(f"{cell:>{w + 2}}" for cell, w in zip(cells, widths[1:], strict=True))
        print((name + " " * (widths[0] - cell_len(name)) + figures).rstrip())
    print("\nAn error is the norm of the change in a table's values, over the norm of the values.")
    print(
        "`choose_data_types` measures what it does to a model's outputs, which is often far less."
    )
    sys.stdout.flush()


def _size(table: Table, data_type: DataType) -> int:
    return table.num_embeddings * row_bytes(data_type, table.embedding_dim, "cpu")


def _share(error: float | None) -> str:
    return f"{error:.2%}" if error is not None and isfinite(error) else "-"
