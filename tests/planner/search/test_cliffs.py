"""More memory, or a wider choice of types, never gives a much slower plan."""

import pytest

from benchmarks.planner_sweep import CLIFF, measure
from shardplan import make_plan
from tests.support.checker import check_plan
from tests.support.requests import changed, group, only, public

SMALL_MODELS = ["mlperf_dlrmv3", "hugectr_7table", "taobao_din", "criteo_kaggle", "nvidia_tiny"]


@pytest.mark.parametrize("seed", range(30))
def test_no_narrower_request_gets_a_much_faster_plan(seed):
    assert measure(seed, SMALL_MODELS).cliff <= CLIFF


def test_large_tables_do_not_crowd_small_hot_ones_out_of_the_gpus():
    less, more = (
        make_plan(public("nvidia_medium", [group("gpu", 8, size), group("host", 2, "256GiB")]))
        for size in ("6144MiB", "6214MiB")
    )
    check_plan(more)
    assert more.latency_us <= CLIFF * less.latency_us


def test_allowing_column_wise_does_not_waste_the_gpus():
    gpus = group("gpu", 32, 18_051_326_637, local_world_size=8, hardware="t4")
    asked = public("hugectr_7table", [gpus, group("host", 1, "632GiB", remote=True)], batch_size=32)
    wide = make_plan(asked)
    narrow = make_plan(changed(asked, constraints=only("table_wise", "row_wise", "data_parallel")))
    check_plan(wide)
    assert wide.latency_us <= CLIFF * narrow.latency_us
