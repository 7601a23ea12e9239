import random

import pytest
from torch import nn

import shardplan
from shardplan import InvalidRequestError, Request, evaluate
from shardplan_torch import describe, from_torchrec, to_torchrec
from tests.support import builders
from tests.support.builders import Table, column_wise, data_parallel, row_wise, table_wise
from tests.support.oracle import Oracle
from tests.support.stock_torchrec import run_on_stock, sharders

# isort: split
from torchrec.distributed import planner
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

GPU = {"name": "gpu", "compute_device": "cuda", "world_size": 3, "memory": "4GiB"}
HOST = {"name": "host", "compute_device": "cpu", "world_size": 4, "memory": "4GiB"}


def model_of(tables, pooled=True, **options):
    split = all(table.data_type.startswith("INT") for table in tables)
    source = builders.collection(tables, pooled, quant_state_dict_split_scale_bias=split, **options)
    return nn.ModuleDict({"m": source})


def request_for(model, groups=(GPU, HOST), **fields):
    fields = {"target": "torchrec", "topology": {"device_groups": list(groups)}} | fields
    return Request(model=describe(model), **fields)


def placed(request, placements):
    return evaluate(request, builders.groups_of(request.model, placements))


def check_on_stock(model, plan, tables):
    oracle, batch = Oracle(model.m), builders.random_batch(tables, 6)
    oracle.check(run_on_stock(model, plan, batch), batch)
    stock_plan, _ = to_torchrec(plan)
    assert evaluate(plan.request, from_torchrec(stock_plan, plan.request)).ranks == plan.ranks


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("data_type", ["INT8", "INT4", "INT2"])
def test_stock_runs_uneven_subset_and_mixed_placements(pooled, data_type):
    placements = {
        "on_cpu": table_wise(2),
        "on_cuda": table_wise(("gpu", 1)),
        "uneven": row_wise(0, 1, 2, 3, sizes=[1, 70, 9, 20]),
        "subset": row_wise(("gpu", 0), ("gpu", 2), sizes=[30, 70]),
        "whole": row_wise(1),
    }
    if pooled:
        placements |= {"columns": column_wise(3, 0, 3), "one": column_wise(("gpu", 2))}
    if data_type == "INT2":  # With an FP32 output, it is refused on cuda.
        placements = {name: p for name, p in placements.items() if isinstance(p[1][0], int)}
    tables = [Table(name, 100, 48, data_type, (name, "shared")) for name in placements]
    model = model_of(tables, pooled)
    check_on_stock(model, placed(request_for(model), placements), tables)


@pytest.mark.parametrize("seed", range(16))
def test_stock_runs_whatever_the_planner_offers_it(seed):
    rng, pooled = random.Random(seed), seed % 3 > 0
    tables = [
        table._replace(data_type=rng.choice(["INT8", "INT4", "INT2"]))
        for table in builders.random_tables(rng, pooled)
    ]
    model = model_of(tables, pooled)
    # Preferences push the planner towards every type, those that stock gets wrong included.
    preferred = rng.sample(["row_wise", "column_wise", "data_parallel"], rng.randint(1, 3))
    groups = ["host"] if tables[0].data_type == "INT2" else ["gpu", "host"]
    constraints = {"t0": {"device_group": rng.choice(groups)}}
    request = request_for(model, preferred_sharding_types=preferred, constraints=constraints)
    check_on_stock(model, shardplan.make_plan(request), tables)


@pytest.mark.parametrize(
    ("table", "pooled", "placement", "message"),
    [
        (Table("a", pooling="MEAN"), True, row_wise(0, 1), "adds up the means"),
        (Table("a"), True, row_wise(1, 0), "rising ranks"),
        (Table("a"), True, row_wise(("gpu", 0), 1), "one device group"),
        (Table("a"), True, data_parallel(0, 1), "no data_parallel"),
        (Table("a"), False, column_wise(0, 1), "no column-wise sequence"),
        (Table("a", data_type="FP16"), True, table_wise(0), "crash on FP16"),
    ],
)
def test_what_stock_gets_wrong_is_refused(table, pooled, placement, message):
    model = model_of([table], pooled)
    with pytest.raises(InvalidRequestError, match=f"'a'.*{message}"):
        placed(request_for(model), {"a": placement})
    ours = placed(request_for(model, target="shardplan"), {"a": placement})
    with pytest.raises(InvalidRequestError, match=f"'a'.*{message}"):
        to_torchrec(ours)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([HOST, HOST | {"name": "far"}], "'host' and 'far' are both cpu"),
        ([GPU, HOST | {"remote": True}], "'host' remotely"),
        ([HOST | {"local_world_size": 2}], "'host' spans several hosts"),
        ([GPU | {"devices": [1, 2, 3]}], "rank N on cuda:N"),
    ],
)
def test_a_topology_that_stock_cannot_express_is_refused_by_name(groups, message):
    with pytest.raises(InvalidRequestError, match=message):
        shardplan.make_plan(request_for(model_of([Table("a")]), groups))


