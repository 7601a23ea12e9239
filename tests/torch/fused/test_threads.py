"""How a call uses threads. Each case runs in a new process, which has no helpers yet."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import psutil
import pytest
import torch

from shardplan import InvalidRequestError
from shardplan._cores import cores
from shardplan_torch import counters, one_version, update_rows
from tests.support import builders as b
from tests.support.oracle import tensors
from tests.support.processes import FORKS

CORES = cores()
TABLES = [b.Table("huge", dim=128), b.Table("idle", dim=128)]


def sharded(pooled=True, **options):
    source = b.collection(TABLES, pooled)
    return b.sharded(source, dict.fromkeys(["huge", "idle"], b.table_wise(0)), **options)


def batch_of(samples, ids):
    return b.make_batch({"huge": [[n % 103 for n in range(ids)]] * samples, "idle": [[]] * samples})


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "shardplan lookup"]


def in_a_new_process(function, *arguments):
    with FORKS.Pool(1) as pool:
        return pool.apply(function, arguments)


def helpers_after(samples, torch_threads, threads, callers):
    torch.set_num_threads(torch_threads)
    model = sharded(threads=threads, on_bad_id="zero")
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(model, [batch_of(samples, 100)] * callers * 4))
    return len(helpers())


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("samples", "torch_threads", "threads", "callers", "fewest", "most"),
    [
        (10, 2, 2, 1, 0, 0),
        (2000, 2, None, 1, 1, 1),
        (2000, 1, None, 1, 0, 0),
        (2000, 2, 1, 1, 0, 0),
        (2000, 1, 64, 8, 1, CORES - 1),
    ],
    ids=["small call", "default", "torch has one", "one asked for", "many callers"],
)
def test_helpers_start_only_for_large_calls_and_idle_cores(
    samples, torch_threads, threads, callers, fewest, most
):
    assert (
        fewest <= in_a_new_process(helpers_after, samples, torch_threads, threads, callers) <= most
    )


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = b.collection(TABLES)

    def forward(self, dense_layers):
        dense_layers()


def helpers_beside_dense_layers(in_forward):
    """While as many other calls as leave one core are in their dense layers, and after them."""
    model = b.sharded(
        Ranker(), dict.fromkeys(["huge", "idle"], b.table_wise(0)), threads=2, on_bad_id="zero"
    )
    together, counts = threading.Barrier(CORES), []

    def dense_layers():
        together.wait()
        together.wait()

    call = model if in_forward else one_version(model)(lambda layers: layers())
    with ThreadPoolExecutor(CORES) as pool:
        calls = pool.map(call, [dense_layers] * (CORES - 1))
        for then in together.wait, lambda: (together.wait(), list(calls)):
            then()
            model.sparse(batch_of(2000, 100))
            counts.append(len(helpers()))
    return counts


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
@pytest.mark.parametrize("in_forward", [True, False])
def test_helpers_leave_the_cores_of_other_calls_dense_layers_alone(in_forward):
    assert in_a_new_process(helpers_beside_dense_layers, in_forward) == [0, 1]


def share_one_table(pooled):
    batch = batch_of(2000, 100) if pooled else batch_of(1, 100_000)
    alone, shared = (sharded(pooled, threads=threads, on_bad_id="zero") for threads in (1, 2))
    expected, bad_ids = tensors(alone(batch)), counters()["bad_ids"]
    for calls in range(2, 2000):
        assert torch.equal(tensors(shared(batch))["huge"], expected["huge"])
        assert counters()["bad_ids"] == calls * bad_ids
        seconds = {thread.id: thread.user_time for thread in psutil.Process().threads()}
        if seconds[helpers()[0].native_id] > 0.03:
            return True
    return False


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
@pytest.mark.parametrize("pooled", [True, False])
def test_one_table_on_one_rank_is_divided(pooled):
    assert in_a_new_process(share_one_table, pooled)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_threads_is_a_count(threads):
    with pytest.raises(InvalidRequestError, match="threads: is a whole number above 0"):
        sharded(threads=threads)


def answers_when_no_thread_can_start():
    def refuse(_):
        raise RuntimeError("can't start new thread")

    model, batch = sharded(threads=2), batch_of(2000, 100)
    with patch.object(threading.Thread, "start", refuse):
        update_rows(model, "huge", range(100), torch.ones(100, 128))
        assert model(batch)["huge"].eq(100).all()
    model(batch)
    return len(helpers())


def test_a_process_that_can_start_no_thread_still_serves_and_hires_later():
    assert in_a_new_process(answers_when_no_thread_can_start) == min(CORES - 1, 1)
