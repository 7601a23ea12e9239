"""The enums of requests and plans."""

from enum import StrEnum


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
