import copy
import enum
import json
import pickle

import numpy as np
import pytest
from pydantic import ValidationError

from shardplan import Request, Topology
from tests.support.documents import full_request, group, plan_of, refusal, request, table

TABLE = "model.modules[0].tables[0]"
GROUP = "topology.device_groups[0]"


def test_defaults_are_filled_in():
    filled = json.loads(Request.parse(request(groups=[group("h"), group("g", "cuda")])).to_json())
    module = filled["model"]["modules"][0]
    assert module["output_device"] == {"device_group": "g", "rank": 0}
    assert (module["is_weighted"], module["output_dtype"]) == (False, "FP32")
    assert module["tables"][0] == table(
        "a",
        data_type="INT8",
        feature_names=["a"],
        pooling="SUM",
        pooling_factors=1,
        max_pooling_factors=1,
        access_cdf=None,
    )
    host, gpu = filled["topology"]["device_groups"]
    assert (host["hardware"]["preset"], host["devices"], host["reserve"]) == ("cpu", None, 0)
    assert (gpu["hardware"]["preset"], gpu["devices"], gpu["memory"]) == ("a100", [0], 16 * 2**30)


def test_every_way_in_and_out_gives_an_equal_request():
    made = Request.parse(full_request())
    others = [
        Request(**full_request()),
        Request(**dict(made)),
        Request.model_validate(made.model_dump()),
        Request.model_validate_json(made.to_json()),
        pickle.loads(pickle.dumps(made)),
        copy.deepcopy(made),
    ]
    for other in others:
        assert (other, hash(other), other.to_json()) == (made, hash(made), made.to_json())
        assert other.rules() == made.rules()


def test_spelling_and_order_do_not_change_the_plan():
    one = request(
        [table("a", feature_names=["x", "y"], pooling_factors=2), table("b", pooling_factors=0)],
        [group("gpu", "cuda", world_size=2), group("host")],
        constraints={
            "a": {"device_group": "gpu", "ranks": [0, 1]},
            "b": {"device_group": ["gpu", "host"], "sharding_types": ["table_wise", "row_wise"]},
        },
    )
    torchrec_type = enum.Enum("DataType", {"INT8": "INT8"})
    other = request(
        [
            table("a", feature_names=("x", "y"), pooling_factors=[2, "2.0"], access_cdf=[]),
            table("b", pooling_factors=-0.0, data_type=torchrec_type.INT8),
        ],
        [
            group("gpu", "CUDA", world_size=np.int64(2), memory=["16Gi", 2**34], hardware="A100"),
            group("host", hardware={}),
        ],
        constraints={
            "b": {"sharding_types": ["ROW_WISE", "table-wise"], "device_group": ["host", "gpu"]},
            "a": {"ranks": [1, 0, 1], "device_group": ["gpu"]},
        },
        preferred_sharding_types=[],
    )
    assert plan_of(dict(reversed(other.items()))).to_json() == plan_of(one).to_json()


def test_a_request_cannot_be_changed():
    data = full_request()
    made = Request.parse(data)
    before = made.to_json()
    data["constraints"]["a"]["ranks"].clear()
    made.rules().clear()
    with pytest.raises(ValidationError, match="frozen"):
        made.model.modules[0].tables[0].name = "other"
    for change in (lambda c: c.clear(), lambda c: c.pop("a"), lambda c: c.update(b=c["a"])):
        with pytest.raises(TypeError, match="frozen"):
            change(made.constraints)
    with pytest.raises(TypeError, match="frozen"):
        Request.parse(request()).constraints["a"] = made.constraints["a"]
    assert (made.to_json(), len(made.rules())) == (before, 2)


def test_parts_are_not_changed_by_the_request_that_takes_them():
    first = Request.parse(request())
    bare = type(first.model).model_validate(request()["model"])
    on_cpu = Request(model=bare, topology=Topology(device_groups=[group("only")]))
    assert on_cpu.model.modules[0].output_device.device_group == "only"
    assert bare.modules[0].output_device is None


