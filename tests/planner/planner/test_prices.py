"""What the cost model makes of a placement: its latency and its throughput."""

import pytest

from shardplan import InvalidRequestError, evaluate, make_plan
from shardplan._schema.hardware import Hardware
from tests.support.requests import (
    changed,
    group,
    placed,
    request,
    rows,
    shard,
    table,
    whole,
    workers,
)

BUSY = [table(name, 10**6, pooling_factors=200) for name in "tu"]


def priced(tables, groups, places, module=None, **more):
    """Each table whole, on its `(group, rank)`."""
    shards = [
        placed(
            "table_wise", name, whole(t["name"], rank, [t["num_embeddings"], t["embedding_dim"]])
        )
        for t, (name, rank) in zip(tables, places, strict=True)
    ]
    return evaluate(request(tables, groups, module, **more), shards, bound=False)


def test_a_link_costs_more_the_further_it_goes():
    groups = [group("gpu", 4, local_world_size=2)]
    here, peer, other_host, same = (
        priced([table("t")], groups, [("gpu", rank)]).latency_us for rank in range(4)
    )
    assert here < peer < other_host == same


def test_gpus_work_in_parallel_and_each_is_started_in_turn():
    groups = [group("gpu", 3, hardware={"launch_us": 1000, "start_us": 300})]
    apart, together = (priced(BUSY, groups, [("gpu", 1), ("gpu", rank)]) for rank in (2, 1))
    idle, first, second = (rank.latency_us for rank in apart.ranks)
    assert (idle, first) == (0, second)
    assert first < together.ranks[1].latency_us < 2 * first - 999
    assert apart.gather_us == pytest.approx(together.gather_us + 300)


def test_local_cpu_ranks_take_as_long_as_one_with_their_cores():
    def latency_us(groups, second):
        return priced(BUSY, groups, [("a", 0), second]).latency_us

    one = latency_us([group("a", cores=2)], ("a", 0))
    assert latency_us([group("a", 2)], ("a", 1)) == pytest.approx(one, rel=1e-3)
    assert latency_us([group("a"), group("b")], ("b", 0)) == pytest.approx(one, rel=1e-3)
    assert latency_us([group("a", 2, cores=2, local_world_size=1)], ("a", 1)) == pytest.approx(
        one, rel=1e-3
    )
    assert 1.3 * one < latency_us([group("a", 2, cores=1)], ("a", 1)) < 2 * one


def test_cores_speed_up_only_a_call_that_is_large_enough_to_wake_threads():
    def gain(batch_size):
        few, many = (
            priced(BUSY, [group("a", cores=cores)], [("a", 0)] * 2, batch_size=batch_size)
            for cores in (1, 16)
        )
        return few.latency_us / many.latency_us

    assert gain(8) == 1 < gain(256) < gain(4096) < 16


def test_workers_share_their_hosts_cores():
    def time_us(cores):
        return (
            priced(BUSY, [workers("far", 2, cores=cores)], [("far", 0), ("far", 1)])
            .ranks[0]
            .latency_us
        )

    assert time_us(1) > 1.9 * time_us(None) == 1.9 * time_us(2)


@pytest.mark.parametrize(
    ("groups", "in_turn"), [([workers("g", 2)], True), ([group("gpu", 2)], False)]
)
def test_modules_wait_for_their_workers_and_not_for_gpus_that_keep_the_output(groups, in_turn):
    name = groups[0]["name"]
    modules = [{"path": t["name"], "kind": "embedding_bag", "tables": [t]} for t in BUSY]
    asked = changed(request(BUSY, groups), model={"modules": modules})
    apart, together = (
        evaluate(
            asked,
            [
                placed(
                    "table_wise",
                    name,
                    *(
                        shard(t, r, [0, 0], [10**6, 16], t)
                        for t, r in zip("tu", ranks, strict=True)
                    ),
                )
            ],
            bound=False,
        ).latency_us
        for ranks in ((0, 1), (1, 1))
    )
    assert (apart == pytest.approx(together)) == in_turn


