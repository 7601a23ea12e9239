"""Float rows that a data type cannot hold."""

import pytest
import torch
from torch import nn

from shardplan import WeightsError
from shardplan_torch import save_weights, shard
from tests.support import builders as b

ROW = 40_000  # beyond the first chunk


def model_with(value):
    source = b.float_collection([b.Table("a", ROW + 5)])
    source.embedding_bags["a"].weight.data[ROW, 3] = value
    return nn.ModuleDict({"sparse": source})


def plan_of(model, data_type):
    return b.plan_for(model, {"a": b.row_wise(0, 1, sizes=[7, ROW - 2])}, data_type=data_type)


@pytest.mark.parametrize(
    ("data_type", "value"),
    [
        ("INT8", -70_000),
        ("INT8", 2e7),
        ("INT4", torch.nan),
        ("INT4", torch.inf),
        ("INT2", 200_000),
        ("FP16", 70_000),
    ],
)
def test_every_way_of_quantizing_refuses_the_row(data_type, value, tmp_path):
    model = model_with(value)
    plan = plan_of(model, data_type)
    save_weights(model, tmp_path / "float")
    message = f"row {ROW} of table 'a' of module 'sparse' .* {data_type} cannot hold.* FP32"
    for quantize in (
        lambda: shard(model, plan),
        lambda: shard(model, plan, weights=tmp_path / "float"),
        lambda: save_weights(model, tmp_path / "quantized", data_type=data_type),
    ):
        with pytest.raises(WeightsError, match=message):
            quantize()
    assert not [path for path in (tmp_path / "quantized").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("data_type", "value"), [("INT8", 70_000), ("FP16", -torch.inf), ("FP32", 1e30)]
)
def test_a_large_value_that_the_type_holds_is_kept(data_type, value):
    model = model_with(value)
    found = shard(model, plan_of(model, data_type))["sparse"](b.make_batch({"a": [[ROW]]}))
    assert found["a"][0, 3].item() == pytest.approx(value, rel=1e-2)