@pytest.mark.parametrize(
    ("fields", "path", "words"),
    [
        ({"num_embeddings": 0}, "num_embeddings", "at least 1, not 0"),
        ({"num_embeddings": True}, "num_embeddings", "must be a number, not true"),
        ({"num_embeddings": 1.5}, "num_embeddings", "whole number"),
        ({"data_type": "INT32"}, "data_type", "the choices are '"),
        ({"data_type": "fp64"}, "data_type", "the choices are '"),
        ({"data_type": "INT4", "embedding_dim": 3}, "embedding_dim", "multiple of 2"),
        ({"poolling": "SUM"}, "poolling", "unknown field; did you mean 'pooling'?"),
        ({"feature_names": ["x", "x"]}, "feature_names[1]", "duplicate feature 'x'"),
        ({"feature_names": "x, y"}, "feature_names", "must be a list"),
        ({"pooling_factors": [1, 2]}, "pooling_factors", "2 numbers for 1 features"),
        ({"pooling_factors": [-1]}, "pooling_factors[0]", "at least 0"),
        ({"pooling_factors": float("nan")}, "pooling_factors", "finite"),
        ({"pooling_factors": 3, "max_pooling_factors": 0}, "max_pooling_factors", "below the mean"),
        (
            {"feature_names": ["x", "y"], "pooling_factors": [1, 9], "max_pooling_factors": 8},
            "max_pooling_factors",
            "8 is below the mean of 9 that pooling_factors gives 'y'",
        ),
        ({"access_cdf": [[10, 0.5], [10, 0.6]]}, "access_cdf[1]", "rows must rise"),
        ({"access_cdf": [[10, 0.5], [20, 0.4]]}, "access_cdf[1]", "cannot fall"),
        ({"access_cdf": [[1001, 0.5]]}, "access_cdf[0]", "more than the table's 1000"),
        ({"access_cdf": [[1000, 0.5]]}, "access_cdf[0]", "a share of 1"),
        ({"access_cdf": [[10, 80]]}, "access_cdf[0][1]", "limit of 1"),
        ({"name": "a\0"}, "name", "NUL"),
        ({"name": "\ud800"}, "name", "surrogate"),
        ({"name": False}, "name", "put it in quotes"),
    ],
)
def test_a_wrong_table_is_refused_at_its_field(fields, path, words):
    (problem,) = refusal(Request.parse, request([table("a") | fields])).problems
    assert problem.path == f"{TABLE}.{path}"
    assert words in problem.message


@pytest.mark.parametrize(
    ("fields", "path", "words"),
    [
        ({"memory": 16}, "memory", "16 needs a unit, such as 16GiB"),
        ({"memory": ["16GiB", "16"]}, "memory[1]", "needs a unit"),
        ({"reserve": 2}, "reserve", "needs a unit"),
        ({"memory": "16G"}, "memory", "write 16GiB or 16GB"),
        ({"memory": "024MiB"}, "memory", "has leading zeros"),
        ({"memory": ["1GB"] * 3}, "memory", "3 entries for a world_size of 2"),
        ({"reserve": [0, "17GiB"]}, "reserve", "1.00 GiB more than the memory of rank 1"),
        ({"devices": [0]}, "devices", "1 entries for a world_size of 2"),
        ({"devices": [1, 1]}, "devices", "cuda:1 is both rank 0 of 'g' and rank 1 of 'g'"),
        ({"devices": [0, 0], "remote": True}, "devices", "overlap"),
        ({"devices": [0, 1], "compute_device": "cpu"}, "devices", "this is a cpu group"),
        ({"compute_device": "cude", "hardware": "t4"}, "compute_device", "did you mean 'cuda'?"),
        ({"hardware": "a1000"}, "hardware", "did you mean 'a100'?"),
        ({"hardware": "cpu"}, "hardware", "not a preset for compute_device cuda"),
        (
            {"hardware": {"preset": "t4"}, "compute_device": "cpu"},
            "hardware.preset",
            "not a preset",
        ),
        ({"hardware": {"lanch_us": 1}}, "hardware.lanch_us", "did you mean 'launch_us'?"),
        ({"hardware": {"host_link": {"gb_per_s": 0}}}, "hardware.host_link.gb_per_s", "at least"),
        ({"remote": 1}, "remote", "true or false"),
    ],
)
def test_a_wrong_group_is_refused_at_its_field(fields, path, words):
    groups = [group("g", "cuda", world_size=2) | fields]
    (problem,) = refusal(Request.parse, request(groups=groups)).problems
    assert problem.path == f"{GROUP}.{path}"
    assert words in problem.message