@pytest.mark.parametrize(
    ("shapes", "kernels"),
    [
        ([("INT8", 124)], 1),
        ([("INT8", 128)], 2),
        ([("INT8", 16), ("INT8", 512)], 4),
        ([("INT8", 128), ("FP16", 128), ("FP32", 256)], 5),
    ],
)
def test_a_cuda_call_launches_a_kernel_for_each_type_and_size_class(shapes, kernels):
    tables = [table(f"t{i}", dim=dim, data_type=kind) for i, (kind, dim) in enumerate(shapes)]
    slow, free = (
        priced(tables, [group("gpu", hardware={"kernel_us": us})], [("gpu", 0)] * len(tables))
        for us in (100, 0)
    )
    assert slow.latency_us - free.latency_us == pytest.approx(100 * (kernels - 1))


def test_a_gpu_is_sent_four_bytes_an_id_and_reads_padded_rows():
    def added_us(slow):
        fast = {"host_link": {"gb_per_s": 1e9}, "read_gb_per_s": 1e9, "cache_bytes": 0}
        groups = ([group("gpu", hardware=fast | more)] for more in (slow, {}))
        slower, base = (priced(BUSY[:1], each, [("gpu", 0)], batch_size=1000) for each in groups)
        return slower.latency_us - base.latency_us

    assert added_us({"host_link": {"gb_per_s": 1}}) == pytest.approx(4 * (200 + 1))
    assert added_us({"read_gb_per_s": 1}) == pytest.approx(32 * 200)


NOT_PRICES = {"preset", "measured", "kernel_us", "copy_us", "peer_link", "host_link"}
SLOWER = {"cache_bytes": 0, "cache_reach": 1, "thread_gain": 0, "network_link": {"latency_us": 1e4}}
SLOWER["disk"] = {"page_us": 1e4}


@pytest.mark.parametrize("figure", sorted(Hardware.model_fields.keys() - NOT_PRICES))
def test_each_hardware_figure_is_priced(figure):
    def latency_us(hardware):
        halves = placed("row_wise", "far", rows(0, 10**6), rows(10**6, 10**7, 1))
        tables = [table("t", 10**7, data_type="INT4", pooling_factors=1000), table("u")]
        modules = [
            {"path": "sparse", "kind": "embedding_bag", "tables": tables[:1]},
            {"path": "other", "kind": "embedding", "tables": tables[1:]},
        ]
        storage = "disk" if figure == "disk" else "memory"
        groups = [group("far", 2, remote=True, cores=4, hardware=hardware, storage=storage)]
        asked = changed(request(tables, groups), model={"modules": modules})
        other = placed("table_wise", "far", whole("u", module="other"))
        return evaluate(asked, [halves, other], bound=False).latency_us

    slower = SLOWER.get(figure, 0.01 if figure.endswith("_per_s") else 1e4)
    assert latency_us({figure: slower}) > latency_us("cpu")


@pytest.mark.parametrize(
    ("groups", "batch_size", "limit"),
    [
        ([group("a", cores=8)], 4096, "the launcher's cores"),
        ([group("a", cores=8)], 1, "the launcher's Python"),
        ([group("a", remote=True)], 4096, "rank 0 of 'a'"),
    ],
)
def test_throughput_names_its_limit_and_is_no_less_than_one_callers(groups, batch_size, limit):
    plan = priced(BUSY, groups, [("a", 0)] * 2, batch_size=batch_size)
    assert plan.limited_by == limit
    one_caller = 1e6 * batch_size / plan.latency_us
    assert one_caller * 0.999 <= plan.samples_per_s < 2 * one_caller


