"""The words and units that requests and plans are written in."""

from enum import StrEnum
from typing import Annotated

from pydantic import PlainSerializer

from shardplan._documents.fields import (
    Form,
    any_of,
    as_tuple,
    integer,
    one_or_list,
    optional,
    then,
    word,
)
from shardplan._documents.limits import MAX_MEMORY_BYTES, MAX_NAME_LENGTH, MAX_RANKS
from shardplan._documents.scalars import (
    FLAG_PATTERN,
    MIN_PLAIN_SIZE,
    SIZE_PATTERN,
    read_flag,
    read_name,
    read_size,
    read_text,
    write_size,
)


class DataType(StrEnum):
    """How a table's rows are stored."""

    INT8 = "INT8"
    INT4 = "INT4"
    INT2 = "INT2"
    FP16 = "FP16"
    FP32 = "FP32"


class OutputType(StrEnum):
    """The element type of a module's outputs."""

    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"


class ShardingType(StrEnum):
    """How a table is cut: not at all, by rows, by columns, or into whole copies."""

    TABLE_WISE = "table_wise"
    ROW_WISE = "row_wise"
    COLUMN_WISE = "column_wise"
    DATA_PARALLEL = "data_parallel"


_FLOATS = {"float32": "FP32", "float16": "FP16"}
DATA_TYPE = word(DataType, "DataType", _FLOATS)
OUTPUT_TYPE = word(OutputType, "DataType", _FLOATS | {"bfloat16": "BF16"})
SHARDING_TYPE = word(ShardingType, "ShardingType")
SHARDING_TYPES = then(one_or_list(SHARDING_TYPE, 16, "sharding types"), as_tuple)

_TEXT = {"type": "string", "maxLength": MAX_NAME_LENGTH, "pattern": r"^[^\x00]*$"}
NAME = Form(read_name, _TEXT | {"minLength": 1})
RANK = integer(0, MAX_RANKS - 1)
SIZE = Form(
    read_size,
    any_of(
        {"type": "string", "pattern": SIZE_PATTERN, "examples": ["16GiB"]},
        {"type": "integer", "minimum": MIN_PLAIN_SIZE, "maximum": MAX_MEMORY_BYTES},
        {"type": "integer", "const": 0},
    ),
)

Name = Annotated[str, NAME]
ModulePath = Annotated[str, Form(read_text, _TEXT)]
Rank = Annotated[int, RANK]
Size = Annotated[int, SIZE, PlainSerializer(write_size)]
Flag = Annotated[
    bool, Form(read_flag, any_of({"type": "boolean"}, {"type": "string", "pattern": FLAG_PATTERN}))
]
Preference = Annotated[
    tuple[ShardingType, ...] | None,
    optional(
        then(
            one_or_list(SHARDING_TYPE, 16, "sharding types", low=0),
            lambda types: tuple(dict.fromkeys(as_tuple(types))),
        )
    ),
]


def format_bytes(count: int) -> str:
    """`1536` as `1.50 KiB`."""
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 1 << power:
            return f"{count / (1 << power):.2f} {unit}"
    return f"{count} B"
