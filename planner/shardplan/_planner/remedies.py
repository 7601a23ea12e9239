"""Changes to a refused request, each kept only if the changed request was found to fit."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shardplan._cost import CostModel
from shardplan._documents.fields import as_tuple
from shardplan._documents.limits import MAX_MEMORY_BYTES, MAX_RANKS
from shardplan._documents.scalars import short_size
from shardplan._errors import Change, InvalidRequestError, Remedy
from shardplan._planner.diagnosis import Diagnosis, named
from shardplan._schema import (
    BITS,
    DataType,
    ShardingType,
    column_step,
    format_bytes,
    shard_bytes,
)
from shardplan._search.bisection import least
from shardplan._search.fit import QUICK, fit
from shardplan._sharding import SHARDINGS, Shardings
from shardplan._space import torchrec_target
from shardplan._space.space import Space

# One try reads and packs the whole model, so a large one gets fewer tries of each remedy.
_TABLES_TRIED, _FEWEST_TRIES, _MOST_TRIES = 12_000, 3, 24
# Remedies are sought for at most this many constraints, and device groups.
_MOST_KEYS, _MOST_GROUPS = 4, 3
# With the most tries, an amount is found to within this part of itself.
_PRECISION = 0.02
# The closest packing that was found may overflow by up to about this many times the least.
_OVERSTATED = 16


class Remedies:
    """The search for changes that would let one refused request fit."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis, self._space = diagnosis, diagnosis.shardings.space
        self._cost, self._request = self._space.cost, self._space.cost.request
        refusal = diagnosis.refusal
        #: The bytes that a remedy must find, at the least.
        self._short = max(
            refusal.needed_bytes - refusal.available_bytes,
            refusal.shortfall_bytes // _OVERSTATED,
            1,
        )
        work = len(self._cost.tables) * max(len(self._cost.ranks.groups) // 2, 1)
        self._tries = min(max(_TABLES_TRIED // work, _FEWEST_TRIES), _MOST_TRIES)

    def found(self) -> tuple[Remedy, ...]:
        """The remedies that work, starting with the one that costs the user least."""
        groups = self._groups_at_fault()
        remedies = [
            *self._looser_constraints(),
            self._other_target(),
            self._smaller_batch(),
            *(self._narrower(data_type) for data_type in (DataType.INT8, DataType.INT4)),
            self._wider(),
            *(self._more_ranks(index) for index in groups),
            *(self._more_memory([index]) for index in groups),
            self._cpu_group("host"),
            self._cpu_group("disk", on_disk=True),
        ]
        if not any(remedies):
            remedies.append(self._last_resort())
        return tuple(remedy for remedy in remedies if remedy)

    def _works(self, remedy: Remedy) -> bool:
        try:
            request = remedy.apply(self._request)
            if request.target == "torchrec":
                torchrec_target.check_request(request)
        except InvalidRequestError:
            return False
        return fit(Shardings(Space(CostModel(request))), QUICK).found is not None

    def _least(self, make: Callable[[int], Remedy], start: int, most: int) -> Remedy | None:
        """The remedy of the least amount that was found to work, within the tries allowed."""
        tried: dict[int, bool] = {}

        def enough(amount: int) -> bool:
            if amount not in tried and len(tried) <= self._tries:
                tried[amount] = self._works(make(amount))
            return tried.get(amount, False)

        if start > most or not (enough(start) or enough(most)):
            return None
        # With fewer tries, the search is coarser.
        least(enough, start, most, _PRECISION * _MOST_TRIES / self._tries)
        return make(min(amount for amount, works in tried.items() if works))

    def _looser_constraints(self) -> Iterator[Remedy]:
        keys, any_works = self._diagnosis.refusal.constraints, False
        for key in keys[: min(_MOST_KEYS, self._tries // 2)]:
            for remedy in filter(self._works, self._loosenings(key)):
                any_works = True
                yield remedy
        if keys and not any_works:
            # A type that spans groups can use all the memory there is.
            spanning = (
                sharding_type
                for sharding_type, sharding in SHARDINGS.items()
                if sharding.spans_groups
            )
            together = (
                *(self._allowing(keys, sharding_type) for sharding_type in spanning),
                self._dropping(keys),
            )
            yield from filter(self._works, (r for r in together if r.patch))

    def _loosenings(self, key: str) -> Iterator[Remedy]:
        constraint, path = self._request.constraints[key], _pointer("constraints", key)
        for sharding_type, sharding in SHARDINGS.items():
            if not sharding.replicates and (remedy := self._allowing([key], sharding_type)).patch:
                yield remedy
        for field, text in (
            ("device_group", f"let {key!r} use any device group"),
            ("ranks", f"let {key!r} use any rank"),
            ("colocate", f"drop colocate {constraint.colocate!r} from {key!r}"),
        ):
            if getattr(constraint, field) is not None:
                yield Remedy(description=text, patch=(Change(path=f"{path}/{field}", value=None),))

    def _allowing(self, keys: Sequence[str], sharding_type: ShardingType) -> Remedy:
        constraints = self._request.constraints
        patch = tuple(
            Change(
                path=_pointer("constraints", key, "sharding_types"), value=[*listed, sharding_type]
            )
            for key in keys
            if (listed := constraints[key].sharding_types) and sharding_type not in listed
        )
        whom = repr(keys[0]) if len(keys) == 1 else f"all {len(keys)} constraints at fault"
        return Remedy(description=f"allow {sharding_type} for {whom}", patch=patch)

    def _dropping(self, keys: Sequence[str]) -> Remedy:
        whom = f"all {len(keys)} constraints at fault" if keys[1:] else f"constraint {keys[0]!r}"
        patch = tuple(Change(path=_pointer("constraints", key), value={}) for key in keys)
        return Remedy(description=f"drop {whom}", patch=patch)

    def _other_target(self) -> Remedy | None:
        patch = (Change(path="/target", value="shardplan"),)
        remedy = Remedy(description="target shardplan, which runs more placements", patch=patch)
        return remedy if self._space.stock and self._works(remedy) else None

    def _smaller_batch(self) -> Remedy | None:
        batch = self._request.batch_size

        def make(halvings: int) -> Remedy:
            change = Change(path="/batch_size", value=batch >> halvings)
            return Remedy(description=f"a batch_size of {change.value}", patch=(change,))

        return self._least(make, 1, batch.bit_length() - 1)

    def _narrower(self, data_type: DataType) -> Remedy | None:
        """The remedy that gives this data type to the fewest of the largest tables, those at fault
        first."""
        cost, space = self._cost, self._space
        at_fault = [table for unit in self._diagnosis.units for table in space.members[unit]]
        others = np.argsort(-self._diagnosis.needs[space.unit], kind="stable").tolist()
        tables = [
            table
            for table in dict.fromkeys(at_fault + others)
            if cost.bits[table] > BITS[data_type] and cost.dim[table] % column_step(data_type) == 0
        ]
        saved = [
            shard_bytes(spec.data_type, spec.num_embeddings, spec.embedding_dim, "cuda")
            - shard_bytes(data_type, spec.num_embeddings, spec.embedding_dim, "cpu")
            for _, spec in (cost.tables[table] for table in tables)
        ]
        fewest = int(np.searchsorted(np.cumsum(saved), self._short)) + 1
        return self._least(lambda n: self._retyped(tables[:n], data_type), fewest, len(tables))

    def _wider(self) -> Remedy | None:
        """The narrowest wider data type, for the tables at fault whose own some kernel refuses."""
        cost, space = self._cost, self._space
        refused = [
            table
            for unit in self._diagnosis.units
            for table in space.members[unit]
            if not space.full_width[table].all()
            or (
                space.stock
                and any(
                    torchrec_target.kernel_fault(*cost.tables[table], g) for g in cost.ranks.groups
                )
            )
        ]
        for data_type in sorted(DataType, key=BITS.__getitem__):
            tables = [table for table in refused if cost.bits[table] < BITS[data_type]]
            if tables and self._works(remedy := self._retyped(tables, data_type)):
                return remedy
        return None

    def _retyped(self, tables: Sequence[int], data_type: DataType) -> Remedy:
        module, labels = self._cost.module, self._request.model.labels()
        first = np.searchsorted(module, module)
        steps = (
            ("model", "modules", module[t], "tables", t - first[t], "data_type") for t in tables
        )
        patch = tuple(Change(path=_pointer(*path), value=data_type) for path in steps)
        return Remedy(
            description=f"{data_type} for {named([labels[t] for t in tables])}", patch=patch
        )

    def _groups_at_fault(self) -> list[int]:
        space = self._space
        short = self._cost.ranks.group[space.room < 0]
        reached = np.flatnonzero(space.group_reach[self._diagnosis.units].any(axis=0))
        return list(np.unique(short if len(short) else reached).tolist()[:_MOST_GROUPS])

    def _more_ranks(self, index: int) -> Remedy | None:
        groups = self._cost.ranks.groups
        group, path = groups[index], _pointer("topology", "device_groups", index)
        largest = int(np.argmax(group.capacities()))
        taken = [d for g in groups if not g.remote or g is group for d in g.devices or ()]

        def make(count: int) -> Remedy:
            patch = [Change(path=f"{path}/world_size", value=group.world_size + count)]
            for field in ("memory", "reserve"):
                if isinstance(sizes := getattr(group, field), tuple):
                    grown = _spelt((*sizes, *[sizes[largest]] * count))
                    patch.append(Change(path=f"{path}/{field}", value=grown))
            if group.devices:
                more = range(max(taken) + 1, max(taken) + 1 + count)
                devices = None if group.remote else [*group.devices, *more]
                patch.append(Change(path=f"{path}/devices", value=devices))
            text = f"{count} more {'rank' if count == 1 else 'ranks'} in {group.name!r}"
            return Remedy(description=text, patch=tuple(patch))

        start = -(-self._short // max(group.capacities()[largest], 1))
        most = min(4 * start + group.world_size + 8, MAX_RANKS - len(self._space.room))
        return self._least(make, start, most)

    def _more_memory(self, indices: Sequence[int], extra: Sequence[Change] = ()) -> Remedy | None:
        groups = [self._cost.ranks.groups[index] for index in indices]

        def make(more: int) -> Remedy:
            patch, added = [], []
            for index, group in zip(indices, groups, strict=True):
                path, sizes = _pointer("topology", "device_groups", index), as_tuple(group.memory)
                grown = tuple(_rounded(size + more) for size in sizes)
                added += [new - old for old, new in zip(sizes, grown, strict=True)]
                patch.append(Change(path=f"{path}/memory", value=_spelt(grown)))
                # A reserve that was given as a share is now a number of bytes that nobody wrote.
                if (reserve := _writable(as_tuple(group.reserve))) != as_tuple(group.reserve):
                    patch.append(Change(path=f"{path}/reserve", value=_spelt(reserve)))
            where = f"each rank of {groups[0].name!r}" if len(groups) == 1 else "every rank"
            what = "disk space" if all(group.on_disk for group in groups) else "memory"
            text = f"{format_bytes(min(added))} more {what} on {where}"
            if extra:
                text += ", and no constraints"
            return Remedy(description=text, patch=(*patch, *extra))

        whole = self._diagnosis.shardings.whole.bytes.max(axis=1).sum()
        whole += self._cost.fixed_bytes.max()
        start = -(-self._short // sum(group.world_size for group in groups))
        return self._least(make, start, min(4 * int(whole), MAX_MEMORY_BYTES // 2))

    def _cpu_group(self, name: str, on_disk: bool = False) -> Remedy | None:
        groups = self._cost.ranks.groups
        if any(group.compute_device == "cpu" and group.on_disk == on_disk for group in groups):
            return None
        while any(group.name == name for group in groups):
            name += "_"

        def make(size: int) -> Remedy:
            added = {"name": name, "compute_device": "cpu", "memory": _spelt((_rounded(size),))}
            added |= {"storage": "disk"} if on_disk else {}
            listed = [*self._request.topology.model_dump(mode="json")["device_groups"], added]
            text = f"a cpu device group of one rank with {format_bytes(_rounded(size))}"
            if on_disk:
                text = (
                    f"a disk group that serves {format_bytes(_rounded(size))} from the checkpoint"
                )
            change = Change(path="/topology/device_groups", value=listed)
            return Remedy(description=text, patch=(change,))

        most = min(2 * int(self._diagnosis.needs.sum()), MAX_MEMORY_BYTES // 2)
        return self._least(make, self._short, most)

    def _last_resort(self) -> Remedy | None:
        """Dropping all constraints, more memory everywhere, or both: for several faults at once."""
        every = range(len(self._cost.ranks.groups))
        patch = (Change(path="/constraints", value={}),)
        if not self._request.constraints:
            return self._more_memory(every)
        if self._works(free := Remedy(description="drop all constraints", patch=patch)):
            return free
        return self._more_memory(every) or self._more_memory(every, patch)


def _pointer(*steps: object) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def _rounded(size: int) -> int:
    """A size rounded up to a hundredth of its unit, which is what `format_bytes` writes."""
    unit = 1 << (max(size.bit_length() - 1, 0) // 10 * 10)
    return -(-size * 100 // unit) * unit // 100


def _writable(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if short_size(size) else _rounded(size) for size in sizes)


def _spelt(sizes: tuple[int, ...]) -> str | list[str]:
    """One size, or a list with one for each rank."""
    texts = [short_size(size) or f"{size}B" for size in sizes]
    return texts if texts[1:] else texts[0]
