"""`size_fleet`: the shapes, the counts, the memory, and refusals."""

import copy

import pytest

from shardplan import FleetRequest, NoPlanError, make_plan, size_fleet
from shardplan._fleet.search import Search
from tests.support.checker import check_plan
from tests.support.fleets import (
    fleet_data,
    machine,
    of_gib,
    planned_designs,
    price_by_trying_all,
    price_of,
    random_data,
    short_runs,
    sized,
)

GIB = 2**30
SMALL, LARGE = [of_gib("users", 1)], [of_gib("users", 10), of_gib("countries", 0.001)]
HOT = [of_gib("users", 10, access_cdf=[[100_000, 0.99]])]
BOX, ROOMY = machine("box"), machine("roomy", 5, memory="32GiB")
GPU = machine("gpu", 2, gpus={"memory": "16GiB", "hardware": "a10g", "dense_ms": 0.2})


def counts(fleet):
    return [(pool.role, pool.machine, pool.count) for pool in fleet.pools]


@pytest.fixture(scope="module", autouse=True)
def _short_runs():
    """The search's promises hold for runs of any length."""
    with short_runs():
        yield


@pytest.fixture(scope="module")
def shared():
    return sized(LARGE, [BOX, ROOMY], per_s=600)


def test_a_small_model_is_copied_to_every_launcher():
    # One core takes 250 requests a second, and its p99 passes 30 ms when it is about 70% busy.
    fleet = sized(SMALL, [BOX, ROOMY], per_s=420)
    assert (fleet.shape, counts(fleet), fleet.price) == ("memory", [("launcher", "box", 4)], 4)


def test_cheap_launchers_share_workers_for_a_model_that_they_cannot_hold(shared):
    launchers, workers = shared.pools
    assert (shared.shape, launchers.machine, workers.device_group) == ("workers", "box", "workers")
    assert (
        workers.count == workers.replicas * shared.plan.request.topology.group("workers").world_size
    )
    assert shared.price == sum(x.count * shared.machine_of(x).price for x in shared.pools)


def test_cold_rows_go_to_a_disk():
    fleet = sized(HOT, [BOX, machine("nvme", 1.2, disk="1TiB"), ROOMY])
    assert (fleet.shape, fleet.pools[0].machine) == ("disk", "nvme")
    assert fleet.pools[0].disk_bytes >= 2 * sum(x.bytes for x in fleet.plan.disk_shards()) > 0


def test_heavy_dense_layers_go_to_gpus():
    fleet = sized(SMALL, [BOX, GPU], per_s=1500)
    assert (fleet.shape, counts(fleet)) == ("gpu", [("launcher", "gpu", 2)])


def test_without_a_gpus_dense_time_the_outputs_stay_on_the_host():
    fleet = sized([of_gib("users", 6)], [machine("gpu", gpus={"memory": "16GiB"})])
    assert fleet.shape == "gpu"
    assert fleet.plan.request.model.modules[0].output_device.device_group == "host"
    assert fleet.limited_by == "the launchers' cores"


def test_the_gil_limits_a_launcher_of_many_cores():
    data = fleet_data(SMALL, [machine("wide", cores=32)], per_s=2000)
    data["traffic"]["python_ms"] = 1
    fleet = size_fleet(FleetRequest.parse(data))
    assert (fleet.limited_by, fleet.pools[0].count) == ("the launchers' Python", 6)


def test_its_plan_is_the_planners_own(shared):
    check_plan(shared.plan)
    assert make_plan(shared.plan.request) == shared.plan


def test_it_meets_its_target_with_room_to_its_highest_rate(shared):
    points = {point.requests_per_s: point.p99_ms for point in shared.curve}
    assert shared.p50_ms < shared.p99_ms == points[600] <= points[shared.max_requests_per_s] <= 30
    assert all(p99 > 30 for rate, p99 in points.items() if rate > 1.02 * shared.max_requests_per_s)


