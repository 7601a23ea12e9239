"""Runs a plan on stock TorchRec, on the CPU, by the steps in docs/torchrec.md."""

import torch

from shardplan_torch import to_torchrec

# isort: split
from torchrec.distributed.global_settings import get_propogate_device, set_propogate_device
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.shard import _shard_modules


def sharders():
    return [QuantEmbeddingBagCollectionSharder(), QuantEmbeddingCollectionSharder()]


def run_on_stock(model, plan, batch):
    """The output of `model.m`, sharded by stock."""
    stock_plan, environments = to_torchrec(plan)
    weights = {key: value for key, value in model.state_dict().items() if ".tbes." not in key}
    before = get_propogate_device()
    set_propogate_device(True)
    try:
        model = _shard_modules(model, environments, torch.device("cpu"), stock_plan, sharders())
        model.load_state_dict(weights, strict=False)
        assert type(model.m).__name__.startswith("ShardedQuant")
        return model.m(batch)
    finally:
        set_propogate_device(before)
