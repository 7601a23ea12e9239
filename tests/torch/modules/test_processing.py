"""Feature-processed bags, against TorchRec's own modules in eval mode."""

import pytest
import torch

from shardplan import BatchError
from shardplan_torch import describe
from tests.support.builders import make_batch, random_batch, sharded
from tests.support.sharded_models import PLACEMENTS
from tests.support.step_models import (
    KEYS,
    TABLES,
    assert_same,
    feature_processed,
    own_collection,
    own_dict,
    position_collection,
    position_dict,
    row_batch,
    variable,
)


@pytest.mark.parametrize("output", ["gathered", "sharded"])
@pytest.mark.parametrize(
    ("make", "quantized"),
    [
        (position_collection, False),
        (position_collection, True),
        (position_dict, False),
        (own_collection, False),
        (own_collection, True),
        (own_dict, False),
    ],
)
def test_processed_bags_are_answered_as_the_source_does(make, quantized, output):
    source = feature_processed(make, quantized=quantized)
    module = sharded(source.train(), PLACEMENTS, output=output)
    source.eval()
    weighted = random_batch(TABLES, 9, extra_keys=["unread"], shuffle=True, dtype=torch.int32)
    for batch in (row_batch(1), row_batch(30), weighted):
        assert_same(module(batch), source(batch))


@pytest.mark.parametrize("make", [position_collection, own_dict])
def test_a_variable_batch_is_processed_and_then_spread_over_its_samples(make):
    """TorchRec's unsharded module drops the inverse indices, so it is given every sample's bag."""
    source, batch = feature_processed(make), variable(row_batch(5), 11)
    keys, inverse = batch.inverse_indices()
    bags = {key: [bag.tolist() for bag in batch[key].to_dense()] for key in keys}
    spread = {key: [bags[key][n] for n in own] for key, own in zip(keys, inverse, strict=True)}
    assert_same(sharded(source, PLACEMENTS)(batch), source(make_batch(spread)))


@pytest.mark.parametrize("make", [position_dict, own_dict])
def test_later_training_of_the_source_changes_nothing(make):
    source = feature_processed(make)
    module = sharded(source, PLACEMENTS)
    for weight in source.parameters():
        weight.data.zero_()
    assert_same(module(row_batch(5)), feature_processed(make)(row_batch(5)))


def test_a_hook_on_position_weights_is_kept():
    source = feature_processed(position_dict)

    def negate(module, inputs, output):
        output.weights().neg_()

    source._feature_processors["rows"].register_forward_hook(negate)
    with torch.no_grad():
        assert_same(sharded(source, PLACEMENTS)(row_batch(5)), source(row_batch(5)))


def test_a_bag_longer_than_its_position_weights_is_named():
    module = sharded(feature_processed(), PLACEMENTS)
    unweighted = make_batch({key: [[1] * (9 if key == KEYS[-1] else 4)] for key in KEYS})
    assert_same(module(unweighted), feature_processed()(unweighted))
    with pytest.raises(BatchError, match="'whole' has a bag of 5 ids, but only 4 position weights"):
        module(make_batch({key: [[1] * 5] for key in KEYS}))


def test_it_is_described_as_weighted_bags_with_state():
    batch = make_batch({key: [[1, 2, 3]] * 1000 for key in KEYS})
    (spec,) = describe(feature_processed(), batch).modules
    assert (spec.is_weighted, spec.state_bytes, spec.tables[0].pooling_factors) == (True, 96, 3)
    with torch.device("meta"):
        empty = feature_processed()
    assert describe(empty, batch).modules == (spec,)