def stock_plan_for(model, kinds, device="cuda", with_sharders=None):
    return planner.EmbeddingShardingPlanner(
        topology=planner.Topology(world_size=3, compute_device=device),
        constraints={
            name: planner.ParameterConstraints(sharding_types=[kind], min_partition=32)
            for name, kind in kinds.items()
        },
    ).plan(model, with_sharders or sharders())


@pytest.mark.parametrize(("device", "group"), [("cuda", "gpu"), ("cpu", "host")])
def test_a_plan_from_torchrec_s_planner_is_priced(device, group):
    kinds = {"a": "table_wise", "b": "row_wise", "c": "column_wise", "tiny": "row_wise"}
    model = model_of([Table(name, 2 if name == "tiny" else 90, 64) for name in kinds])
    stock_plan, request = stock_plan_for(model, kinds, device), request_for(model)
    placements = evaluate(request, from_torchrec(stock_plan, request)).placements()
    for name, kind in kinds.items():
        ranks = stock_plan.plan["m"][name].ranks[: 2 if name == "tiny" else None]
        assert placements["m", name].sharding_type == kind
        assert [(g, s.rank) for g, s in placements["m", name].shards] == [(group, r) for r in ranks]


def test_widths_that_torchrec_counts_in_stored_bytes_are_read_as_columns():
    tables = [Table(kind.lower(), 90, 32, kind) for kind in builders.DATA_TYPES]
    model, kinds = model_of(tables), {table.name: "table_wise" for table in tables}
    request = request_for(model, target="shardplan")
    stock_plan = stock_plan_for(model, kinds | {"int4": "row_wise", "fp16": "column_wise"})
    assert stock_plan.plan["m"]["int8"].sharding_spec.shards[0].shard_sizes == [90, 48]
    placements = evaluate(request, from_torchrec(stock_plan, request)).placements()
    widths = [[s.sizes[1] for _, s in placements["m", table.name].shards] for table in tables]
    assert widths == [[32], [32] * 3, [32], [16, 16], [32]]
    with pytest.raises(InvalidRequestError, match=r"'int4' into 64 columns.*split_scale_bias"):
        from_torchrec(stock_plan_for(model, kinds | {"int4": "column_wise"}), request)


def test_copies_in_a_plan_for_float_modules_are_read():
    model = nn.ModuleDict({"m": builders.float_collection([Table("a")])})
    stock_plan = stock_plan_for(
        model, {"a": "data_parallel"}, "cuda", [EmbeddingBagCollectionSharder()]
    )
    request = request_for(model, target="shardplan")
    (group,) = evaluate(request, from_torchrec(stock_plan, request)).groups
    assert (group.sharding_type, group.device_group, len(group.shards)) == (
        "data_parallel",
        "gpu",
        3,
    )


def test_a_stock_plan_that_cannot_be_read_says_why():
    model = model_of([Table("a")])
    stock_plan = stock_plan_for(model, {"a": "table_wise"}, "cpu")
    two = request_for(model, [HOST, HOST | {"name": "far"}], target="shardplan")
    assert from_torchrec(stock_plan, two, {"cpu": "far"})[0]["device_group"] == "far"
    for request, message in [
        (two, r"any of \['host', 'far'\]: pass device_groups"),
        (request_for(model, [GPU]), "on cpu; the topology has no such group"),
        (request_for(model_of([Table("b")])), "has table 'a' of module 'm'"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            from_torchrec(stock_plan, request)
    stock_plan.plan["m"]["a"].compute_kernel = "quant_uvm_caching"
    with pytest.raises(InvalidRequestError, match=r"'a'.*'quant_uvm_caching'"):
        from_torchrec(stock_plan, request_for(model))


def test_int2_with_an_fp32_output_is_not_handed_to_stock_on_cuda():
    model = builders.collection([builders.Table("t", data_type="INT2")])
    topology = {"device_groups": builders.MIXED_TOPOLOGY["device_groups"][:2]}
    to_torchrec(builders.plan_for(model, {"t": builders.table_wise(0)}, topology))
    with pytest.raises(InvalidRequestError, match="INT2 rows with an FP32 output"):
        to_torchrec(builders.plan_for(model, {"t": builders.table_wise(("gpu", 0))}, topology))