def test_every_other_shape_has_a_price_or_a_cause(shared):
    others = {other.shape: other for other in shared.alternatives}
    assert len(others) == 7
    assert others["memory"].price == 5 * others["memory"].pools[0].count > shared.price
    assert others["gpu"].reason == "no machine has GPUs"
    assert others["disk"].reason == "no machine has a disk"


@pytest.mark.parametrize("spare", [0, 2])
def test_spare_machines_are_added_to_the_launchers_and_to_each_rank(spare):
    launchers, workers = sized(LARGE, [BOX], per_s=20, spare=spare).pools
    assert launchers.count == workers.replicas == 1 + spare


def test_a_process_has_room_for_itself_and_a_second_checkpoint(shared):
    for pool, group in zip(shared.pools, ["host", "workers"], strict=True):
        held = max(x.weight_bytes for x in shared.plan.ranks if x.device_group == group)
        assert 2 * held + GIB // 2 <= pool.memory_bytes <= shared.machine_of(pool).memory


@pytest.mark.parametrize(("reserve", "shape"), [(0, "memory"), ("25%", "workers")])
def test_a_reserve_is_kept_free(reserve, shape):
    assert sized([of_gib("users", 3.5)], [machine("box", reserve=reserve)]).shape == shape


def test_constraints_name_the_fleets_groups():
    fleet = sized(SMALL, [BOX], constraints={"users": {"device_group": ["workers", "disk"]}})
    assert fleet.shape == "workers"
    reason = {x.shape: x for x in fleet.alternatives}["memory"].reason
    assert reason == "constraint 'users' needs the group 'disk' or 'workers'"


def test_a_constraint_gets_a_disk_for_a_table_that_would_fit_in_memory():
    constraints = {"users": {"device_group": "disk"}}
    assert sized(SMALL, [machine("nvme", disk="1TiB")], constraints=constraints).shape == "disk"


@pytest.mark.parametrize(
    ("tables", "constraint", "ranks"),
    [
        # A machine has room for 3.75 GiB, and so for only one whole table of 2 GiB.
        (LARGE, {"device_group": "workers"}, 3),
        ([of_gib(name, 2) for name in "abcde"], {"sharding_types": "table_wise"}, 4),
        (SMALL, {"device_group": "workers", "sharding_types": "row_wise", "ranks": [0, 1]}, 2),
    ],
)
def test_there_are_as_many_ranks_as_a_constraint_needs(tables, constraint, ranks):
    fleet = sized(tables, [BOX], per_s=20, constraints={"*": constraint})
    assert fleet.plan.request.topology.group("workers").world_size == ranks


def test_no_count_of_ranks_is_skipped_on_the_way_to_the_fewest_that_fit():
    tables = [of_gib(f"t{n}", 2) for n in range(18)]
    fleet = sized(tables, [BOX], 1, 1000, constraints={"*": {"sharding_types": "table_wise"}})
    assert fleet.plan.request.topology.group("workers").world_size == 17


def test_a_gpu_has_room_for_the_outputs_of_all_its_requests():
    fleet = sized(SMALL, [GPU], per_s=1500, batch_size=2048)
    group, outputs = fleet.plan.request.topology.group("gpu"), 2048 * 124 * 4
    assert 2 * (group.memory - group.reserve) + fleet.pools[0].threads * outputs <= 15 * GIB


def test_it_says_which_figures_were_measured():
    measured = machine("timed", hardware={"measured": True})
    fleet = sized(LARGE, [measured, machine("other", 0.5, memory="1GiB")], per_s=900)
    assert "lookups on 'timed'" in fleet.measured
    assert "lookups on 'other', by the preset 'cpu'" in fleet.assumed


def test_the_same_request_gives_the_same_fleet(shared):
    assert sized(LARGE, [BOX, ROOMY], per_s=600).to_json() == shared.to_json()


