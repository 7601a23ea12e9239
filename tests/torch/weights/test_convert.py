"""`shardplan describe` and `shardplan convert`."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import save_file
from torch import nn

from shardplan import Plan
from shardplan_torch import describe, load_dense, save_weights, shard
from tests.support.builders import (
    DATA_TYPES,
    TOPOLOGY,
    Table,
    collection,
    digest_of,
    float_collection,
    make_batch,
    plan_for,
    table_wise,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def model():
    torch.manual_seed(0)
    bags = float_collection([Table("user_id", 300, 32), Table("user_age", 9), Table("item", 50)])
    history = float_collection([Table("item", 40, 8)], pooled=False)
    tower = nn.ModuleDict({"history": history, "top": nn.Linear(4, 1, bias=False)})
    return nn.ModuleDict({"bags": bags, "tower": tower})


@pytest.fixture
def source(run):
    state = {f"module.{key}": value for key, value in model().state_dict().items()}
    moments = {key: {"exp_avg": value} for key, value in state.items()}
    dcp.save({"app": {"net": state, "optim": moments}}, checkpoint_id="trained")
    return "trained"


def described(run, *arguments):
    status, out, errors = run("describe", *arguments)
    assert status == 0, errors
    modules = yaml.safe_load(out)["model"]["modules"]
    return {
        (m["path"], t["name"]): tuple(t.values())[1:] for m in modules for t in m["tables"]
    }, errors


def test_describe_gives_a_model_that_can_be_planned_and_served(run, source):
    _, out, errors = run("describe", source, "--data-type", "int8")
    assert re.search(r"feature_names(.|\n)*pooling(.|\n)*leave out 'app\.net\.module\.'", errors)
    Path("model.yaml").write_text(out)
    Path("topology.yaml").write_text(yaml.safe_dump(TOPOLOGY))
    assert run("plan", "model.yaml", "topology.yaml", "-o", "plan.json")[0] == 0
    plan = Plan.load("plan.json")
    expected = describe(model(), data_type="INT8")
    assert describe(shard(model().to("meta"), plan, weights=source)) == expected

    save_weights(model(), "direct", data_type="INT8")
    for file in ("model.yaml", "plan.json"):
        assert run("convert", source, f"by {file}", "--model", file)[0] == 0
        assert digest_of(Path(f"by {file}")) == digest_of(Path("direct"))


def test_convert_writes_what_save_weights_does_and_reports_the_errors(run, source):
    types = {"*": "INT8", "user_*": "INT4", "user_age": "FP32", "tower.history:*": "FP16"}
    options = [f"--data-type={key}={name}".replace("=*=", "=") for key, name in types.items()]
    status, out, errors = run("convert", source, "ours", *options)
    assert (status, errors.splitlines()[-1]) == (0, "Saved 4 tables to ours, as version 0")
    save_weights(model(), "direct", data_type=types)
    assert digest_of(Path("ours")) == digest_of(Path("direct"))

    def error(data_type):
        bags, batch = (
            model().bags,
            make_batch(
                {"user_id": [[i] for i in range(300)], "user_age": [[]] * 300, "item": [[]] * 300}
            ),
        )
        places = dict.fromkeys(bags.embedding_bags, table_wise(0))
        found = shard(bags, plan_for(bags, places, data_type=data_type))(batch)["user_id"]
        exact = model().bags.embedding_bags["user_id"].weight
        return f"{(found - exact).norm() / exact.norm():.2%}"

    lines = {cells[0]: cells[1:] for line in out.splitlines() if (cells := re.split("  +", line))}
    int4, int8 = ["5.86 KiB", error("INT4")], ["10.55 KiB", error("INT8")]
    assert lines["user_id"] == ["300 x 32", "INT4", *int4, *int8, *int4]
    assert lines["user_age"][:4] == ["9 x 16", "FP32", "576 B", "0.00%"]
    assert lines["Total"][0] == "8.02 KiB"


def test_our_own_float_checkpoint_can_be_described_and_quantized(run):
    save_weights(model(), "floats")
    save_weights(model(), "direct", data_type="INT4")
    assert described(run, "floats")[0]["tower.history", "item"][:2] == (40, 8)
    assert run("convert", "floats", "ours", "--data-type", "INT4")[0] == 0
    assert digest_of(Path("ours")) == digest_of(Path("direct"))


@pytest.mark.parametrize("split", [False, True])
def test_a_quantized_state_dict_is_converted_as_it_is(run, split):
    tables = [Table(name, 200, 24, name) for name in DATA_TYPES]
    quantized = collection(tables, quant_state_dict_split_scale_bias=split)
    torch.save({k: v.clone() for k, v in quantized.state_dict().items()}, "model.pt")
    status, out, errors = run("convert", "model.pt", "ours")
    assert (status, "are guessed from their bytes" in errors) == (0, True)
    assert re.search(r"INT4 +200 x 24 +INT4 +3.12 KiB +- ", out)
    save_weights(quantized, "direct")
    assert digest_of(Path("ours")) == digest_of(Path("direct"))
    assert "only float rows" in run("convert", "model.pt", "ours", "--data-type", "INT2")[2]


def test_plain_embeddings_are_taken_when_named_or_when_there_is_no_collection(run):
    plain = {"emb_l.0.weight": torch.zeros(1 << 19, 8), "emb_l.1.weight": torch.zeros(7, 8)}
    plain |= {"top_l.0.weight": torch.zeros(1, 8), "top_l.0.bias": torch.zeros(1)}
    torch.save({"state_dict": plain, "epoch": 3}, "plain.pt")
    save_file(plain | model().state_dict(), "both.safetensors")
    expected = {
        ("emb_l.0", "emb_l_0"): (1 << 19, 8, "FP32"),
        ("emb_l.1", "emb_l_1"): (7, 8, "FP32"),
    }
    assert described(run, "plain.pt")[0] == expected
    assert described(run, "both.safetensors", "--path", "emb_l.*")[0] == expected
    tables, errors = described(run, "both.safetensors")
    assert {path for path, _ in tables} == {"bags", "tower.history"}
    assert errors.endswith("name them with --path:\n  'emb_l.0.weight': 524288 x 8 float32\n")


def test_plain_embeddings_are_served_from_the_trainer_s_file_and_from_its_conversion(run):
    def dlrm():
        torch.manual_seed(0)
        bags = nn.ModuleList(nn.EmbeddingBag(rows, 8, mode="sum") for rows in (9, 5))
        return nn.ModuleDict({"emb_l": bags, "top_l": nn.Sequential(nn.Linear(8, 1))})

    torch.save({"state_dict": dlrm().state_dict(), "iter": 7}, "model.pt")
    assert run("convert", "model.pt", "ours")[0] == 0
    plan = plan_for(dlrm(), dict.fromkeys(["emb_l_0", "emb_l_1"], table_wise(0)))
    for weights in ("model.pt", "ours"):
        served = shard(dlrm().to("meta"), plan, weights=weights)
        load_dense(served, "model.pt")
        found, expected = (m.top_l(m.emb_l[1](torch.tensor([[4, 2]]))) for m in (served, dlrm()))
        assert found.equal(expected)


def test_a_list_of_plain_embeddings_may_have_the_name_that_a_collection_uses(run):
    torch.save({"tower.embeddings.0.weight": torch.zeros(7, 8)}, "model.pt")
    assert list(described(run, "model.pt", "--path", "tower*")[0]) == [("tower", "0")]
    plain = described(run, "model.pt", "--path", "tower.embeddings.*")[0]
    assert list(plain) == [("tower.embeddings.0", "tower_embeddings_0")]


def test_a_prefix_chooses_among_copies_and_says_where_paths_start(run):
    state = {f"model.{key}": value for key, value in model().state_dict().items()}
    torch.save({"live": state, "ema": state}, "model.pt")
    assert re.search(r"'live\..*\n.*'ema\..*\n.*--prefix", run("describe", "model.pt")[2])
    assert ("model.bags", "item") in described(run, "model.pt", "--prefix", "ema")[0]
    assert ("bags", "item") in described(run, "model.pt", "--prefix", "ema.model.")[0]
    assert len(described(run, "model.pt", "--prefix", "")[0]) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data-type", "INT7"], "one TYPE or TABLE=TYPE"),
        (["--data-type", "a=INT8,b=INT4"], "one TYPE or TABLE=TYPE"),
        (["--data-type", "INT8", "--data-type", "INT4"], "two types"),
        (["--data-type", "usr_id=INT4"], "did you mean 'user_id'"),
        (["--data-type", "item=INT4"], "say 'bags:item' or 'tower.history:item'"),
        (["--prefix", "model"], r"no key under 'model'.*\['app'\]"),
        (["--path", "bag"], "no module that --path 'bag' matches"),
        (["--model", "nowhere.yaml"], "nowhere.yaml: cannot be read"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(run, source, options, message):
    status, out, errors = run("convert", source, "ours", *options)
    assert (status > 0, out, Path("ours").exists()) == (True, "", False)
    assert re.search(message, errors)


def test_a_key_cannot_drive_the_terminal(run):
    torch.save({"embedding_bags.a\x1b[2J.weight": torch.ones(3, 4)}, "model.pt")
    for command in (["describe", "model.pt"], ["convert", "model.pt", "ours"]):
        assert "\x1b" not in "".join(run(*command)[1:])
