"""Checkpoints as libraries write them, and as copies and failed saves leave them."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import save, save_file, save_model
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException

from shardplan import WeightsError
from shardplan_torch import describe, load_dense, save_weights, shard
from tests.release.surface import KEPT
from tests.support.builders import digest_of, plan_for, table_wise, weights_file

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore:Detected an existing checkpoint"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)"),
    pytest.mark.usefixtures("run"),
]


def tables(seed=0, **shapes):
    torch.manual_seed(seed)
    shapes = shapes or {"a": (9, 8), "b": (7, 8)}
    return nn.ModuleDict({name: nn.Embedding(*shape) for name, shape in shapes.items()})


def served(model, weights):
    plan = plan_for(model, {t.name: table_wise(0) for _, t in describe(model).tables()})
    return shard(model, plan, weights=weights)


def assert_serves(weights, source):
    shapes = {name: table.weight.shape for name, table in source.items()}
    model = served(tables(99, **shapes), weights)
    for name, table in source.items():
        assert model[name](torch.arange(table.num_embeddings)).equal(table.weight)


def described(run, *arguments):
    status, out, said = run("describe", *arguments)
    assert status == 0, said
    return {module["path"]: module["kind"] for module in yaml.safe_load(out)["model"]["modules"]}


def save_apart(model, folder, fails_after=None):
    """One file for each table. The save stops as a full disk would stop it."""

    class Planner(dcp.DefaultSavePlanner):
        written = 0

        def resolve_data(self, item):
            self.written += 1
            return super().resolve_data(item)

    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False)
    planner, create = Planner(), writer.fs.create_stream

    def create_stream(path, mode):
        if planner.written == fails_after and os.path.exists(path):
            raise OSError("no space left")
        return create(path, mode)

    writer.fs.create_stream = create_stream
    time.sleep(0.03)  # beyond a tick of the file system's clock
    dcp.save(model.state_dict(), storage_writer=writer, planner=planner)


def test_a_save_that_failed_half_way_over_an_older_one_is_refused(run):
    save_apart(tables(0), "saved")
    with pytest.raises(CheckpointException):
        save_apart(tables(1), "saved", fails_after=1)
    shutil.copytree("saved", "copy that keeps the times")
    for folder in ("saved", "copy that keeps the times"):
        with pytest.raises(WeightsError, match="is a mix of two saves"):
            served(tables(), folder)
        assert run("convert", folder, "ours")[0] == 1
    save_apart(tables(2), "saved")
    assert_serves("saved", tables(2))


def test_a_file_that_is_longer_than_its_index_says_is_of_another_save():
    for folder, model in {"saved": tables(), "other": tables(a=(9, 8), b=(700, 8))}.items():
        dcp.save(model.state_dict(), checkpoint_id=folder)
    shutil.copy("other/__0_0.distcp", "saved")
    with pytest.raises(WeightsError, match="is a mix of two saves"):
        served(tables(), "saved")


def test_a_copy_in_any_order_is_not_taken_for_a_mix():
    save_apart(tables(), "saved")
    Path("copy").mkdir()
    for name in ("__0_0.distcp", ".metadata", "__0_1.distcp"):
        subprocess.run(["cp", f"saved/{name}", "copy"], check=True)
        time.sleep(0.03)
    assert_serves("copy", tables())


def tied(head, seed):
    model = tables(seed, item=(9, 8))
    model[head] = nn.Linear(8, 9, bias=False)
    model[head].weight = model["item"].weight
    return model


def without_the_head(model, path):
    save_file({"item.weight": model["item"].weight.data}, path)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("head", "write"), [("head", save_model), ("scores", save_model), ("head", without_the_head)]
)
def test_a_head_and_its_table_both_get_the_rows_of_a_file_that_has_one_name(head, write, device):
    write(source := tied(head, 0), "tied.safetensors")
    with torch.device(device):
        model = tied(head, 1)
    model = served(model, "tied.safetensors")
    if device == "meta":
        load_dense(model, "tied.safetensors")
    assert model["item"](torch.arange(9)).equal(source["item"].weight)
    assert model[head].weight.equal(source["item"].weight)


def of_torch_ao(table):
    table.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    return torch.ao.nn.quantized.Embedding.from_float(table)


@pytest.mark.parametrize("write", [torch.save, save_file])
@pytest.mark.parametrize("floats", [{}, {"f.weight": torch.rand(5, 8)}])
def test_fp8_tables_are_each_named_and_nothing_is_written(run, write, floats):
    state = {f"t{n}.weight": torch.rand(5, 8).to(torch.float8_e4m3fn) for n in range(8)}
    write(state | floats, "saved")
    status, _, said = run("convert", "saved", "ours")
    assert (status, Path("ours").exists()) == (1, False)
    assert all(f"{key!r}: 5 x 8 float8_e4m3fn" in said for key in state)
    with pytest.raises(WeightsError, match="as 5 x 8 float8_e4m3fn"):
        served(tables(t0=(5, 8)), "saved")
    assert not floats or run("convert", "saved", "ours", "--path", "f")[0] == 0


def test_torch_ao_tables_are_named(run):
    model = tables()
    model["b"] = of_torch_ao(model["b"])
    torch.save(model.state_dict(), "saved")
    status, _, said = run("convert", "saved", "ours")
    assert (status, "'b.weight': 7 x 8 quantized by torch.ao" in said) == (1, True)
    for weights in ("saved", model.state_dict()):
        with pytest.raises(WeightsError, match=r"'b\.weight': it is 7 x 8 quantized by torch\.ao"):
            served(tables(), weights)


def in_shards(rows, ranks):
    """As torch's `HuggingFaceStorageWriter` writes them, which `test_training.py` runs."""
    Path("shards").mkdir(exist_ok=True)
    for rank, part in enumerate(rows.chunk(ranks)):
        place = {"a.weight": {"saved_offsets": [rank * len(rows) // ranks, 0]}}
        name = f"shards/shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file({"a.weight": part}, name, {"DCP_SHARDING_INFO": json.dumps(place)})


def test_shards_whose_last_file_may_be_missing_do_not_shrink_a_table(run):
    in_shards(torch.rand(9, 8), 3)
    status, _, said = run("convert", "shards", "ours")
    assert (status, "heights and widths are a guess" in said) == (0, True)
    before = digest_of(Path("ours"))
    max(Path("shards").iterdir()).unlink()
    status, _, said = run("convert", "shards", "ours")
    assert (status, "has 9 x 8 values in ours, and these files have 6 x 8" in said) == (1, True)
    assert digest_of(Path("ours")) == before
    Path("model.yaml").write_text(run("describe", "shards")[1])
    assert run("convert", "shards", "ours", "--model", "model.yaml")[0] == 0


@pytest.mark.parametrize("negated", [torch._neg_view, lambda x: torch.complex(x, x).conj().imag])
def test_a_negated_view_has_the_values_that_torch_loads(negated):
    state = {key: negated(value) for key, value in tables().state_dict().items()}
    torch.save(state, "saved")
    expected = tables()
    expected.load_state_dict(torch.load("saved"))
    assert expected["a"].weight.equal(-tables()["a"].weight)
    for weights in ("saved", state):
        assert_serves(weights, expected)


def as_deepspeed(state, name="mp_rank_00_model_states.pt"):
    """The layout of DeepSpeed 0.20's `save_checkpoint`, which needs a compiler to run on a CPU."""
    Path("run/global_step7").mkdir(parents=True)
    Path("run/latest").write_text("global_step7")
    around = {"frozen_param_fragments": state, "buffer_names": [], "ds_version": "0.20.4"}
    torch.save({"module": state, **around}, f"run/global_step7/{name}")
    moments = {"optimizer_state_dict": {"flat": [torch.rand(128)]}}
    torch.save(moments, "run/global_step7/zero_pp_rank_0_mp_rank_00_optim_states.pt")


def test_a_deepspeed_folder_is_read():
    as_deepspeed(tables().state_dict())
    for folder in ("run", "run/global_step7"):
        assert_serves(folder, tables())


def test_a_deepspeed_folder_whose_tables_are_cut_gives_the_way_to_whole_ones():
    as_deepspeed({"a.weight": torch.empty(0)}, "zero_pp_rank_0_mp_rank_00_model_states.pt")
    with pytest.raises(WeightsError, match=r"ZeRO stage 3.* zero_to_fp32\.py"):
        served(tables(), "run")


def test_files_that_differ_under_one_key_are_not_taken_for_ranks():
    Path("saves").mkdir()
    state = tables(a=(999, 8)).state_dict()
    for epoch in range(2):
        state["a.weight"][500] = epoch
        torch.save(state, f"saves/epoch{epoch}.pt")
    with pytest.raises(WeightsError, match=r"other values: in epoch0\.pt and epoch1\.pt"):
        served(tables(a=(999, 8)), "saves")


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_a_uint32_buffer_is_loaded(write):
    source, model = tables(0), tables(1)
    for each, value in ((source, 4_000_000_000), (model, 0)):
        each.register_buffer("salt", torch.tensor([value], dtype=torch.uint32))
    write(source.state_dict(), "saved")
    save_weights(model, "ours", weights="saved")
    model = served(model, "saved")
    for weights in ("saved", "ours"):
        model.salt.zero_()
        load_dense(model, weights)
        assert model.salt.tolist() == [4_000_000_000]


def test_a_safetensors_header_may_be_indented():
    content = save(tables().state_dict())
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), indent=1).encode()
    Path("saved").write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    assert_serves("saved", tables())


def test_tables_beside_a_layer_norm_are_no_collection(run):
    bert = nn.ModuleDict({"embeddings": tables(word_embeddings=(9, 8), position_embeddings=(4, 8))})
    bert["embeddings"]["LayerNorm"], bert["pooler"] = nn.LayerNorm(8), nn.Linear(8, 8)
    save_model(bert, "bert.safetensors")
    paths = ["embeddings.word_embeddings", "embeddings.position_embeddings"]
    assert described(run, "bert.safetensors") == dict.fromkeys(paths, "embedding")
    assert run("convert", "bert.safetensors", "ours")[0] == 0
    rows, model = bert["embeddings"]["word_embeddings"].weight, served(bert, "ours")
    assert model["embeddings"]["word_embeddings"](torch.arange(9)).equal(rows)


@pytest.mark.parametrize("other", ["a.weight", "teacher.a.weight"])
def test_of_two_keys_that_end_alike_the_one_with_the_tables_shape_is_taken(other):
    source = tables(a=(9, 8))
    assert_serves({other: torch.rand(9, 64), "student.a.weight": source["a"].weight}, source)


def test_a_torchscript_archive_is_called_one(run):
    torch.jit.script(nn.Embedding(3, 4)).save("scripted.pt")
    assert "is a TorchScript archive" in run("convert", "scripted.pt", "ours")[2]


def test_our_own_weights_file_is_read_under_any_name(run):
    source = tables()
    source["dense"] = nn.Linear(2, 2)
    save_weights(source, "ours")
    Path("elsewhere").mkdir()
    shutil.copy(weights_file(Path("ours")), "elsewhere/model.safetensors")
    for weights in ("elsewhere", "elsewhere/model.safetensors"):
        assert_serves(weights, tables())
        assert run("convert", weights, "again")[0] == 0
        assert digest_of(Path("again")) == digest_of(Path("ours"))
    with pytest.raises(WeightsError, match="is a part of the folder"):
        served(tables(), weights_file(Path("ours")))


def test_a_weights_file_of_the_first_release_is_read_under_any_name(run):
    shutil.copy(KEPT / "checkpoint/weights.safetensors", "renamed.bin")
    assert described(run, "renamed.bin") == described(run, KEPT / "checkpoint")


def test_an_unreadable_plain_table_beside_a_collection_is_named(run):
    state = {"sparse.embedding_bags.a.weight": torch.rand(4, 4)}
    torch.save(state | {"other.weight": torch.rand(4, 4).to(torch.float8_e4m3fn)}, "model.pt")
    status, _, errors = run("convert", "model.pt", "weights")
    assert (status, "'other.weight'" in errors) == (1, True)
    assert run("convert", "model.pt", "weights", "--path", "sparse")[0] == 0
