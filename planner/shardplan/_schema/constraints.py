"""Constraints, and how those that match one table combine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, NoReturn

from pydantic import AfterValidator, Field, WrapValidator

from shardplan._documents.document import Value
from shardplan._documents.fields import as_tuple, collapsed, one_or_list, read_each
from shardplan._documents.limits import (
    MAX_CONSTRAINTS,
    MAX_GLOBS,
    MAX_GROUPS,
    MAX_PROBLEMS,
    MAX_RANKS,
    check_limit,
)
from shardplan._documents.messages import path_of, shown
from shardplan._documents.scalars import read_name
from shardplan._errors import InvalidRequestError, Problem
from shardplan._schema.enums import ShardingType
from shardplan._schema.field_types import Name, Preference, Rank, ShardingTypeName
from shardplan._schema.globs import Matcher, is_glob, specificity
from shardplan._schema.model import Model
from shardplan._schema.topology import Topology, no_such_group


def _sorted_set(value: Any) -> tuple[Any, ...]:
    return tuple(sorted(set(as_tuple(value))))


_Groups = Annotated[
    str | tuple[str, ...],
    one_or_list(Name, MAX_GROUPS, "device groups"),
    AfterValidator(lambda names: collapsed(_sorted_set(names))),
]
_ShardingTypes = Annotated[
    tuple[ShardingType, ...],
    one_or_list(ShardingTypeName, 16, "sharding types"),
    AfterValidator(lambda given: tuple(one for one in ShardingType if one in as_tuple(given))),
]
_Ranks = Annotated[
    tuple[int, ...], one_or_list(Rank, MAX_RANKS, "ranks"), AfterValidator(_sorted_set)
]


class Constraint(Value):
    """What the tables that a key matches must obey. A field that is left out binds nothing."""

    device_group: _Groups | None = Field(
        default=None, description="The group, or the groups, that the shards may be in."
    )
    sharding_types: _ShardingTypes | None = Field(
        default=None, description="The sharding types that may be used."
    )
    ranks: _Ranks | None = Field(
        default=None, description="The ranks that may be used, counted inside each allowed group."
    )
    colocate: Name | None = Field(
        default=None, description="A label: tables that share it share one rank."
    )
    preferred_sharding_types: Preference | None = Field(
        default=None, description="Types to try in this order, before the group's or the request's."
    )


class _FrozenDict(dict[str, Constraint]):
    """A read-only dict, which keeps a request frozen, hashable and picklable."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a request is frozen: build another with the constraints that you want")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _FrozenDict, (dict(self),)


def _read_constraints(given: Any, _: object) -> _FrozenDict:
    if given is None:
        return _FrozenDict()
    if not isinstance(given, Mapping):
        raise ValueError(f"must map table names or globs to constraints, not be {shown(given)}")
    check_limit(len(given), MAX_CONSTRAINTS, "constraints")
    try:
        keys = [read_name(key) for key in given]
    except ValueError as error:
        raise ValueError(f"a key is not a table's name or a glob: {error}") from None
    check_limit(sum(map(is_glob, keys)), MAX_GLOBS, "globs")
    values = read_each(given.items(), Constraint.model_validate)
    return _FrozenDict(sorted(zip(keys, values, strict=True)))


_Accepted = Annotated[
    dict[str, Constraint],
    Field(max_length=MAX_CONSTRAINTS, json_schema_extra={"type": ["object", "null"]}),
]
Constraints = Annotated[dict[str, Constraint], WrapValidator(_read_constraints, _Accepted)]


@dataclass(frozen=True)
class Rule:
    """The combined constraints of one table. None leaves the choice to the planner."""

    device_group: tuple[str, ...] | None = None
    sharding_types: tuple[ShardingType, ...] | None = None
    ranks: tuple[int, ...] | None = None
    colocate: str | None = None
    preferred_sharding_types: tuple[ShardingType, ...] | None = None
    # (field, the key of the constraint that set it)
    sources: tuple[tuple[str, str], ...] = ()

    def source(self, field: str) -> str:
        return dict(self.sources)[field]


