"""The annotated types that several parts of a request or a plan have as fields."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from shardplan._documents import scalars
from shardplan._documents.fields import as_tuple, integer, one_of, one_or_list
from shardplan._documents.limits import MAX_MEMORY_BYTES, MAX_NAME_LENGTH, MAX_RANKS
from shardplan._schema.enums import ShardingType

# The spellings that each reader takes, for the JSON Schema.
_Text = Annotated[str, Field(max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00]*$")]
_FlagText = Annotated[str, Field(pattern=scalars.FLAG_PATTERN)]
_SizeText = Annotated[str, Field(pattern=scalars.SIZE_PATTERN, examples=["16GiB"])]
_ByteCount = Annotated[int, Field(ge=scalars.MIN_PLAIN_SIZE, le=MAX_MEMORY_BYTES)] | Literal[0]

Name = Annotated[str, BeforeValidator(scalars.read_name, Annotated[_Text, Field(min_length=1)])]
ModulePath = Annotated[str, BeforeValidator(scalars.read_text, _Text)]
Flag = Annotated[bool, BeforeValidator(scalars.read_flag, bool | _FlagText)]
Rank = Annotated[int, integer(0, MAX_RANKS - 1)]
Size = Annotated[
    int,
    BeforeValidator(scalars.read_size, _SizeText | _ByteCount),
    PlainSerializer(scalars.write_size),
]

#: TorchRec's mixed types are the plain ones, kept within one host.
MIXED_TYPES = {
    "table_row_wise": ShardingType.ROW_WISE,
    "table_column_wise": ShardingType.COLUMN_WISE,
}
ShardingTypeName = Annotated[ShardingType, one_of(ShardingType, "ShardingType", hints=MIXED_TYPES)]
Preference = Annotated[
    tuple[ShardingType, ...],
    one_or_list(ShardingTypeName, 16, "sharding types", low=0),
    AfterValidator(lambda types: tuple(dict.fromkeys(as_tuple(types)))),
]
