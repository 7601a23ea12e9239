"""Training checkpoints as `weights`. Each must give the bytes that the model itself gives."""

import argparse
import json
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.tensor import Shard, distribute_tensor

from shardplan import ModelError, WeightsError
from shardplan_torch import load_dense, load_exported, publish_rows, save_weights, shard
from shardplan_torch._store.opening import open_weights
from tests.support import builders, trainer
from tests.support.builders import (
    Table,
    collection,
    column_wise,
    digest_of,
    float_collection,
    plan_for,
    random_batch,
    row_wise,
    table_wise,
)
from tests.support.cluster import in_processes
from tests.support.stock_torchrec import run_on_stock
from tests.support.trainer import whole_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KEY = "sparse.embedding_bags.rows.weight"
PLACEMENTS = {
    "whole": column_wise(0, 1),
    "rows": row_wise(0, 1, 2),
    "columns": row_wise(3, 0),
    "copies": table_wise(1),
    "one_row": table_wise(2),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    in_processes(2, trainer.save_all, folder)
    return folder


@pytest.fixture(scope="module")
def plan():
    return plan_for(whole_model(), PLACEMENTS, data_type="INT8")


@pytest.fixture
def state():
    return whole_model().state_dict()


def served(plan, weights):
    model = shard(whole_model().to("meta"), plan, weights=weights)
    load_dense(model, weights)
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def refused(plan, weights, message):
    model = whole_model()
    before = model.sparse
    with pytest.raises(WeightsError, match=message):
        shard(model, plan, weights=weights)
    assert model.sparse is before


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "name",
    [
        "dcp",
        "dcp/.metadata",
        "uncoordinated",
        "threads",
        "as safetensors",
        "hugging face",
        "dtensors",
        "dtensors.pt",
        "each rank",
        "each rank's dtensors",
        "snapshot",
        "snapshot/.snapshot_metadata",
        "hugging face by key",
    ],
)
def test_what_two_ranks_saved_is_served(saved, plan, name):
    assert_same(served(plan, saved / name), shard(whole_model(), plan))


@pytest.mark.parametrize("name", ["rank0.pt", "rank1.pt", "cut dtensors.pt"])
def test_one_rank_s_part_is_refused(saved, plan, name):
    refused(plan, saved / name, r"table '\w+'.* only \d+ of its \d+ values .* other ranks")


def test_sharded_tensors_that_are_all_here_are_read(plan, state, tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shards = [
            sharded_tensor.Shard.from_tensor_and_offsets(part.contiguous(), [0, 8 * index], 0)
            for index, part in enumerate(state[KEY].chunk(2, dim=1))
        ]
        state[KEY] = sharded_tensor.init_from_local_shards(shards, 13, 16)
        other = KEY.replace("rows", "whole")
        state[other] = distribute_tensor(
            state[other], dist.init_device_mesh("cpu", (1,)), [Shard(0)]
        )
        torch.save(state, tmp_path / "model.pt")
        from_memory = served(plan, state)
    finally:
        dist.destroy_process_group()
    assert_same(from_memory, shard(whole_model(), plan))
    assert_same(served(plan, tmp_path / "model.pt"), from_memory)


def in_files(state, path, index=False):
    path.mkdir()
    owners = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(state)}
    for name in set(owners.values()):
        save_file({key: state[key] for key in state if owners[key] == name}, path / name)
    if index:
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))


def as_views(state, path):
    """Transposed, and inside a larger storage."""
    views = {k: torch.stack([v, v]).mT.contiguous()[1].T for k, v in state.items() if v.dim() == 2}
    torch.save(state | views, path)


def among_other_things(state, path):
    extras = {"args": argparse.Namespace(lr=0.1), "auc": np.float64(0.8), "seen": {1, 2}}
    extras["loop"] = extras
    moments = {"optimizer": {"exp_avg": {key: value * 0 for key, value in state.items()}}}
    torch.save({"state_dict": prefixed("module._orig_mod.", state), **extras, **moments}, path)


def under_our_name(state, path):
    path.mkdir()
    save_file(state, path / "weights.safetensors")


WRITERS = {
    "torch.save": torch.save,
    "torch.save before 1.6": lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False),
    "protocol 5": lambda state, path: torch.save([state], path, pickle_protocol=5),
    "views": as_views,
    "among other things": among_other_things,
    "safetensors": lambda state, path: save_file(prefixed("model.", state), path),
    "several files": in_files,
    "an index": lambda state, path: in_files(state, path, index=True),
    "under our name": under_our_name,
    "dcp": lambda state, path: dcp.save({"model": state}, checkpoint_id=path),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_is_served(plan, writer, dtype, tmp_path):
    WRITERS[writer](whole_model().to(dtype).state_dict(), tmp_path / "saved")
    assert_same(served(plan, tmp_path / "saved"), shard(whole_model().to(dtype).float(), plan))


