"""Device groups with `storage: disk`: their fields, their prices, and what is placed on them."""

import json

import pytest

from shardplan import InvalidRequestError, NoPlanError, Plan, Request, diff, evaluate, make_plan
from shardplan._schema import concise
from tests.support.brute_force import BruteForce, check_against_brute_force
from tests.support.checker import check_plan
from tests.support.pictures import drawn, words
from tests.support.requests import (
    GB,
    changed,
    check_refusal,
    group,
    offers,
    placed,
    planned,
    random_request,
    refused,
    request,
    sized,
    small_request,
    table,
    where,
    whole,
)

HOST = group("host")


def disk(name="nvme", memory="4TiB", **more):
    return group(name, memory=memory, storage="disk", **more)


def on_disk(spec, batch_size=256, **more):
    shard = whole(spec["name"], 0, [spec["num_embeddings"], spec["embedding_dim"]])
    asked = request([spec], [HOST, disk(**more)], batch_size=batch_size)
    return evaluate(asked, [placed("table_wise", "nvme", shard)], bound=False)


def pages_read(spec, page_cache):
    """How many pages a batch is priced for."""
    free, dear = (
        on_disk(spec, page_cache=page_cache, hardware={"disk": {"page_us": us}}) for us in (0, 1)
    )
    return dear.latency_us - free.latency_us


@pytest.mark.parametrize(
    ("given", "path", "text"),
    [
        (group("gpu", storage="disk"), "storage", "for a cpu group"),
        (group("host", page_cache="1GiB"), "page_cache", "storage: disk"),
        (group("host", storage="nvme"), "storage", "did you mean 'disk'"),
        (disk(hardware={"disk": 0}), "hardware.disk", "must be a mapping"),
        (disk(page_cache=8), "page_cache", "needs a unit"),
        (disk(hardware={"disk": {"page_ns": 1}}), "hardware.disk.page_ns", "page_us"),
    ],
)
def test_wrong_fields_are_named(given, path, text):
    with pytest.raises(InvalidRequestError, match=text) as caught:
        request([table("t")], [given])
    assert caught.value.problems[0].path == f"topology.device_groups[0].{path}"


def test_a_group_in_memory_is_written_without_the_fields_of_a_disk():
    spelled = group("host", storage="memory", page_cache=0, hardware={"disk": {"page_us": 3}})
    plan = planned([table("t")], [spelled])
    (written,) = json.loads(plan.to_json())["request"]["topology"]["device_groups"]
    assert not {"storage", "page_cache", "disk"} & {*written, *written["hardware"]}
    assert plan.id == planned([table("t")], [HOST]).id


@pytest.mark.parametrize("size", [GB / 2, 2 * GB], ids=["in_memory", "on_disk"])
def test_a_plan_with_a_disk_group_is_read_back(size):
    groups = [HOST, disk(page_cache="8GiB", hardware={"disk": {"page_us": 3}})]
    plan = planned([sized("t", size)], groups)
    assert Plan.model_validate_json(plan.to_json()) == plan
    assert Request.parse(concise(plan.request)) == plan.request
    assert make_plan(plan.request.model_copy(update={"previous": plan})).replan.moved_bytes == 0


@pytest.mark.parametrize(
    ("groups", "cores"),
    [
        ([group("host", cores=16), disk()], 16),
        ([disk(cores=4), group("host", 2)], 2),
        ([group("gpu"), disk(cores=4), disk("other")], 4),
        ([group("far", remote=True, cores=8), disk()], 1),
    ],
)
def test_a_local_disk_group_brings_cores_only_if_no_other_does(groups, cores):
    assert request([table("t")], groups).topology.launcher_cores == cores


def test_outputs_and_state_are_not_put_on_a_disk():
    plan = planned([table("t")], [disk(), HOST], {"state_bytes": "100MiB"})
    assert plan.request.model.modules[0].output_device.device_group == "host"
    assert [rank.buffer_bytes >> 20 for rank in plan.ranks] == [0, 100]