def test_a_plan_says_whether_the_groups_in_use_were_measured():
    groups = [group("a", hardware={"measured": True}), group("b")]
    assert priced(BUSY, groups, [("a", 0), ("a", 0)]).figures == "measured"
    assert priced(BUSY, groups, [("a", 0), ("b", 0)]).figures == "assumed"


def test_a_cuda_group_has_no_cores():
    with pytest.raises(InvalidRequestError, match=r"device_groups\[0\].cores: are a cpu group's"):
        request(BUSY, [group("gpu", cores=4)])


@pytest.mark.parametrize(
    ("module", "ids", "batch_size", "device", "row_bytes"),
    [
        ({"kind": "embedding"}, 3, 1024, "cpu", 3 * 132),
        (None, 1, 1024, "cpu", 132),
        (None, 20, 1024, "cpu", 512),
        (None, 1, 8, "cpu", 512),  # which would save too little
        (None, 1, 1024, "cuda", 512),
    ],
)
def test_a_workers_link_carries_stored_rows_where_those_are_smaller(
    module, ids, batch_size, device, row_bytes
):
    def gather_us(gb_per_s):
        far = {"name": "far", "compute_device": device, "memory": "8GiB", "remote": True}
        far["hardware"] = {"message_gb_per_s": gb_per_s}
        tables = [table("t", 1000, 128, pooling_factors=ids)]
        return priced(tables, [far], [("far", 0)], module, batch_size=batch_size).gather_us

    assert gather_us(0.0005) - gather_us(0.001) == pytest.approx(batch_size * row_bytes, rel=1e-3)


def test_rows_that_a_batch_reads_again_do_not_miss_however_many_tables_there_are():
    def miss_us(length):
        tables = [table(f"t{i}", 2000, pooling_factors=length) for i in range(100)]
        hardware = {"cache_bytes": 1 << 20, "cache_reach": 1}
        slow, quick = (
            priced(tables, [group("a", hardware=hardware | {"miss_ns": ns})], [("a", 0)] * 100)
            for ns in (100, 0)
        )
        return slow.latency_us - quick.latency_us

    assert 0.5 * 100 * 2000 * 0.1 < miss_us(100) < 100 * 2000 * 0.1
    assert miss_us(200) == pytest.approx(miss_us(100), rel=0.01)


def step_us(step, place, length=10):
    groups = [group("host", cores=1), workers("far")]
    with_it, without = (
        priced([table("t", pooling_factors=length, steps=steps)], groups, [(place, 0)])
        for steps in ([step], [])
    )
    return with_it.latency_us - without.latency_us


@pytest.mark.parametrize("step", ["mch", "mpzch", "processor"])
def test_a_step_costs_the_launcher_the_same_wherever_its_table_is(step):
    assert step_us(step, "host", 100) > step_us(step, "host") > 10
    assert step_us(step, "far") == pytest.approx(step_us(step, "host"))


def test_an_order_costs_only_outside_the_launchers_memory():
    assert step_us("order", "host") == 0 < step_us("order", "far")


@pytest.mark.parametrize("steps", [["mhc"], ["mch", "mch"]])
def test_unknown_and_repeated_steps_are_refused(steps):
    with pytest.raises(InvalidRequestError, match=r"steps\[.*'mch'"):
        request([table("t", steps=steps)], [group("host")])


@pytest.mark.parametrize("place", ["gpu", "far"])
def test_each_module_pays_for_a_launch_or_a_round_trip_of_its_own(place):
    tables = [table(f"t{index}") for index in range(9)]
    groups = [group("host"), group(place, remote=place == "far")]
    one = request(tables, groups, constraints={"*": {"device_group": place}})
    modules = [{"path": t["name"], "kind": "embedding_bag", "tables": [t]} for t in tables]
    many = changed(one, model={"modules": modules})
    hardware = one.topology.group(place).hardware
    each_us = hardware.start_us + (hardware.message_us + hardware.worker_us) * (place == "far")
    assert make_plan(many).latency_us > make_plan(one).latency_us + 8 * each_us
