"""What every plan must satisfy, worked out from its JSON alone, without the planner's code.

A table's placement is `(sharding type, [PlacedShard, ...])`, and a model's is a dict of those by
`(module path, table name)`.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

BITS = {"INT2": 2, "INT4": 4, "INT8": 8, "FP16": 16, "FP32": 32}
WIDTH_STEP = {"INT2": 16, "INT4": 8, "INT8": 4, "FP16": 2, "FP32": 1}
CUDA_ROW_BYTES = {"INT2": 1024, "INT4": 2048, "INT8": 4096, "FP16": 8192, "FP32": 8192}
LAYOUTS = {"row_wise": "partial", "column_wise": "shard_columns", "data_parallel": "shard_batch"}


class PlacedShard(NamedTuple):
    row: int
    column: int
    rows: int
    columns: int
    group: str
    rank: int

    @property
    def place(self):
        return self.group, self.rank


def placement_of(plan):
    found = {}
    for group in plan.groups:
        for stated in group.shards:
            sharding_type, shards = found.setdefault(
                (stated.module, stated.table), (group.sharding_type, [])
            )
            assert sharding_type == group.sharding_type, f"{stated.table} has two sharding types"
            shards.append(
                PlacedShard(*stated.offsets, *stated.sizes, group.device_group, stated.rank)
            )
    return {
        key: (str(sharding_type), sorted(shards)) for key, (sharding_type, shards) in found.items()
    }


def groups_of(placement):
    groups = {}
    for (module, table), (sharding_type, shards) in placement.items():
        for b in shards:
            groups.setdefault((sharding_type, b.group), []).append(
                {"module": module, "table": table, "rank": b.rank}
                | {"offsets": [b.row, b.column], "sizes": [b.rows, b.columns]}
            )
    return [
        {"sharding_type": sharding_type, "device_group": group, "shards": listed}
        for (sharding_type, group), listed in groups.items()
    ]


def _up(size, multiple):
    return -(-size // multiple) * multiple


def _listed(value, count=1):
    return value if isinstance(value, list) else [value] * count


def _size(value):
    return int(str(value).removesuffix("B"))


def _tiles(spans, total):
    ends = [0, *(start + size for start, size in spans)]
    return ends == [*(start for start, _ in spans), total] and all(size for _, size in spans)


class Spec:
    """One request, as plain data."""

    def __init__(self, request):
        self.data = data = request.model_dump(mode="json", exclude={"previous"})
        self.groups = {group["name"]: group for group in data["topology"]["device_groups"]}
        self.modules = {module["path"]: module for module in data["model"]["modules"]}
        self.tables = {(p, t["name"]): t for p, m in self.modules.items() for t in m["tables"]}
        self.capacity = {
            (name, rank): _size(memory) - _size(reserve)
            for name, group in self.groups.items()
            for rank, (memory, reserve) in enumerate(
                zip(
                    _listed(group["memory"], group["world_size"]),
                    _listed(group["reserve"], group["world_size"]),
                    strict=True,
                )
            )
        }
        globs = [key for key in data["constraints"] if re.search(r"[*?]", key)]
        self._globs = sorted(globs, key=lambda key: len(re.sub(r"[*?]", "", key)))
        self.rules = {key: self._rule(*key) for key in self.tables}

    def _rule(self, path, name):
        """Later keys are the more specific."""
        keys = [
            key
            for key in self._globs
            if re.fullmatch(
                re.escape(key).replace(r"\*", ".*").replace(r"\?", "."),
                f"{path}:{name}" if ":" in key else name,
            )
        ]
        rule = {}
        for key in (*keys, name, f"{path}:{name}"):
            constraint = self.data["constraints"].get(key, {})
            rule |= {field: value for field, value in constraint.items() if value is not None}
        return rule

    def shape(self, key):
        return self.tables[key]["num_embeddings"], self.tables[key]["embedding_dim"]

    def on_cuda(self, group):
        return self.groups[group]["compute_device"] == "cuda"

    def row_bytes(self, key, group, columns):
        bits = BITS[self.tables[key]["data_type"]]
        return _up(columns * bits // 8 + 4 * (bits <= 8), 16 if self.on_cuda(group) else 1)

    def weight_bytes(self, key, shard):
        return _up(shard.rows * self.row_bytes(key, shard.group, shard.columns), 128)

    def longest_batch(self, key, copies):
        """The ids of the longest batch that is promised, and the rows of its output."""
        table, module = self.tables[key], self.modules[key[0]]
        features, samples = len(table["feature_names"]), self.data["batch_size"] // copies
        most = table["max_pooling_factors"] or table["pooling_factors"]
        ids = samples * sum(_listed(most, features))
        return ids, samples * features if module["kind"] == "embedding_bag" else ids

    def least_buffer_bytes(self, key, shard, copies):
        """Those ids and that output, at their narrowest."""
        module, (ids, rows) = self.modules[key[0]], self.longest_batch(key, copies)
        return int(ids * 8 + rows * shard.columns * (4 if module["output_dtype"] == "FP32" else 2))

    def places(self, key):
        rule = self.rules[key]
        return [
            (group, rank)
            for group, rank in self.capacity
            if group in _listed(rule.get("device_group", group))
            and rank in rule.get("ranks", [rank])
        ]

    def covers(self, key, sharding_type, shards):
        rows, dim = self.shape(key)
        all_rows = all((b.row, b.rows) == (0, rows) for b in shards)
        all_columns = all((b.column, b.columns) == (0, dim) for b in shards)
        if sharding_type == "row_wise":
            return all_columns and _tiles([(b.row, b.rows) for b in sorted(shards)], rows)
        if len({b.group for b in shards}) != 1 or not all_rows:
            return False
        if sharding_type == "column_wise":
            return _tiles([(b.column, b.columns) for b in sorted(shards)], dim)
        count = len({b.place for b in shards}) if sharding_type == "data_parallel" else 1
        return all_columns and len(shards) == count

    def kernel_takes(self, key, group, columns):
        data_type = self.tables[key]["data_type"]
        stepped = columns % WIDTH_STEP[data_type] == 0
        if self.on_cuda(group):
            return stepped and self.row_bytes(key, group, columns) <= CUDA_ROW_BYTES[data_type]
        return stepped or columns == self.shape(key)[1]

    def stock_runs(self, key, sharding_type, shards):
        pooled, ranks = self.modules[key[0]]["kind"] == "embedding_bag", [b.rank for b in shards]
        pair = self.tables[key]["data_type"], self.modules[key[0]]["output_dtype"]
        if pair == ("INT2", "FP32") and any(self.on_cuda(b.group) for b in shards):
            return False
        if sharding_type == "row_wise":
            mean = pooled and self.tables[key]["pooling"] == "MEAN"
            return not mean and len({b.group for b in shards}) == 1 and ranks == sorted(set(ranks))
        if sharding_type == "column_wise":
            return pooled and len({b.columns for b in shards}) == 1
        return sharding_type == "table_wise"

    def fault(self, key, sharding_type, shards):
        """Why one table may not be placed so, memory and colocation aside."""
        rule = self.rules[key]
        if not self.covers(key, sharding_type, shards):
            return "not covered"
        if not all(self.kernel_takes(key, b.group, b.columns) for b in shards):
            return "a kernel would refuse it"
        rows = Counter()
        for b in shards:
            rows[b.place, b.column] += b.rows * self.on_cuda(b.group)
        if max(rows.values()) >= 2**31:
            return "a kernel would cut its ids"
        if sharding_type not in rule.get("sharding_types", [sharding_type]) or not all(
            (b.place in self.capacity and b.rank in rule.get("ranks", [b.rank]))
            and b.group in _listed(rule.get("device_group", b.group))
            for b in shards
        ):
            return "against its constraints"
        if self.data["target"] == "torchrec" and not self.stock_runs(key, sharding_type, shards):
            return "stock would not run it"
        return None

    def colocated(self, placement):
        used = {}
        for key, (_, shards) in placement.items():
            if "colocate" in self.rules[key]:
                used.setdefault(self.rules[key]["colocate"], set()).update(b.place for b in shards)
        return all(len(places) == 1 for places in used.values())

    def can_be_cut(self, key, sharding_type):
        """Whether its shape and constraints allow two shards of this type."""
        (rows, dim), places = self.shape(key), self.places(key)
        if sharding_type == "column_wise":
            step = WIDTH_STEP[self.tables[key]["data_type"]]
            return dim % step == 0 and dim > step
        counts = Counter(group for group, _ in places if self.kernel_takes(key, group, dim))
        spans_groups = sharding_type == "row_wise" and self.data["target"] != "torchrec"
        ranks = counts.total() if spans_groups else max(counts.values(), default=0)
        return (
            ranks > 1
            and "colocate" not in self.rules[key]
            and (rows > 1 or sharding_type != "row_wise")
        )


def check_plan(plan, searched=True):
    """`searched`: it came from `make_plan`, which promises more than `evaluate`."""
    spec, placement = Spec(plan.request), placement_of(plan)
    assert placement.keys() == spec.tables.keys()
    for key, (sharding_type, shards) in placement.items():
        assert spec.fault(key, sharding_type, shards) is None, (
            key,
            spec.fault(key, sharding_type, shards),
            shards,
        )
        if searched and sharding_type != "table_wise" and spec.can_be_cut(key, sharding_type):
            assert len(shards) > 1, (key, sharding_type)
    assert spec.colocated(placement)
    pairs = [(group.sharding_type, group.device_group) for group in plan.groups]
    assert len(set(pairs)) == len(pairs)
    assert all(group.shards for group in plan.groups)
    _check_memory(plan, spec, placement)
    _check_calls(spec, placement)
    slowest_us = max(rank.latency_us for rank in plan.ranks)
    assert math.isclose(plan.latency_us, slowest_us + plan.gather_us, abs_tol=3e-6)
    assert 0 <= plan.lower_bound_us <= plan.latency_us
    assert {(output.module, output.table): output.layout for output in plan.outputs} == {
        key: LAYOUTS[sharding_type] if len(shards) > 1 else "single"
        for key, (sharding_type, shards) in placement.items()
    }


def _check_calls(spec, placement):
    elements = Counter()
    for key, (sharding_type, shards) in placement.items():
        copies = tuple(b.place for b in shards) if sharding_type == "data_parallel" else ()
        pooled = spec.modules[key[0]]["kind"] == "embedding_bag"
        for b in shards:
            call = b.place, key[0], copies[1:] and copies, pooled or b.columns
            rows = spec.longest_batch(key, len(copies) or 1)[1]
            elements[call] += rows * b.columns * spec.on_cuda(b.group)
    assert max(elements.values()) < 2**31


def _check_memory(plan, spec, placement):
    weights, buffers = Counter(), Counter()
    for group in plan.groups:
        for stated in group.shards:
            key = stated.module, stated.table
            shard = PlacedShard(*stated.offsets, *stated.sizes, group.device_group, stated.rank)
            assert stated.bytes == spec.weight_bytes(key, shard), stated
            copies = len(placement[key][1]) if group.sharding_type == "data_parallel" else 1
            weights[shard.place] += stated.bytes
            buffers[shard.place] += spec.least_buffer_bytes(key, shard, copies)
    assert [(rank.device_group, rank.rank) for rank in plan.ranks] == list(spec.capacity)
    for rank, (place, capacity) in zip(plan.ranks, spec.capacity.items(), strict=True):
        assert (rank.weight_bytes, rank.capacity_bytes) == (weights[place], capacity), rank
        assert buffers[place] <= rank.buffer_bytes <= capacity - rank.weight_bytes, rank
        assert weights[place] or rank.latency_us == 0, rank


def moved_bytes(spec, key, shards, before):
    """Of each shard's bytes, the part whose elements its rank held in none of `before`."""
    moved = 0
    for new in shards:
        held = sum(
            max(min(new.row + new.rows, old.row + old.rows) - max(new.row, old.row), 0)
            * max(
                min(new.column + new.columns, old.column + old.columns)
                - max(new.column, old.column),
                0,
            )
            for old in before
            if old.place == new.place
        )
        area = new.rows * new.columns
        moved += spec.weight_bytes(key, new) * (area - held) // area
    return moved