def test_the_pages_read_follow_from_the_chance_of_a_miss():
    large, straddling = sized("t", 100 * GB), 1 + 128 / 4096
    assert pages_read(large, 0) == pytest.approx(256 * straddling, rel=0.01)
    assert pages_read(large, "25GB") == pytest.approx(0.75 * 256 * straddling, rel=0.01)
    assert pages_read(large, "101GB") == 0
    # 90% of the ids fall in the first hundredth, which the page cache mostly keeps.
    hot = large | {"access_cdf": [[large["num_embeddings"] // 100, 0.9]]}
    assert 0.09 * 256 < pages_read(hot, "10GB") < 0.11 * 256


def test_a_page_is_read_once_for_all_of_a_batch():
    assert pages_read(sized("t", 8 * 4096), 0) == pytest.approx(8, rel=0.05)


def test_a_call_waits_for_the_disk_as_often_as_it_has_a_cold_row():
    def wait_us(page_cache):
        slow, quick = (
            on_disk(sized("t", GB), 1, page_cache=page_cache, hardware={"disk": {"latency_us": us}})
            for us in (1000, 0)
        )
        return slow.latency_us - quick.latency_us

    assert wait_us("2GB") == 0
    assert wait_us("0.9GB") == pytest.approx(100, rel=0.1)


def test_tables_that_may_not_be_on_the_disk_leave_its_page_cache_alone():
    tables, groups = [sized("a", GB), sized("b", GB / 2)], [HOST, disk(page_cache="1.1GB")]
    pins = {"a": {"device_group": "nvme"}, "b": {"device_group": "host"}}
    assert planned(tables, groups, constraints=pins).latency_us < 100


def test_one_table_has_its_head_on_a_gpu_its_middle_in_memory_and_its_tail_on_disk():
    cdf = [[10**7, 0.85], [10**8, 0.97], [4 * 10**8, 0.995]]
    tables = [table("t", 10**10, 128, pooling_factors=60, access_cdf=cdf)]
    groups = [disk(page_cache="8GiB"), group("host", 1, "64GiB"), group("gpu", 1, "18GiB")]
    plan = planned(tables, groups)
    assert [name for name, *_ in where(plan, "t")[1]] == ["gpu", "host", "nvme"]
    assert {g.sharding_type for g in plan.groups} == {"row_wise"}
    assert plan.limited_by == "rank 0 of 'nvme'"


def test_memory_is_chosen_before_a_disk_that_never_misses():
    plan = planned([sized("t", GB / 2)], [disk(page_cache="8GiB"), HOST])
    assert [g.device_group for g in plan.groups] == ["host"]


def test_a_disk_group_is_a_remedy_and_then_more_of_it():
    tables = [sized("t", 50 * GB)]
    assert "a disk group that serves 45." in offers(refused(request(tables, [HOST])))[-1]
    more = offers(refused(request(tables, [HOST, disk(memory="10GB")])))
    assert "more disk space on each rank of 'nvme'" in more[-1]


def test_stock_torchrec_has_no_disk():
    with pytest.raises(InvalidRequestError, match="TorchRec cannot serve 'nvme' from a disk"):
        make_plan(request([table("t")], [disk(), HOST], target="torchrec"))
    error = refused(request([sized("t", 50 * GB)], [group("gpu")], target="torchrec"))
    assert not any("disk" in offer for offer in offers(error))


def with_disks(asked, seed):
    groups = asked.model_dump(mode="json")["topology"]["device_groups"]
    for each in [g for g in groups if g["compute_device"] == "cpu"][-1:]:
        each |= {"storage": "disk", "page_cache": f"{10 ** (seed % 10)}B"}
    return changed(asked, topology={"device_groups": groups}, target="shardplan")


@pytest.mark.parametrize("seed", range(12))
def test_small_plans_are_optimal(seed):
    check_against_brute_force(BruteForce(with_disks(small_request(seed), seed)))


@pytest.mark.parametrize("seed", range(12))
def test_any_request_gets_a_valid_plan_or_remedies_that_work(seed):
    asked = with_disks(random_request(seed), seed)
    try:
        check_plan(make_plan(asked))
    except NoPlanError as error:
        check_refusal(asked, error)


def test_nothing_is_copied_to_a_disk_and_nothing_there_is_memory():
    spec, size = sized("t", GB / 2), GB // 2
    held = planned([spec], [group("nvme")])
    served = planned([spec], [disk()])
    there, back = diff(held, served), diff(served, held)
    assert (there.moved_bytes, there.memory_change_bytes) == (0, -size)
    assert (back.moved_bytes, back.memory_change_bytes) == (size, size)
    assert [table.change for table in (*there.tables, *back.tables)] == ["moved"] * 2
    assert "Disk 0 B 476.84 MiB" in words(str(there))
    smaller = [group("host", memory=GB // 4), disk()]
    before = planned([spec], [HOST, disk()])
    assert planned([spec], smaller, previous=before).replan.moved_bytes == 0


def test_the_pictures_say_what_is_on_disk_and_how_often_it_is_read():
    plan = on_disk(sized("t", 100 * GB), page_cache="25GB")
    overview, grid = (words(drawn(plan, **options)) for options in ({}, {"table": "t"}))
    assert "Disk 93.13 GiB on nvme:0, with about 192 cold reads a batch" in overview
    assert "Disk 93.13 GiB on nvme:0, with about 192 cold reads a batch" in grid
    assert "The memory of nvme:0 is room on a disk" in overview
    assert "93.13 GiB on disk" in grid
    assert "isk" not in drawn(planned([table("t")], [HOST]))