def test_a_whole_pickled_model_is_served(plan, tmp_path):
    torch.save(whole_model(), tmp_path / "model.pt")
    assert_same(served(plan, str(tmp_path / "model.pt")), shard(whole_model(), plan))


@pytest.mark.parametrize(
    "inside", ["", "_orig_mod.", "module.", "_embedding_module.", "_embedding_bag_collection."]
)
def test_wrappers_may_be_anywhere_in_a_key(plan, state, inside):
    wrapped = {k.replace("sparse.", f"sparse.{inside}"): v for k, v in state.items()}
    assert_same(served(plan, {"a": [prefixed("model.", wrapped)]}), shard(whole_model(), plan))


def test_a_table_is_not_taken_for_its_namesake_in_another_module():
    def towers():
        user = nn.ModuleDict({"bags": float_collection([Table("a")], seed=1)})
        return nn.ModuleDict({"bags": float_collection([Table("a")]), "user": user})

    plan, state = plan_for(towers(), {"a": table_wise(0)}), prefixed("net.", towers().state_dict())
    assert_same(shard(towers().to("meta"), plan, weights=state), shard(towers(), plan))
    del state["net.bags.embedding_bags.a.weight"]
    with pytest.raises(WeightsError, match=r"no table 'a' of module 'bags'(.|\n)*'net\.user\.bags"):
        shard(towers(), plan, weights=state)


def test_two_copies_are_ambiguous_unless_one_has_the_model_s_very_keys(plan, state):
    zeros = {key: value * 0 for key, value in state.items()}
    both = {"model": state, "ema": zeros}
    refused(plan, both, r"several keys .* table 'whole'.*\n  'ema\..*\n  'model\..*\n.*--prefix")
    model = served(plan, state | {"ema": zeros})
    assert_same(model, shard(whole_model(), plan))
    load_dense(model, both, prefix="ema")
    assert not model.dense[0].weight.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: s.pop(KEY),
            r"no table 'rows' of module 'sparse'.*\n  '.*whole.weight': 11 x 16",
        ),
        (
            lambda s: s.update({KEY.replace("rows", "rws"): s.pop(KEY)}),
            r"'rows'.*\n  '.*rws[^\n]*$",
        ),
        (
            lambda s: s.update({KEY: s[KEY][1:]}),
            "'rows'.* 12 x 16 float32, but the plan has 13 x 16",
        ),
        (lambda s: s.update({KEY: s[KEY].long()}), "'rows'.* int64, but the plan has .* floats"),
        (lambda s: s.update({KEY: s[KEY].to("meta")}), "'rows'.* meta device"),
        (lambda s: s[KEY][5].fill_(torch.nan), "row 5 of table 'rows'"),
        (lambda s: s.clear(), "no table 'whole'.* It has no tensors"),
    ],
)
def test_a_bad_table_is_refused(plan, state, change, message, tmp_path):
    change(state)
    torch.save(state, tmp_path / "model.pt")
    for weights in (state, tmp_path / "model.pt"):
        refused(plan, weights, message)


def zero(path):
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut(path, size=None):
    os.truncate(path, path.stat().st_size - 1 if size is None else size)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("dcp", lambda p: cut(p / "__1_0.distcp"), r"table 'whole'.*__1_0.distcp is cut short"),
        ("dcp", lambda p: (p / "__0_0.distcp").unlink(), r"table '\w+'.*__0_0.distcp is missing"),
        ("dcp", lambda p: (p / ".metadata").unlink(), r"no \.metadata.* did not finish"),
        ("dcp", lambda p: cut(p / ".metadata", 900), r"\.metadata is cut short or damaged"),
        ("dcp", lambda p: zero(p / "__1_0.distcp"), "damaged.*whole"),
        ("uncoordinated", lambda p: (p / "__0.metadata").unlink(), "'rows'.* only 96 of its 208"),
        ("hugging face", lambda p: cut(max(p.iterdir())), r"table '\w+'.* is cut short"),
    ],
)
def test_a_damaged_folder_is_refused(saved, plan, name, damage, message, tmp_path):
    damage(shutil.copytree(saved / name, tmp_path / name))
    refused(plan, tmp_path / name, message)


