"""The short way through a local module, which reads tensors by their addresses."""

import pytest
import torch
from torch import nn

from shardplan import BatchError
from shardplan_torch import describe, metrics
from tests.support.builders import Table, float_collection, sharded, table_wise

# isort: split
from torchrec import KeyedJaggedTensor

IDS = torch.tensor([[3, 0, 9, 1], [4, 4, 2, 7]])
FORMS = {
    "plain": IDS,
    "int32": IDS.int(),
    "transposed": IDS.t(),
    "strided": IDS[:, ::2],
    "offset": IDS[1:],
    "expanded": IDS[:1].expand(3, 4),
    "no samples": IDS[:0],
}


def pair(kind, **options):
    source = kind(10, 8, **options)
    twin = kind.from_pretrained(source.weight.detach().clone(), **options)
    return source, sharded(twin, {"table": table_wise(0)})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_ids_are_read_as_torch_reads_them(kind, form):
    source, ours = pair(kind)
    torch.testing.assert_close(ours(FORMS[form]), source(FORMS[form]))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 9], [0, -1]])
def test_offsets_that_lead_outside_the_ids_are_refused(offsets):
    with pytest.raises(BatchError, match=r"offsets|a bag of length"):
        pair(nn.EmbeddingBag)[1](IDS[0], torch.tensor(offsets))


def test_every_kind_of_hook_sees_an_embedding():
    _, ours = pair(nn.Embedding)
    seen = []
    for register in (
        ours.register_forward_hook,
        ours.register_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda module, *_: seen.append(module)):
            ours(IDS)
    ours(IDS)
    assert seen == [ours] * 4


def test_it_counts_its_ids():
    _, ours = pair(nn.Embedding)
    for _ in range(3):
        ours(IDS)
    (family,) = (x for x in metrics(ours).collect() if x.name == "shardplan_ids")
    assert family.samples[0].value == 3 * IDS.numel()


def test_a_large_output_is_not_overwritten_while_any_view_of_it_lives():
    source = float_collection([Table("t", 4, 1024, "FP32")], pooled=False)
    rows = source.embeddings["t"].weight.detach().clone()
    ours = sharded(source, {"t": table_wise(0)})

    def answer(id_):
        batch = KeyedJaggedTensor(["t"], torch.full([5000], id_), lengths=torch.tensor([5000]))
        return ours(batch)["t"].values()

    view, array = answer(0)[-1], answer(1).numpy()[-1]
    address = answer(2).data_ptr()
    assert (last := answer(3)).data_ptr() == address
    assert torch.equal(view, rows[0])
    assert (array == rows[1].numpy()).all()
    assert torch.equal(last, rows[3].expand(5000, -1))


@pytest.mark.parametrize(("count", "said"), [(7, ""), (33, "33 plain embeddings")])
def test_describe_says_what_a_collection_would_save(caplog, count, said):
    describe(nn.ModuleList(nn.Embedding(10, 8) for _ in range(count)))
    assert said in caplog.text
    assert ("ms on workers" in caplog.text) == bool(said)
