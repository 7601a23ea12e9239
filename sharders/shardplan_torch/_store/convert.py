"""`shardplan describe` and `shardplan convert`: a checkpoint's tables, with no model code."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardplan import InvalidRequestError, WeightsError
from shardplan._schema import BITS, DataType, Model, Table, row_bytes
from shardplan_torch._sources.quantization_error import relative_errors, sampled_rows
from shardplan_torch._sources.source import WeightSource, progress_bar
from shardplan_torch._sources.training.formats import open_state
from shardplan_torch._sources.training.inventory import take_inventory
from shardplan_torch._sources.training.keys import listed
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._store.as_stored import as_stored, with_stored_types
from shardplan_torch._store.folder import Folder
from shardplan_torch._store.opening import open_own, present_model
from shardplan_torch._store.save import UNTOLD, SaveOptions, check_source, save_checkpoint
from shardplan_torch._torchrec.describe import data_types_by_index, with_data_types

#: The types whose error is measured for every table, beside its own.
ALTERNATIVES = DataType.INT8, DataType.INT4
_GUESSED_HEIGHTS = (
    "Each rank's files state only its own part. So these tables' heights and widths are a guess, "
    "which is too small if the last rank's files are missing. --model checks them:"
)


class Tables(NamedTuple):
    """The tables to take from a checkpoint, in the types that they are to have."""

    model: Model
    source: WeightSource
    guesses: list[str]  # what the user should check, as sentences


def open_tables(
    path: Folder,
    data_types: Mapping[str, str],
    prefix: str | None = None,
    paths: Sequence[str] = (),
    model: Model | None = None,
    over: Folder | None = None,
) -> Tables:
    """The tables of `model`, or else those that the checkpoint's keys show. Those that are given
    no type take the one that they have in the folder that they are to be saved `over`."""
    source: WeightSource
    is_told = model is not None
    guesses, present = [], None if model or over is None else present_model(over)
    if own := open_own(path):
        if prefix is not None or paths:
            raise InvalidRequestError.at("", "--prefix and --path are for training checkpoints")
        source = own
        if model is None:
            model = own.file.model
            guesses = ["This format does not record kinds, so each module is an `embedding_bag`."]
    elif model is None:
        model, state, guesses = take_inventory(open_state(path), prefix, paths)
        source = TrainingWeights(state, model.modules)
    else:
        source = TrainingWeights(open_state(path).under(prefix or ""), model.modules)
    told = data_types_by_index(model, data_types)
    model = with_stored_types(with_data_types(model, data_types), told, present)
    for module in model.modules:
        source.check(module)
    if isinstance(source, TrainingWeights) and not is_told and (keys := source.guessed_shapes()):
        guesses.append(_GUESSED_HEIGHTS + listed(source.state, keys))
        if present:
            _refuse_shrinking(model, present, over)
    modules = tuple(as_stored(module, source) for module in model.modules)
    return Tables(Model(modules=modules), source, guesses)


def _refuse_shrinking(model: Model, present: Model, folder: object) -> None:
    shapes = {(m.path, t.name): (t.num_embeddings, t.embedding_dim) for m, t in model.tables()}
    for module, table in present.tables():
        rows, columns = shapes.get((module.path, table.name), (0, 0))
        if rows < table.num_embeddings or columns < table.embedding_dim:
            raise WeightsError(
                f"table {table.name!r} has {table.num_embeddings:,} x {table.embedding_dim} values "
                f"in {folder}, and these files have {rows:,} x {columns}. Their last may be "
                "missing. If the table has shrunk or gone, give the new shapes with --model"
            )


def convert(
    tables: Tables, folder: Folder, options: SaveOptions = UNTOLD
) -> tuple[int, list[dict[DataType, float]]]:
    """Writes our checkpoint. Gives its version, and each table's relative error by type, where that
    can be known."""
    model, source, _ = tables
    check_source(source, model, folder)
    version, errors = save_checkpoint(folder, model, source, options), []
    with progress_bar("Measuring errors", sum(_sample_bytes(t) for _, t in model.tables())) as done:
        for module, table in model.tables():
            errors.append(_errors(source, module.path, table))
            done(_sample_bytes(table))
    return version, errors


def _sample_bytes(table: Table) -> int:
    rows = sum(stop - start for start, stop in sampled_rows(table))
    return rows * row_bytes(DataType.FP32, table.embedding_dim, "cpu")


def _errors(source: WeightSource, module_path: str, table: Table) -> dict[DataType, float]:
    kinds = [k for k in (table.data_type, *ALTERNATIVES) if table.embedding_dim * BITS[k] % 8 == 0]
    try:
        return relative_errors(source, module_path, table, kinds)
    except WeightsError:  # it is quantized already
        return {}