def compress(path):
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in content.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("writer", "damage", "message"),
    [
        ("torch.save", cut, "cut short"),
        ("torch.save", lambda path: cut(path, 0), "cut short"),
        ("torch.save", compress, "compressed"),
        ("torch.save", lambda path: path.write_text("version https://git-lfs"), "or is not a file"),
        ("torch.save", Path.unlink, "does not exist"),
        ("torch.save before 1.6", cut, "table 'whole'.* cut short"),
        ("safetensors", cut, "table 'whole'.* cut short"),
        ("safetensors", lambda path: cut(path, 50), "cut short"),
        ("several files", lambda path: max(path.iterdir()).unlink(), "only 1 of the files"),
        ("an index", lambda path: min(path.iterdir()).unlink(), "missing, and with it key"),
        (
            "under our name",
            lambda p: shutil.copy(*p.iterdir(), p / "b.safetensors"),
            "more than once",
        ),
    ],
)
def test_a_damaged_file_is_refused(plan, state, writer, damage, message, tmp_path):
    WRITERS[writer](state, tmp_path / "saved")
    damage(tmp_path / "saved")
    refused(plan, tmp_path / "saved", message)


def test_a_file_that_is_saved_over_meanwhile_is_never_mixed_in(plan, state, tmp_path):
    torch.save(state, tmp_path / "model.pt")
    source = open_weights(tmp_path / "model.pt")
    torch.save({key: value * 0 for key, value in state.items()}, tmp_path / "model.pt")
    os.utime(tmp_path / "model.pt", (1, 1))  # a clock's tick may be longer than this test
    refused(plan, source, "changed while it was being read")


