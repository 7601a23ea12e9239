"""Tracers other than torch.compile: each follows the ids, or is refused with a way that does."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from shardplan import ModelError
from tests.support import builders as b

TABLES = [b.Table("a")]
EXAMPLE, OTHER = ((torch.tensor(ids), torch.tensor([2, 1])) for ids in ([1, 2, 3], [7, 8, 9]))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = b.sharded(b.collection(TABLES), {"a": b.row_wise(0, 1)})

    def forward(self, values, lengths):
        return self.sparse(b.torchrec.KeyedJaggedTensor(["a"], values, lengths=lengths)).values()


@pytest.mark.parametrize(
    ("tool", "trace"),
    [
        ("torch.jit.trace", lambda model: torch.jit.trace(model, EXAMPLE)),
        ("torch.jit.script", torch.jit.script),
        ("torch.fx", torch.fx.symbolic_trace),
    ],
)
def test_a_tracer_that_cannot_follow_is_refused(tool, trace):
    with pytest.raises(ModelError, match=f"{tool} cannot follow .* Use torch.compile"):
        trace(Model())


@pytest.mark.parametrize(
    "trace",
    [
        lambda model: make_fx(model)(*EXAMPLE),
        lambda model: make_fx(model, pre_dispatch=True)(*EXAMPLE),
        lambda model: b.torchrec.fx.symbolic_trace(
            model, leaf_modules=["ShardedEmbeddingBagCollection"]
        ),
    ],
    ids=["make_fx", "before dispatch", "as a leaf"],
)
def test_the_others_follow_the_ids(trace):
    model = Model()
    assert torch.equal(trace(model)(*OTHER), model(*OTHER))
