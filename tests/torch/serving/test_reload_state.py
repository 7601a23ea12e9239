"""`reload` switches the state of a module's steps together with its rows."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import pytest
import torch

from shardplan import WeightsError
from shardplan_torch import reload, save_weights, shard, update_rows
from tests.support.builders import plan_for, table_wise
from tests.support.processes import wait_for
from tests.support.sharded_models import PLACEMENTS
from tests.support.step_models import (
    assert_same,
    feature_processed,
    managed_collision,
    mpzch,
    own_dict,
    raw_batch,
    row_batch,
)

CASES = {
    "mch": (managed_collision, raw_batch(20)),
    "mpzch": (partial(managed_collision, mpzch), raw_batch(20)),
    "positions": (feature_processed, row_batch(20)),
    "own processors": (partial(feature_processed, own_dict), row_batch(20)),
}


def pooled(answer):
    return (answer[0] if isinstance(answer, tuple) else answer).values()


@pytest.mark.parametrize(("build", "batch"), CASES.values(), ids=CASES)
def test_a_lookup_sees_the_old_state_and_rows_or_the_new(build, batch, tmp_path):
    plan, expected = plan_for(build(), PLACEMENTS), []
    for seed in (0, 1):
        save_weights(build(seed=seed), tmp_path / str(seed))
        expected.append(pooled(build(seed=seed)(batch)))
    model, done, seen = shard(build(), plan, weights=tmp_path / "0", mmap=True), Event(), []
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(batch)

    def serve(module):
        while not done.is_set():
            found = pooled(module(batch))
            seen.append([torch.allclose(found, each, atol=1e-5) for each in expected])

    with ThreadPoolExecutor(2) as threads:
        callers = [threads.submit(serve, module) for module in (model, compiled)]
        try:
            for seed in (1, 0) * 4:
                reload(model, weights=tmp_path / str(seed))
                wait_for(lambda seed=seed: seen and seen[-1][seed])
        finally:
            done.set()
    assert [caller.result() for caller in callers] == [None, None]
    assert all(sum(matches) == 1 for matches in seen)


def test_the_state_stays_under_a_new_plan_and_after_an_error():
    source, batch = managed_collision(), raw_batch(20)
    model, expected = (shard(source, plan_for(source, PLACEMENTS)) for _ in range(2))
    for each in (model, expected):
        update_rows(each, "rows", [99], torch.ones(1, 16))
    reload(model, plan_for(source, dict.fromkeys(PLACEMENTS, table_wise(1))))
    with pytest.raises(WeightsError, match=r"but not 'whole\._mch_sorted_raw_ids'"):
        reload(model, weights=managed_collision(seed=1)._embedding_module.state_dict())
    assert_same(model(batch), expected(batch))
