"""The `model` part of a request: embedding collections and their tables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from shardplan._documents.document import Value
from shardplan._documents.fields import (
    collapsed,
    integer,
    list_of,
    one_of,
    one_or_list,
    real,
    two_numbers,
)
from shardplan._documents.limits import (
    MAX_CDF_POINTS,
    MAX_COLUMNS,
    MAX_FEATURES,
    MAX_POOLING_FACTOR,
    MAX_ROWS,
    MAX_TABLES,
    MAX_TOTAL_CDF_POINTS,
    MAX_WEIGHT_BYTES,
    check_limit,
)
from shardplan._documents.messages import did_you_mean, shown
from shardplan._errors import InvalidRequestError
from shardplan._schema.enums import DataType, OutputType
from shardplan._schema.field_types import Flag, ModulePath, Name, Rank, Size
from shardplan._schema.storage import BITS, row_bytes

_Rows = Annotated[int, integer(1, MAX_ROWS)]
_Factor = Annotated[float, real(0, MAX_POOLING_FACTOR)]
_Factors = Annotated[
    float | tuple[float, ...], one_or_list(_Factor, MAX_FEATURES, "pooling factors")
]
_Point = Annotated[tuple[_Rows, Annotated[float, real(0, 1)]], two_numbers("[rows, share]")]
_Cdf = Annotated[
    tuple[tuple[int, float], ...], list_of(_Point, MAX_CDF_POINTS, "access_cdf points")
]
_FLOATS = {"float32": "FP32", "float16": "FP16"}
_OutputType = Annotated[OutputType, one_of(OutputType, "DataType", _FLOATS | {"bfloat16": "BF16"})]
_KINDS = {"Embedding_Bag_Collection": "embedding_bag", "Embedding_Collection": "embedding"}
_Kind = Annotated[Literal["embedding_bag", "embedding"], one_of(_KINDS.values(), synonyms=_KINDS)]
StepKind = Literal["mch", "mpzch", "processor", "order"]
_StepName = Annotated[StepKind, one_of(get_args(StepKind))]


def check_distinct(names: Iterable[str], path: str, what: str) -> None:
    """Refuse a duplicate name. `path` has `{}` for its index."""
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        if first.setdefault(name, index) != index:
            raise InvalidRequestError.at(
                path.format(index),
                f"duplicate {what} {shown(name)}: {path.format(first[name])} is the same",
            )


class Table(Value):
    """One embedding table, and how it is looked up."""

    name: Name = Field(description="Unique within its module.")
    num_embeddings: _Rows = Field(description="Rows.")
    embedding_dim: Annotated[int, integer(1, MAX_COLUMNS)] = Field(description="Columns.")
    data_type: Annotated[DataType, one_of(DataType, "DataType", _FLOATS)] = Field(
        default=DataType.INT8, description="How the rows are stored."
    )
    feature_names: Annotated[tuple[str, ...], list_of(Name, MAX_FEATURES, "features")] = Field(
        default=(), description="The features that read the table. Default: the table's name."
    )
    pooling: Annotated[Literal["SUM", "MEAN"], one_of(["SUM", "MEAN"], "PoolingType")] = Field(
        default="SUM", description="How an `embedding_bag` joins the rows of a bag."
    )
    pooling_factors: _Factors = Field(
        default=1.0, description="Mean ids per sample: one number, or one per feature."
    )
    max_pooling_factors: _Factors | None = Field(
        default=None,
        description="The ids per sample that buffers are sized for. Default: `pooling_factors`.",
    )
    access_cdf: _Cdf | None = Field(
        default=None,
        description="Points `[rows, share]`: the first `rows` rows take `share` of the lookups.",
    )
    steps: Annotated[tuple[StepKind, ...], list_of(_StepName, 4, "steps")] = Field(
        default=(),
        exclude_if=lambda steps: not steps,
        description="What its ids go through before the lookup, which the latency counts.",
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.feature_names:
            self._default("feature_names", (self.name,))
        elif len(self.feature_names) > 1:
            check_distinct(self.feature_names, "feature_names[{}]", "feature")
        if self.max_pooling_factors is None:
            self._default("max_pooling_factors", self.pooling_factors)
        mean, most = self.pooling_factors, self.max_pooling_factors or 0.0
        if isinstance(mean, tuple) or isinstance(most, tuple) or most < mean:
            self._check_factors()
        if self.embedding_dim * BITS[self.data_type] % 8:
            raise InvalidRequestError.at(
                "embedding_dim",
                f"{self.embedding_dim} columns of {self.data_type} are not whole bytes: "
                f"it must be a multiple of {8 // BITS[self.data_type]}",
            )
        if self.steps:
            check_distinct(self.steps, "steps[{}]", "step")
        if self.access_cdf is not None:
            self._check_cdf(self.access_cdf)
        return self

    def _check_factors(self) -> None:
        count, per_feature = len(self.feature_names), []
        for field in ("pooling_factors", "max_pooling_factors"):
            factors = getattr(self, field)
            if isinstance(factors, tuple) and len(factors) != count:
                raise InvalidRequestError.at(
                    field, f"{len(factors)} numbers for {count} features: give one, or one for each"
                )
            per_feature.append(factors if isinstance(factors, tuple) else (factors,) * count)
            self._fill(field, collapsed(factors))
        for feature, mean, most in zip(self.feature_names, *per_feature, strict=True):
            if most < mean:
                raise InvalidRequestError.at(
                    "max_pooling_factors",
                    f"{most:.12g} is below the mean of {mean:.12g} that pooling_factors gives "
                    f"{shown(feature)}",
                )

    def _check_cdf(self, points: tuple[tuple[int, float], ...]) -> None:
        last_rows, last_share = 0, 0.0
        for index, (rows, share) in enumerate(points):
            fault = None
            if rows > self.num_embeddings:
                fault = f"{rows} rows are more than the table's {self.num_embeddings}"
            elif rows <= last_rows:
                fault = f"rows must rise, but {rows} follows {last_rows}"
            elif share < last_share:
                fault = f"shares are cumulative and cannot fall, but {share} follows {last_share}"
            elif rows == self.num_embeddings and share != 1:
                fault = f"all {rows} rows take a share of 1, not {share}"
            if fault:
                raise InvalidRequestError.at(f"access_cdf[{index}]", fault)
            last_rows, last_share = rows, share
        self._fill("access_cdf", points or None)

    @property
    def mean_ids(self) -> float:
        """The mean ids in one sample, over all features."""
        return self._over_features(self.pooling_factors)

    @property
    def max_ids(self) -> float:
        """The ids in one sample that buffers are sized for, over all features."""
        return self._over_features(self.max_pooling_factors or 0.0)

    def _over_features(self, factors: float | tuple[float, ...]) -> float:
        return sum(factors) if isinstance(factors, tuple) else factors * len(self.feature_names)


class Device(Value):
    """One rank of a device group."""

    device_group: Name = Field(description="The group's name.")
    rank: Rank = Field(default=0, description="From 0, inside the group.")


class Module(Value):
    """One embedding collection."""

    path: ModulePath = Field(
        default="", description='As in `named_modules()`; `""` is the model itself.'
    )
    kind: _Kind = Field(
        description="`embedding_bag` is pooled; `embedding` is a sequence collection."
    )
    is_weighted: Flag = Field(default=False, description="Whether each id comes with a weight.")
    output_dtype: _OutputType = Field(
        default=OutputType.FP32, description="The outputs' element type."
    )
    output_device: Device | None = Field(
        default=None,
        description="Where outputs end. Default: rank 0 of the first cuda group, "
        "else of the first group; remote groups come last.",
    )
    output: Annotated[Literal["gathered", "sharded"], one_of(["gathered", "sharded"])] = Field(
        default="gathered", description="`sharded` outputs stay on the ranks that made them."
    )
    state_bytes: Size = Field(
        default=0,
        exclude_if=lambda size: not size,
        description="What it holds in the launcher beside its tables, such as the map from raw ids "
        "to rows of managed collision.",
    )
    tables: Annotated[tuple[Table, ...], list_of(Table, MAX_TABLES, "tables", 1)] = Field(
        description="In the module's own order."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_distinct((table.name for table in self.tables), "tables[{}].name", "table")
        if self.is_weighted and not self.pooled:
            raise InvalidRequestError.at("is_weighted", "only an embedding_bag can be weighted")
        return self

    @property
    def pooled(self) -> bool:
        return self.kind == "embedding_bag"


def lengths_under(items: Any, field: str) -> Iterator[int]:
    """The length of `field` in each item that has it, to check a total before validating."""
    for item in items if isinstance(items, list | tuple) else ():
        inner = item.get(field) if isinstance(item, Mapping) else getattr(item, field, None)
        if isinstance(inner, list | tuple):
            yield len(inner)


class Model(Value):
    """The embedding collections of a model."""

    modules: Annotated[tuple[Module, ...], list_of(Module, MAX_TABLES, "modules", 1)] = Field(
        description="Each has a path of its own."
    )

    @model_validator(mode="before")
    @classmethod
    def _count_tables(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            count = sum(lengths_under(data.get("modules"), "tables"))
            check_limit(count, MAX_TABLES, "tables", "modules")
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_distinct((module.path for module in self.modules), "modules[{}].path", "module path")
        features = points = 0
        weights = sum(module.state_bytes for module in self.modules)
        for _, table in self.tables():
            features += len(table.feature_names)
            points += len(table.access_cdf or ())
            weights += table.num_embeddings * row_bytes(
                table.data_type, table.embedding_dim, "cuda"
            )
        check_limit(features, MAX_FEATURES, "features", "modules")
        check_limit(points, MAX_TOTAL_CDF_POINTS, "access_cdf points in all", "modules")
        check_limit(weights, MAX_WEIGHT_BYTES, "bytes of weights", "modules")
        return self

    def with_output_devices(self, default: Device) -> Self:
        """A copy in which every module that names no output device has this one."""
        copy = self.model_copy()
        modules = (
            module
            if module.given("output_device")
            else module.with_default("output_device", default)
            for module in self.modules
        )
        copy._fill("modules", tuple(modules))
        return copy

    def tables(self) -> list[tuple[Module, Table]]:
        """Every table with its module, in the order that all per-table lists follow."""
        return [(module, table) for module in self.modules for table in module.tables]

    def labels(self) -> list[str]:
        """Each table's name, with its module's path where another module has that name too."""
        return _labels(self.tables())

    def find(self, name: str) -> int:
        """The index in `tables()` of the one table called `name` or `module.path:name`."""
        return find_table(self.tables(), name)


def find_table(tables: Sequence[tuple[Module, Table]], name: str) -> int:
    """The index of the one table called `name` or `module.path:name`."""
    found = [i for i, (m, t) in enumerate(tables) if name in (t.name, f"{m.path}:{t.name}")]
    if len(found) == 1:
        return found[0]
    if not found:
        hint = did_you_mean(name, _labels(tables)) if isinstance(name, str) else ""
        raise InvalidRequestError.at("", f"no table is named {shown(name)}{hint}")
    choices = " or ".join(repr(f"{tables[i][0].path}:{tables[i][1].name}") for i in found[:8])
    raise InvalidRequestError.at("", f"several tables are named {shown(name)}: say {choices}")


def _labels(tables: Sequence[tuple[Module, Table]]) -> list[str]:
    counts = Counter(table.name for _, table in tables)
    return [t.name if counts[t.name] == 1 else f"{m.path}:{t.name}" for m, t in tables]