def refusal(data):
    request = FleetRequest.parse(data)
    with pytest.raises(NoPlanError, match="No fleet of these machines") as refused:
        size_fleet(request)
    return request, refused.value


def test_a_p99_below_the_dense_time_is_refused_with_the_nearest_that_can_be_met():
    request, error = refusal(fleet_data(SMALL, [BOX], p99_ms=3))
    assert "the p99 is at least 4.5" in str(error)
    nearest = size_fleet(error.remedies[0].apply(request))
    assert nearest.request.traffic.p99_ms == 4.6
    assert f"for a price of {nearest.price:,g}" in str(error)


def test_more_launchers_than_a_worker_takes_are_refused_with_the_nearest_rate():
    request, error = refusal(fleet_data(LARGE, [BOX], per_s=10**6, p99_ms=1000))
    nearest = size_fleet(error.remedies[0].apply(request))
    assert 240 < nearest.pools[0].count <= 256


def test_a_nearest_target_that_no_request_may_ask_is_not_offered():
    _, error = refusal(fleet_data(SMALL, [BOX], 0.001, p99_ms=3_600_000, dense_ms=3_600_000))
    assert not error.remedies


@pytest.mark.parametrize(
    ("group", "cause"),
    [("gpu", "no machine has GPUs"), ("disk", "no machine has a disk"), ("host", "fits on no")],
)
def test_a_model_with_no_plan_is_refused_for_that_and_not_for_its_p99(group, cause):
    constraints = {"users": {"device_group": group}}
    _, error = refusal(fleet_data(LARGE, [BOX], p99_ms=3, constraints=constraints))
    assert cause in str(error)


def test_machines_too_small_for_a_process_are_refused_with_that_cause():
    _, error = refusal(fleet_data(SMALL, [machine("tiny", memory="256MiB")]))
    assert "'tiny' has no room" in str(error)
    assert not error.remedies


@pytest.mark.parametrize("seed", range(4))
def test_no_fleet_is_cheaper_than_the_answer(seed):
    price = price_of(data := random_data(seed))
    assert price_by_trying_all(FleetRequest.parse(data), price, more_ranks=1) == price < 1e9


@pytest.mark.parametrize("seed", range(4, 8))
def test_no_design_is_quicker_than_its_bound(seed):
    search = Search(FleetRequest.parse(random_data(seed, most_cores=8)))
    designs = list(planned_designs(search, more_ranks=0))
    for actual in designs:
        least = search.least(actual.design)
        assert least.serving.idle_us <= actual.serving.idle_us
        assert all(a <= b for a, b in zip(least.fewest(1e4), actual.fewest(1e4), strict=True))
    assert designs


@pytest.mark.parametrize("field", ["requests_per_s", "p99_ms", "dense_ms"])
def test_a_harder_target_never_costs_less(field):
    data, prices = fleet_data(SMALL, [BOX, machine("other", 1.1, disk="1TiB")], 900, 14), []
    for _ in range(4):
        prices.append(price_of(copy.deepcopy(data)))
        data["traffic"][field] *= 0.85 if field == "p99_ms" else 1.15
    assert prices == sorted(prices)
    assert prices[0] < prices[-1]


def test_one_more_machine_never_costs_more():
    machines = [ROOMY, BOX, machine("nvme", 1.2, disk="1TiB")]
    prices = [price_of(fleet_data(HOT, machines[:n], per_s=600)) for n in (1, 2, 3)]
    assert prices[0] > prices[1] > prices[2]


def test_cores_that_share_their_memory_take_fewer_lookups():
    def full_per_s(thread_gain):
        wide = machine("wide", cores=4, hardware={"thread_gain": thread_gain})
        fleet = sized([of_gib("users", 1, pooling_factors=5000)], [wide], 10, 1000, 0, spare=0)
        return 10 / fleet.utilization

    assert full_per_s(0.5) / full_per_s(1) == pytest.approx(2.5 / 4, rel=0.05)