@pytest.mark.parametrize(
    ("fields", "path", "words"),
    [
        ({"tables": []}, "tables", "empty"),
        ({"tables": [table("a"), table("a")]}, "tables[1].name", "duplicate table 'a'"),
        ({"kind": "embedding", "is_weighted": True}, "is_weighted", "only an embedding_bag"),
        ({"output_device": {"device_group": "gpo"}}, "output_device.device_group", "mean 'gpu'?"),
        ({"output_device": {"device_group": "gpu", "rank": 4}}, "output_device.rank", "no rank 4"),
    ],
)
def test_a_wrong_module_is_refused_at_its_field(fields, path, words):
    data = request()
    data["model"]["modules"][0] |= fields
    (problem,) = refusal(Request.parse, data).problems
    assert problem.path == f"model.modules[0].{path}"
    assert words in problem.message


def test_names_of_groups_and_paths_of_modules_are_unique():
    assert "duplicate group name 'g'" in str(refusal(Topology, device_groups=[group("g")] * 2))
    data = request()
    data["model"]["modules"] *= 2
    assert "duplicate module path 'sparse'" in str(refusal(Request.parse, data))


def test_faults_are_reported_together_and_once():
    misspelt = {"name": "a", "num_embedings": 5, "embedding_dim": 8}
    data = request([misspelt, {"name": "b", "embedding_dim": 8}], [group("g", memory=1)], batch=4)
    for build in (Request.parse, Request.model_validate, lambda fields: Request(**fields)):
        assert [problem.path for problem in refusal(build, data).problems] == [
            "batch",
            f"{TABLE}.num_embedings",
            "model.modules[0].tables[1].num_embeddings",
            f"{GROUP}.memory",
        ]


def test_cuda_indices_count_on_over_local_groups():
    groups = [
        group("a", "cuda", world_size=2),
        group("far", "cuda", world_size=4, local_world_size=2, remote=True),
        group("b", "cuda", devices=[5]),
        group("c", "cuda", world_size=2),
    ]
    devices = [one.devices for one in Topology(device_groups=groups).device_groups]
    assert devices == [(0, 1), (0, 1, 0, 1), (5,), (6, 7)]
    error = refusal(Topology, device_groups=[*groups, group("d", "cuda", devices=[1])])
    assert "cuda:1 is both rank 1 of 'a' and rank 0 of 'd'" in str(error)


def hardware(given):
    topology = Topology(device_groups=[group("g", "cuda", hardware=given)])
    return topology.device_groups[0].hardware.model_dump()


def test_inline_figures_replace_only_their_own():
    expected = hardware("t4")
    expected["launch_us"], expected["host_link"]["gb_per_s"] = 1.5, 3
    assert hardware({"preset": "t4", "launch_us": 1.5, "host_link": {"gb_per_s": 3}}) == expected
    assert hardware("t4") != expected
    assert hardware({"launch_us": 1.5}) == hardware("a100") | {"launch_us": 1.5}


def test_complete_figures_may_have_any_name():
    figures = hardware("t4") | {"preset": "next year's"}
    assert hardware(figures) == figures
    del figures["launch_us"]
    assert "no hardware preset is named" in str(refusal(hardware, figures))


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ("16 GiB", 2**34),
        ("16Gi", 2**34),
        ("16gib", 2**34),
        ("16\xa0GiB", 2**34),
        ("16gb", 16 * 10**9),
        ("6.1GB", 6_100_000_000),
        ("1.5 TiB", 3 * 2**39),
        ("0.1KiB", 102),
        ("16B", 16),
        (4096, 4096),
        ("20_000", 20_000),
        (1.6e10, 16 * 10**9),
    ],
)
def test_sizes(given, count):
    topology = Topology(device_groups=[group("g", memory=given)])
    assert topology.device_groups[0].memory == count
    assert Topology.parse(topology.model_dump()) == topology
    assert Topology.model_validate_json(topology.to_json()) == topology


