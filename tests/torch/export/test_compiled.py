"""An export whose dense layers AOTInductor has compiled."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import pytest
import torch
from torch import nn

from shardplan import BatchError, ModelError
from shardplan_torch import Publisher, load_exported, save_compiled, save_weights, shard
from shardplan_torch._export import compiled
from tests.support import builders as b
from tests.support.cluster import in_a_process
from tests.support.publishing import reaches

TABLES = [b.Table("user"), b.Table("item")]


class Ranker(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.bags, self.tokens = b.float_collection(TABLES, seed=seed), nn.Embedding(100, 16)
        self.top = nn.Sequential(nn.Linear(51, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.unsharded = nn.Embedding(50, 16)
        self.eval()

    def forward(self, dense, sparse, tokens):
        rows = self.bags(sparse).values(), self.tokens(tokens).mean(1)
        rows = rows[0], rows[1] + self.unsharded(dense[:, 0].long())
        return {"score": self.top(torch.cat([dense, *rows], 1)), "nothing": None}


PATHS = ["bags", "tokens"]
PLACEMENTS = {"user": b.row_wise(0, 1), "item": b.table_wise(1), "tokens": b.table_wise(0)}
PLAN = b.plan_for(Ranker(), PLACEMENTS, paths=PATHS)


def inputs(size, seed=0):
    batch = b.random_batch(TABLES, size, seed)
    sparse = b.torchrec.KeyedJaggedTensor(batch.keys(), batch.values(), lengths=batch.lengths())
    return [torch.rand(size, 3), sparse, torch.randint(100, [size, 4])]


def exported():
    dense, sparse, tokens = example = tuple(inputs(2048))  # large enough for threads
    shapes = torch.export.ShapesCollection()
    for tensor in (dense, sparse.values(), sparse.lengths(), tokens):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(shard(Ranker(), PLAN), example, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_compiled(exported(), (folder := tmp_path_factory.mktemp("compiled")) / "model.pt2")
    save_weights(Ranker(), folder / "weights", paths=PATHS)
    PLAN.save(folder / "plan.json")
    return folder


@pytest.fixture(scope="module")
def served(folder):
    served = load_exported(folder / "model.pt2", PLAN, folder / "weights")
    served.graph_module.forward = None  # so that only the compiled code can answer
    return served


@pytest.mark.parametrize("size", [1, 2, 8, 55])
def test_it_answers_as_the_model_did(served, size):
    given = inputs(size, size)
    torch.testing.assert_close(served(*given), Ranker()(*given))


def test_a_batch_may_have_another_form_than_the_example(served):
    dense, sparse, tokens = given = inputs(5)
    other = b.torchrec.KeyedJaggedTensor(
        sparse.keys(), sparse.values().int(), offsets=sparse.offsets()
    )
    torch.testing.assert_close(served(dense.T.contiguous().T, other, tokens), Ranker()(*given))


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (0, torch.rand(9, 3), "sizes that the export does not take"),
        (0, torch.rand(5, 2), "sizes that the export does not take"),
        (0, torch.rand(5), "2 dimensions"),
        (0, torch.rand(5, 3).double(), "compiled for torch.float32"),
        (1, inputs(4)[1], "sizes that the export does not take"),
        (1, inputs(5)[1].permute([1, 0]), "order of keys"),
        (2, torch.full([5, 4], 100), "has id 100"),
    ],
)
def test_a_wrong_input_is_named(served, place, wrong, message):
    (given := inputs(5))[place] = wrong
    with pytest.raises(BatchError, match=message):
        served(*given)


def test_threads_share_it(served):
    batches = [inputs(3, seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda given: served(*given), batches))

    torch.testing.assert_close(answers, [served(*given) for given in batches])


def test_its_dense_layers_switch_with_the_version(folder, tmp_path):
    save_weights(trainer := Ranker(), tmp_path, paths=PATHS)
    served, given = (
        load_exported(folder / "model.pt2", PLAN, tmp_path, follow="checkpoints"),
        inputs(4),
    )
    publisher = Publisher(tmp_path, trainer)
    trainer.load_state_dict(Ranker(1).state_dict())
    reaches(served, publisher.publish())
    torch.testing.assert_close(served(*given), trainer(*given))
    reaches(served, save_weights(Ranker(2), tmp_path, paths=PATHS, published="drop"))
    torch.testing.assert_close(served(*given), Ranker(2)(*given))


def test_a_process_with_no_compiler_and_no_model_code_runs_it(folder):
    torch.save((given := inputs(1), Ranker()(*given)), folder / "case.pt")
    code = (
        "import torch; from shardplan import Plan; from shardplan_torch import load_exported\n"
        "served = load_exported('model.pt2', Plan.load('plan.json'), 'weights')\n"
        "served.graph_module.forward = None\n"
        "given, expected = torch.load('case.pt', weights_only=False)\n"
        "torch.testing.assert_close(served(*given), expected)"
    )
    variables = {"PATH": "", "CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": str(folder / "new")}
    with chdir(folder):
        in_a_process(exec, code, {}, **variables)


def test_another_processor_or_torch_runs_it_uncompiled(folder, monkeypatch):
    monkeypatch.setattr(compiled, "_target", lambda: ["torch 9.0"])
    with pytest.warns(RuntimeWarning, match=r"was compiled for .*torch 2.* runs uncompiled"):
        served = load_exported(folder / "model.pt2", PLAN, folder / "weights")
    torch.testing.assert_close(served(*(given := inputs(3))), Ranker()(*given))


def test_it_refuses_a_cast(served):
    with pytest.raises(ModelError, match="cannot be cast"):
        served.half()
    assert served.to("cpu").float() is served


def test_a_bad_id_in_a_dense_layer_raises(served):
    (given := inputs(4))[0][3, 0] = 50
    with pytest.raises(RuntimeError):
        served(*given)


def test_it_reads_tensors_that_are_assigned_in_place_of_its_own(folder):
    served, model = load_exported(folder / "model.pt2", PLAN, folder / "weights"), Ranker()
    layer = served.graph_module.get_submodule("top.3")
    layer.bias = model.top[3].bias = nn.Parameter(torch.tensor([5.0]))
    torch.testing.assert_close(served(*(given := inputs(3))), model(*given))
    layer.bias = nn.Parameter(layer.bias.half())
    with pytest.raises(ModelError, match=r"'bias' is now .*float16"):
        served(*given)


def test_a_bare_package_is_refused_with_the_way_to_a_whole_one(folder, tmp_path):
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("package.pt2"))
        (tmp_path / "bare.pt2").write_bytes(archive.read(name))
    with pytest.raises(ModelError, match=r"save_compiled\(program, path\)"):
        load_exported(tmp_path / "bare.pt2", PLAN, folder / "weights")