def test_no_pickle_runs_code(saved, plan, state, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": state, "extra": MakesFolder()}, tmp_path / "model.pt")
    index = shutil.copytree(saved / "dcp", tmp_path / "dcp") / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.storage_meta = MakesFolder()
    index.write_bytes(pickle.dumps(metadata))
    for name in ("model.pt", "dcp"):
        assert_same(served(plan, tmp_path / name), shard(whole_model(), plan))
    index.write_bytes(pickle.dumps(MakesFolder()))
    refused(plan, tmp_path / "dcp", "is not the index")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("writer", ["dcp", "torch.save", "views", "safetensors"])
def test_a_few_rows_of_a_large_chunk_are_read_alone_and_nothing_is_mapped(writer, tmp_path):
    model = float_collection([Table("a", 100_000, 16)])
    WRITERS[writer](model.state_dict(), tmp_path / "saved")
    (module,) = plan_for(model, {"a": table_wise(0)}).request.model.modules
    process, source = psutil.Process(), open_weights(tmp_path / "saved")
    source.check(module)
    before = process.io_counters().read_chars
    rows = source.read("", module.tables[0], 70_000, 70_010)
    assert process.io_counters().read_chars - before < 200_000
    assert rows.view(torch.float32).equal(model.embedding_bags["a"].weight[70_000:70_010])
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("seed", range(12))
def test_quantized_state_dicts_are_served(seed, tmp_path):
    rng, pooled, split = random.Random(seed), seed % 3 > 0, seed % 2 == 0
    tables = builders.random_tables(rng, pooled)
    options = {"quant_state_dict_split_scale_bias": split, "row_alignment": rng.choice([4, 16])}
    source = collection(tables, pooled, register_tbes=True, **options)
    plan, state = plan_for(source, builders.random_placements(rng, tables)), source.state_dict()
    torch.save({key: value.clone() for key, value in state.items()}, tmp_path / "model.pt")
    bare = {k: getattr(v, "elem", v).contiguous().clone() for k, v in state.items()}
    save_file(bare, tmp_path / "model.safetensors")
    for weights in (state, *tmp_path.iterdir()):
        empty = float_collection(tables, pooled).to("meta")
        assert_same(shard(empty, plan, weights=weights), shard(source, plan))


@pytest.mark.parametrize(
    ("stored", "planned"),
    [
        *(
            (Table("a", 50, 8, x), Table("a", 50, 8, y))
            for x, y in [("INT8", "INT4"), ("INT4", "INT8"), ("INT8", "FP16")]
        ),
        (Table("a", 500, 4, "INT8"), Table("a", 500, 4, "FP16")),
        (Table("a", 50, 16), Table("a", 50, 24)),
        (Table("a", 50, 24), Table("a", 50, 16)),
    ],
)
def test_padding_does_not_hide_another_type_or_width(stored, planned):
    state = {k: getattr(v, "elem", v) for k, v in collection([stored]).state_dict().items()}
    model = collection([planned])
    with pytest.raises(WeightsError, match=r"table 'a'.* but the plan has"):
        shard(model, plan_for(model, {"a": table_wise(0)}), weights=state)


def test_stock_torchrec_s_sharded_quantized_modules_are_read_unless_cut_by_columns():
    def state_and_plan(placement):
        stock, topology = build(), {"device_groups": builders.TOPOLOGY["device_groups"][:1]}
        plan = plan_for(stock, {"a": placement}, topology)
        run_on_stock(stock, plan, random_batch(tables, 2))
        return stock.state_dict(), plan

    def build():
        return nn.ModuleDict({"m": collection(tables, quant_state_dict_split_scale_bias=True)})

    tables = [Table("a", 30, 32)]
    state, plan = state_and_plan(row_wise(0, 1))
    assert_same(shard(build(), plan, weights=state), shard(build(), plan))
    with pytest.raises(WeightsError, match=r"table 'a'.* column-wise inference shards"):
        shard(build(), plan, weights=state_and_plan(column_wise(0, 1))[0])


def test_a_quantized_module_s_fp16_rows_can_be_quantized_further():
    state, floats = (
        collection([Table("a", 50, 8, "FP16")]).state_dict(),
        float_collection([Table("a", 50, 8)]),
    )
    plan = plan_for(floats, {"a": table_wise(0)}, data_type="INT8")
    assert_same(shard(floats, plan, weights=state), shard(floats.half(), plan))


def test_save_weights_and_load_exported_take_one_too(saved, plan, tmp_path):
    save_weights(whole_model(), tmp_path / "direct", data_type="INT8")
    save_weights(whole_model().to("meta"), tmp_path / "ours", saved / "dcp", data_type="INT8")
    assert digest_of(tmp_path / "ours") == digest_of(tmp_path / "direct")

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse = whole_model().sparse

        def forward(self, batch):
            return self.sparse(batch).values()

    model, batch = shard(Pooled(), plan), random_batch(trainer.TABLES, 4)
    torch.export.save(torch.export.export(model, (batch,)), tmp_path / "model.pt2")
    assert load_exported(tmp_path / "model.pt2", plan, saved / "dcp")(batch).equal(model(batch))
    other = whole_model().half().state_dict()
    with pytest.raises(WeightsError, match="in the state dict has other rows"):
        load_exported(tmp_path / "model.pt2", plan, other)


def test_a_training_checkpoint_is_never_written_to(saved, state, tmp_path):
    under_our_name(state, tmp_path / "theirs")
    for folder in (saved / "dcp", tmp_path / "theirs"):
        with pytest.raises(WeightsError, match="would replace or hide"):
            save_weights(whole_model(), folder, folder)
        with pytest.raises(WeightsError, match="shardplan convert"):
            publish_rows(folder, "rows", torch.tensor([0]), torch.zeros(1, 16))


def test_dense_layers_keep_their_ties_and_dtypes(plan, state):
    model = whole_model().to("meta")
    model["again"] = nn.Linear(3, 2, bias=False)
    model.again.weight = model.dense[0].weight
    model.dense[1].to_empty(device="cpu").double()
    load_dense(shard(model, plan, weights=state), state)
    assert model.again.weight is model.dense[0].weight
    assert model.again.weight.equal(state["dense.0.weight"])
    assert model.dense[1].running_var.equal(torch.ones(2, dtype=torch.float64))


def test_dense_layers_load_whole_or_not_at_all(plan, state, tmp_path):
    model = shard(whole_model(), plan)
    zeros = {key: value * 0 for key, value in state.items()}
    save_weights(
        whole_model().to("meta"), tmp_path, {k: state[k] for k in state if "dense" not in k}
    )
    for weights, message in [
        (zeros | {"dense.1.bias": torch.ones(3)}, r"'dense.1.bias' as 3 float32, .* is \(2,\)"),
        ({k: v for k, v in zeros.items() if k != "dense.1.bias"}, r"has no 'dense\.1\.bias'"),
        (tmp_path, "has only tables"),
    ]:
        with pytest.raises(WeightsError, match=message):
            load_dense(model, weights)
    model.dense.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ModelError, match=r"'dense\.mask' is on the meta device"):
        load_dense(model, zeros)
    assert_same(model, shard(whole_model(), plan))


def test_torch_s_own_loader_takes_the_dense_layers_too(saved, plan):
    model = shard(whole_model(), plan)
    nn.init.zeros_(model.dense[0].weight)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"app": {"model": model.state_dict()}}, checkpoint_id=saved / "dcp", planner=planner)
    assert_same(model, shard(whole_model(), plan))
