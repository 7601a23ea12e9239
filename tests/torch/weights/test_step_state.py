"""The state of managed collision and of feature processors travels with the tables."""

from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from shardplan import Plan, WeightsError
from shardplan_torch import (
    Publisher,
    describe,
    load_dense,
    save_weights,
    shard,
    update_rows,
)
from shardplan_torch._torchrec.internals import lookup_of
from tests.support import step_trainer
from tests.support.builders import (
    TOPOLOGY,
    Table,
    digest_of,
    float_collection,
    make_batch,
    plan_for,
    table_wise,
    weights_file,
)
from tests.support.cluster import in_processes
from tests.support.sharded_models import PLACEMENTS
from tests.support.step_models import (
    CPU,
    assert_same,
    feature_processed,
    known_ids,
    managed_collision,
    mch,
    mpzch,
    own_collection,
    own_dict,
    position_dict,
    raw_batch,
    row_batch,
)

# isort: split
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CASES = {
    "mch": (managed_collision, raw_batch),
    "mpzch": (partial(managed_collision, mpzch, False), raw_batch),
    "positions": (feature_processed, row_batch),
    "a dict of positions": (partial(feature_processed, position_dict), row_batch),
    "own processors": (partial(feature_processed, own_dict), row_batch),
    "own collection": (partial(feature_processed, own_collection), row_batch),
}


def empty(build):
    with torch.device("meta"):
        return nn.ModuleDict({"sparse": build()})


def served(build, weights, **options):
    model = empty(build)
    return shard(model, plan_for(model, PLACEMENTS, **options), weights=weights)


@pytest.mark.parametrize("case", CASES)
def test_a_model_on_the_meta_device_gets_its_state_from_any_checkpoint(case, run):
    build, make_batch = CASES[case]
    source = nn.ModuleDict({"sparse": build(seed=3)})
    state = {f"module.{key}": value for key, value in source.state_dict().items()}
    torch.save(
        {"model": state, "optimizer": {"state": {k: {"m": v} for k, v in state.items()}}}, "a.pt"
    )
    save_file(state, "a.safetensors")
    save_weights(source, "direct")
    save_weights(served(build, "direct"), "from the sharded")
    save_weights(empty(build), "from the trainer's", weights="a.pt")
    assert run("convert", "a.safetensors", "converted")[0] == 0
    assert run("convert", "direct", "copied")[0] == 0
    folders = [path for path in Path().iterdir() if path.is_dir()]
    assert len(folders) == 5
    assert len(set(map(digest_of, folders))) == 1
    for weights in (state, "a.pt", "a.safetensors", "converted"):
        model = served(build, weights)
        assert_same(model["sparse"](make_batch(9)), source["sparse"](make_batch(9)))
    load_dense(model, "a.pt")
    assert not model.load_state_dict(source.state_dict(), strict=False).missing_keys
    printed = yaml.safe_load(run("describe", "a.pt")[1])["model"]["modules"][0]
    (expected,) = describe(source).model_dump()["modules"]
    assert printed["state_bytes"] == expected["state_bytes"]
    (steps,) = {tuple(t["steps"]) for t in (*printed["tables"], *expected["tables"])}
    assert steps == (case if case in ("mch", "mpzch") else "processor",)
    assert printed.get("is_weighted", False) == expected["is_weighted"]


@pytest.mark.parametrize("case", ["mch", "mpzch", "positions"])
def test_a_quantized_models_state_dict_serves_its_float_form(case):
    build, make_batch = CASES[case]
    source = nn.ModuleDict({"sparse": build(seed=3, quantized=True)})
    found = served(build, source.state_dict(), data_type="INT8")["sparse"](make_batch(9))
    expected = source["sparse"](make_batch(9))
    found, expected = (x[0] if isinstance(x, tuple) else x for x in (found, expected))
    for key in expected.keys():  # noqa: SIM118
        parts = (x[key].values() if isinstance(x, dict) else x[key] for x in (found, expected))
        torch.testing.assert_close(*parts)


def test_what_two_ranks_trained_is_converted_planned_and_served(run, tmp_path):
    in_processes(2, step_trainer.train, tmp_path)
    Path("model.yaml").write_text(run("describe", "dcp")[1])
    Path("topology.yaml").write_text(yaml.safe_dump(TOPOLOGY))
    assert run("plan", "model.yaml", "topology.yaml", "-o", "plan.json")[0] == 0
    assert run("convert", "dcp", "ours")[0] == 0
    expected, for_unseen = torch.load("answers.pt")
    assert len(for_unseen[:, 0].unique()) >= 2
    assert len(expected[:, 0].unique()) == len(expected)  # every raw id has a row of its own
    for weights in ("dcp", "ours", "saved again"):
        with torch.device("meta"):
            model = step_trainer.Model()
        model = shard(model, Plan.load("plan.json"), weights=weights)
        torch.testing.assert_close(model(*step_trainer.batch()), expected)
        torch.testing.assert_close(model(*step_trainer.batch(step_trainer.UNSEEN)), for_unseen)
        save_weights(model, "saved again")


def test_the_digest_covers_the_state(tmp_path):
    source = managed_collision()
    save_weights(source, tmp_path / "before")
    source.train()(raw_batch(50))  # it learns more ids, and no row changes
    save_weights(source, tmp_path / "after")
    assert digest_of(tmp_path / "before") != digest_of(tmp_path / "after")
    with safe_open(weights_file(tmp_path / "after"), "pt") as opened:
        stored = opened.get_tensor("state::whole._mch_sorted_raw_ids").clone().view(torch.int64)
    remaps = source._managed_collision_collection._managed_collision_modules
    assert stored.equal(remaps["whole"]._mch_sorted_raw_ids)


