"""Refusals: what is at fault, by how much, and remedies that give a plan."""

import pickle

import pytest

from shardplan._documents.scalars import read_size
from tests.support.requests import GB, group, offers, only, public, refused, request, sized, table


def test_a_model_that_fits_nowhere():
    tables = [sized(name, 4 * GB) for name in ("a", "b", "c")]
    tables = [t | {"embedding_dim": 112} for t in tables]
    error = refused(request(tables, [group("gpu", 2, "4.1GB")]))
    assert error.proved
    assert error.tables == ("a", "b", "c")
    assert error.needed_bytes == pytest.approx(12 * GB, rel=1e-3)
    assert error.available_bytes == pytest.approx(8.2 * GB, rel=1e-3)
    assert error.shortfall_bytes == error.needed_bytes - error.available_bytes
    assert {"1 more rank in 'gpu'", "INT4 for tables 'a' and 'b'"} <= set(offers(error))
    for words in ("No plan exists", str(error.needed_bytes), str(error.available_bytes)):
        assert words in str(error)


def test_a_table_that_may_not_be_cut():
    tables = [sized("items", 3 * GB), table("small")]
    constraints = {"items": {"sharding_types": ["table_wise"]}, "small": {"ranks": [1]}}
    error = refused(request(tables, [group("gpu", 2, "2GB")], constraints=constraints))
    assert (error.proved, error.tables, error.constraints) == (True, ("items",), ("items",))
    assert error.shortfall_bytes == pytest.approx(GB, rel=1e-2)
    assert "allow row_wise for 'items'" in offers(error)


@pytest.mark.parametrize(
    ("rule", "offer"),
    [
        ({"device_group": "gpu"}, "any device group"),
        ({"ranks": [0]}, "any rank"),
        ({"colocate": "pair"}, "drop colocate 'pair'"),
    ],
)
def test_a_constraint_that_crowds_its_tables_is_named(rule, offer):
    tables = [sized("t0", 3 * GB), sized("t1", 3 * GB), table("free")]
    groups = [group("gpu", 1, "1GB"), group("host", 2, "4GB")]
    error = refused(request(tables, groups, constraints={"t?": rule}))
    assert (error.proved, error.tables, error.constraints) == (True, ("t0", "t1"), ("t?",))
    assert error.shortfall_bytes >= GB
    assert any(offer in text for text in offers(error))


def test_colocated_tables_that_are_pinned_apart():
    constraints = {f"t{rank}": {"colocate": "pair", "ranks": [rank]} for rank in range(2)}
    error = refused(request([table("t0"), table("t1")], [group("gpu", 2)], constraints=constraints))
    assert (error.proved, error.constraints) == (True, ("t0", "t1"))
    assert "'pair'" in error.refusal.reason


def test_a_width_that_no_kernel_takes():
    error = refused(request([table("odd", dim=10), table("even")], [group("gpu", 2)]))
    assert (error.proved, error.tables) == (True, ("odd",))
    assert "multiple of 4" in str(error)


def test_long_sequences_that_overflow_the_output_device():
    history = table("history", dim=256, pooling_factors=8000)
    error = refused(request([history], [group("gpu", 2, "2GiB")], {"kind": "embedding"}))
    assert error.proved
    assert "output device" in str(error)
    assert "a batch_size of 128" in offers(error)


def test_enough_bytes_in_all_but_no_packing_is_proved():
    tables = [sized(f"t{index}", 2 * GB) for index in range(3)]
    error = refused(request(tables, [group("gpu", 2, "3.5GB")], constraints=only("table_wise")))
    assert error.proved
    assert error.needed_bytes < error.available_bytes
    assert error.shortfall_bytes == pytest.approx(GB / 2, rel=1e-2)


def test_a_packing_too_large_to_decide_is_not_called_impossible():
    # Each rank must take two large tables, and then has room for only one of the halves.
    tables = [sized(f"t{index}", GB + index * 10**5) for index in range(100)]
    tables += [sized(f"half{index}", GB * 0.48) for index in range(60)]
    error = refused(request(tables, [group("gpu", 50, "2.8GB")], constraints=only("table_wise")))
    assert not error.proved
    assert "though one may exist" in str(error)


def test_a_public_model_on_too_few_gpus():
    error = refused(public("mlperf_dlrm_dcnv2", [group("gpu", 2, "8GiB", reserve="1GiB")]))
    assert error.proved
    assert "2 more ranks in 'gpu'" in offers(error)


def memory_offered(error):
    """The bytes that each rank of the first group has after the remedy of more memory."""
    (remedy,) = (remedy for remedy in error.remedies if "more memory" in remedy.description)
    return read_size(remedy.patch[0].value)


@pytest.mark.parametrize(
    ("ranks", "memory", "build"),
    [
        (32, 34_070_222_028, lambda groups: public("mlperf_dlrmv3", groups)),
        (4, 2 * GB, lambda g: request([sized("t", 7.9 * GB)], g, constraints=only("column_wise"))),
        (
            32,
            3 * GB,
            lambda g: request([table("t", 2 * 10**8, 64)], g, constraints=only("column_wise")),
        ),
    ],
)
def test_the_shortfall_and_the_memory_offered_are_near_the_least(ranks, memory, build):
    error = refused(build([group("gpu", ranks, memory)]))
    more = memory_offered(error) - memory
    assert 0 < error.shortfall_bytes <= 1.05 * more * ranks
    refused(build([group("gpu", ranks, memory + int(0.9 * more))]))


def test_a_table_over_many_ranks_that_lacks_little_is_offered_one_more():
    error = refused(public("mlperf_dlrmv3", [group("gpu", 32, 34_070_222_028)]))
    assert "1 more rank in 'gpu'" in offers(error)


@pytest.mark.parametrize(
    ("dim", "data_type", "more", "wider"),
    [
        (1, "INT8", {}, "FP32"),
        (10, "INT8", {}, "FP16"),
        (3, "FP16", {}, "FP32"),
        (4, "INT2", {}, "INT8"),
        (16, "INT2", {"target": "torchrec"}, "INT4"),
    ],
)
def test_a_type_that_the_kernels_refuse_is_offered_the_next_that_they_take(
    dim, data_type, more, wider
):
    tables = [table("odd", dim=dim, data_type=data_type), table("even")]
    assert f"{wider} for table 'odd'" in offers(refused(request(tables, [group("gpu", 2)], **more)))


def test_a_refusal_survives_pickling():
    error = refused(request([sized("big", 2 * GB)], [group("host")]))
    assert pickle.loads(pickle.dumps(error)).refusal == error.refusal