@pytest.mark.parametrize("name", ["gpu", "other"])
def test_a_default_output_device_follows_the_topology(name):
    first = Request.parse(request(groups=[group("gpu")]))
    groups = [group("gpu" if name == "other" else "host"), group(name, "cuda")]
    fresh = Request.parse(request(groups=groups))
    assert fresh.model.modules[0].output_device.device_group == name
    for old in (
        first,
        pickle.loads(pickle.dumps(first)),
        first.model_copy(update={"batch_size": 256}),
    ):
        assert Request(model=old.model, topology=fresh.topology) == fresh
        assert old.model_copy(update={"topology": fresh.topology}) == fresh


def test_an_output_device_that_was_given_stays():
    data = request(groups=[group("host")])
    data["model"]["modules"][0]["output_device"] = {"device_group": "host"}
    topology = {"device_groups": [group("gpu", "cuda"), group("host")]}
    moved = Request.parse(data).model_copy(update={"topology": topology})
    assert moved.model.modules[0].output_device.device_group == "host"


def test_the_defaults_of_a_table_and_a_group_follow_a_change_too():
    def parsed(spec, devices):
        made = Request.parse(request([spec], [devices]))
        return made.model.modules[0].tables[0], made.topology.device_groups[0]

    spec, devices = table("a", pooling_factors=5), group("g", "cuda", reserve="512B")
    old_table, old_group = parsed(spec, devices)
    for change in ({"name": "b"}, {"pooling_factors": 2}, {"pooling_factors": 9}):
        assert old_table.model_copy(update=change) == parsed(spec | change, devices)[0]
    for change in ({"world_size": 4}, {"compute_device": "cpu"}):
        assert parsed(spec, old_group.model_copy(update=change)) == parsed(spec, devices | change)
    after = Request.parse(request(groups=[group("first", "cuda"), old_group]))
    assert after.topology.device_groups[1].devices == (1,)


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"constraints": {"a": {"device_group": "cpu"}}}, "'host'"),
        ({"constraints": {"a": {"device_group": "CUDA"}}}, "'gpu'"),
        ({"constraints": {"a": {"device_group": "cpus"}}}, None),
        ({"constraints": {"a": {"exclude_ranks": [0]}}}, None),
        ({"constraints": {"a": {"forbidden_sharding_types": ["row_wise"]}}}, None),
        ({"preferred_sharding_types": "table_row_wise"}, "'row_wise'"),
        ({"preferred_sharding_types": "ShardingType.TABLE_COLUMN_WISE"}, "'column_wise'"),
        ({"preferred_sharding_types": "col_wise"}, "'column_wise'"),
        ({"preferred_sharding_types": "model_parallel"}, None),
        ({"groups": [group("g", "gpu")]}, "'cuda'"),
        ({"groups": [group("g", "tpu")]}, None),
        ({"groups": [group("gpu")], "constraints": {"a": {"device_group": "cpu0"}}}, None),
        ({"tables": [table("a", min_pooling_factors=1)]}, None),
        ({"tables": [table("a", data_type="BF16")]}, None),
        ({"tables": [table("a", maxPoolingFactor=1)]}, "'max_pooling_factors'"),
    ],
)
def test_a_hint_never_has_another_meaning(fields, hint):
    data = request(**{"groups": [group("gpu", "cuda"), group("host")], **fields})
    message = refusal(Request.parse, data).problems[0].message
    assert message.partition("did you mean ")[2] == (f"{hint}?" if hint else "")


@pytest.mark.parametrize(
    ("memory", "reserve", "sizes"),
    [
        ("20GB", "10%", "2GB"),
        ("1001B", " 2.5 %", "26B"),
        (["20GB", "10GB"], "10%", ["2GB", "1GB"]),
        ("20GB", ["100%", "1GB"], ["20GB", "1GB"]),
        (["20GB", "10GB"], [0, "50%"], [0, "5GB"]),
    ],
)
def test_a_reserve_may_be_a_share_of_the_memory(memory, reserve, sizes):
    share, plain = (
        Request.parse(request(groups=[group("g", world_size=2, memory=memory, reserve=given)]))
        for given in (reserve, sizes)
    )
    assert share.to_json() == plain.to_json()


@pytest.mark.parametrize("reserve", ["101%", "-1%", "1,5%", "%", ["1%"] * 3])
def test_a_wrong_share_is_refused(reserve):
    data = request(groups=[group("g", world_size=2, reserve=reserve)])
    assert [p.path for p in refusal(Request.parse, data).problems] == [f"{GROUP}.reserve"]