def test_publishing_and_compacting_keep_the_state(run):
    save_weights(nn.ModuleDict({"sparse": managed_collision()}), "weights")
    expected, values = served(managed_collision, "weights"), torch.ones(60, 16)
    rows = expected["sparse"].steps.state["rows._mch_remapped_ids_mapping"][:60]
    update_rows(expected, "rows", rows, values)
    Publisher("weights").publish({"rows": (known_ids(1), values)})
    assert run("compact", "weights")[0] == 0
    found = served(managed_collision, "weights")
    assert_same(found["sparse"](raw_batch(9)), expected["sparse"](raw_batch(9)))


def test_state_of_many_blocks_is_verified(tmp_path):
    def build():
        bags, remaps = float_collection([Table("t", 300_001, 1)]), {"t": mch(0, 300_001)}
        collisions = ManagedCollisionCollection(remaps, bags.embedding_bag_configs())
        return ManagedCollisionEmbeddingBagCollection(bags, collisions).eval()

    source, plan = build(), plan_for(build(), {"t": table_wise(0)})
    remap = source._managed_collision_collection._managed_collision_modules["t"]
    remap._mch_sorted_raw_ids.copy_(7 * torch.arange(300_001))
    remap._mch_remapped_ids_mapping.copy_(torch.randperm(300_001))
    save_weights(source, tmp_path)
    batch = make_batch({"t": [[n] for n in range(0, 2_200_000, 9001)]})
    assert_same(shard(build(), plan, weights=tmp_path)(batch), source(batch))
    file = weights_file(tmp_path)
    content = file.read_bytes()
    for damaged, message in (
        (
            content[:-9999] + b"?" + content[-9998:],
            "damaged: state 't._mch_sorted_raw_ids' of module '' fails its checksum",
        ),
        (content[:-9999], "truncated.*'t._mch_sorted_raw_ids'"),
    ):
        file.write_bytes(damaged)
        with pytest.raises(WeightsError, match=message):
            shard(build(), plan, weights=tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: managed_collision()._embedding_module, "but not 'whole._mch_sorted.*have none"),
        (partial(managed_collision, mpzch), r"but not 'whole._mch_sorted.*_hash_zch_identities"),
    ],
)
def test_weights_with_other_state_are_refused_and_the_model_is_as_it_was(other, message, tmp_path):
    source, model = nn.ModuleDict({"sparse": other()}), empty(managed_collision)
    save_weights(source, tmp_path)
    before = model["sparse"]
    for weights in (tmp_path, source.state_dict()):
        with pytest.raises(WeightsError, match=message):
            shard(model, plan_for(model, PLACEMENTS), weights=weights)
        with pytest.raises(WeightsError, match=message):
            save_weights(model, tmp_path / "new", weights)
    assert model["sparse"] is before
    assert not (tmp_path / "new").exists()


def test_state_of_another_shape_is_refused():
    state = nn.ModuleDict({"sparse": feature_processed()}).state_dict()
    state["sparse._feature_processors.position_weights.rows"] = torch.ones(5)
    with pytest.raises(WeightsError, match=r"'position_weights.rows' .* \[5\], but .* \[4\]"):
        served(feature_processed, state)


@pytest.mark.parametrize("build", [managed_collision, feature_processed])
def test_a_bare_collection_refuses_weights_that_were_trained_behind_steps(build, tmp_path):
    source = nn.ModuleDict({"sparse": build()})
    save_weights(source, tmp_path)
    for weights in (tmp_path, source.state_dict()):
        with pytest.raises(WeightsError, match="trained behind managed collision or feature"):
            served(lambda: lookup_of(build()), weights)


def test_a_folder_with_managed_collision_can_still_be_benchmarked(run):
    model = nn.ModuleDict({"sparse": managed_collision()})
    save_weights(model, "weights")
    plan_for(model, PLACEMENTS).save("plan.json")
    assert run("bench", "plan.json", "--weights", "weights", "--seconds", "0.1")[0] == 0


def test_mpzch_state_with_another_number_of_buckets_is_refused(tmp_path):
    source = nn.ModuleDict({"sparse": managed_collision(partial(mpzch, total_num_buckets=2))})
    save_weights(source, tmp_path)
    for weights in (tmp_path, source.state_dict()):
        with pytest.raises(WeightsError, match=r"trained with 2 buckets .* the model has 4"):
            served(partial(managed_collision, mpzch), weights)


@pytest.mark.parametrize("input_size", [2**63 - 1, 100, 0])
@pytest.mark.parametrize("edges", [[0, 4, 8], [0, 3, 6, 8]])
def test_an_unseen_id_reads_the_last_row_of_the_rank_that_fbgemm_sends_it_to(input_size, edges):
    bags = float_collection([Table("t", 8)])
    remaps = {"t": MCHManagedCollisionModule(8, CPU, LFU_EvictionPolicy(), 1, input_size)}
    collisions = ManagedCollisionCollection(remaps, bags.embedding_bag_configs())
    model = ManagedCollisionEmbeddingBagCollection(bags, collisions, True).eval()
    remaps["t"]._output_segments_tensor[: len(edges)] = torch.tensor(edges)
    ids, ranks = torch.tensor([777_777, 0, 33, 34, 50, 99, 101, 103, 2**62, -1, -2]), len(edges) - 1
    lengths, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
        *(torch.ones_like(ids), ids, False, False, torch.tensor([-(-input_size // ranks)]), ranks),
        total_num_blocks=torch.tensor([[ranks]]),
        keep_orig_idx=True,
    )
    model = shard(model, plan_for(model, {"t": table_wise(0)}))
    _, rows = model(make_batch({"t": [ids.tolist()]}))
    assert rows.values().tolist() == [edges[x + 1] - 1 for x in lengths.view(ranks, -1).argmax(0)]