def resolve(constraints: Mapping[str, Constraint], model: Model, topology: Topology) -> list[Rule]:
    """Each table's rule. Tables that match the same keys share one."""
    sizes = {group.name: group.world_size for group in topology.device_groups}
    _refuse(fault for key, item in constraints.items() for fault in _faults(key, item, topology))
    tables, matcher = model.tables(), Matcher(model)
    matches: list[list[str]] = [[] for _ in tables]
    unmatched = []
    for key in sorted(constraints, key=specificity, reverse=True):
        indices = matcher.tables(key)
        for index in indices:
            matches[index].append(key)
        if not indices:
            unmatched.append(key)
    _refuse(_unmatched(key, matcher) for key in unmatched)
    known: dict[tuple[str, ...], Rule] = {}
    for keys, (_, table) in zip(map(tuple, matches), tables, strict=True):
        if keys not in known:
            known[keys] = _combined(keys, constraints, table.name)
            _check_some_rank(known[keys], sizes, table.name)
    return [known[tuple(keys)] for keys in matches]


def mismatches(
    constraints: Mapping[str, Constraint], model: Model | None, topology: Topology | None
) -> Iterator[Problem]:
    """What constraints name in vain, in those parts of a faulty request that could be read."""
    matcher = Matcher(model) if model else None
    for key, constraint in constraints.items():
        if matcher and not matcher.tables(key):
            yield _unmatched(key, matcher)
        if topology:
            yield from _faults(key, constraint, topology)


def _unmatched(key: str, matcher: Matcher) -> Problem:
    return Problem(_path(key), "matches no table" + matcher.hint(key))


def _path(key: str, *fields: str) -> str:
    return path_of(["constraints", key, *fields])


def _refuse(problems: Iterator[Problem]) -> None:
    if first := list(islice(problems, MAX_PROBLEMS)):
        raise InvalidRequestError(first)


def _faults(key: str, constraint: Constraint, topology: Topology) -> Iterator[Problem]:
    sizes = {group.name: group.world_size for group in topology.device_groups}
    groups = as_tuple(constraint.device_group or ())
    unknown = [name for name in groups if name not in sizes]
    for name in unknown:
        yield Problem(_path(key, "device_group"), no_such_group(name, topology.device_groups))
    if constraint.ranks and not unknown:
        largest = max(groups or sizes, key=sizes.__getitem__)
        if (rank := constraint.ranks[-1]) >= sizes[largest]:
            others = "" if len(groups or sizes) == 1 else ", the largest group allowed,"
            yield Problem(
                _path(key, "ranks"),
                f"there is no rank {rank}: {shown(largest)}{others} has a world_size of "
                f"{sizes[largest]}, and ranks count from 0",
            )


def _combined(keys: Sequence[str], constraints: Mapping[str, Constraint], table: str) -> Rule:
    """The most specific value of each field. `keys` come most specific first."""
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key in keys:
        for field, value in vars(constraints[key]).items():
            if value is None:
                continue
            if field not in values:
                values[field], sources[field] = value, key
            elif value != values[field] and specificity(key) == specificity(sources[field]):
                raise InvalidRequestError.at(
                    _path(key, field),
                    f"{shown(key)} and {shown(sources[field])} both match table {shown(table)}, "
                    f"are equally specific, and disagree on {field}: make one more specific, or "
                    "give the table a constraint of its own",
                )
    if "device_group" in values:
        values["device_group"] = as_tuple(values["device_group"])
    return Rule(**values, sources=tuple(sources.items()))


def _check_some_rank(rule: Rule, sizes: dict[str, int], table: str) -> None:
    """Refuse a rule whose `ranks` and `device_group`, from two constraints, allow no rank."""
    if rule.ranks and rule.device_group:
        largest = max(rule.device_group, key=sizes.__getitem__)
        if rule.ranks[0] >= sizes[largest]:
            raise InvalidRequestError.at(
                _path(rule.source("ranks"), "ranks"),
                f"there is no rank {rule.ranks[0]} for table {shown(table)}: constraint "
                f"{shown(rule.source('device_group'))} puts it in {shown(largest)}, which has a "
                f"world_size of {sizes[largest]}",
            )
