"""A sharded module reaches its tables only through `engine`, so one assignment replaces them."""

import pytest
import torch

from shardplan_torch import update_rows
from tests.support.builders import random_batch
from tests.support.oracle import assert_identical, tensors
from tests.support.sharded_models import TABLES, sharded_collection


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_lookups_and_rows_follow_a_new_engine(pooled, output):
    torch._dynamo.reset()
    module, other = (sharded_collection(pooled, seed, output=output) for seed in (0, 1))
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    batch = random_batch(TABLES, 5)
    before = tensors(compiled(batch))

    module.engine = other.engine
    update_rows(module, "rows", range(100), torch.ones(100, 16))

    expected = other(batch)
    assert not torch.equal(tensors(expected)["whole"], before["whole"])
    assert_identical(module(batch), expected)
    assert_identical(compiled(batch), expected)
    torch.testing.assert_close(module.state_dict(), other.state_dict())
