"""Dense layers switch with the version that they belong to. Any others are never touched."""

import pytest
import torch
from torch import nn

from shardplan import InvalidRequestError, WeightsError
from shardplan_torch import (
    Publisher,
    counters,
    load_dense,
    load_exported,
    publish_rows,
    reload,
    save_weights,
    shard,
)
from tests.support.builders import plan_for, table_wise
from tests.support.processes import wait_for
from tests.support.publishing import compact, reaches
from tests.support.whole_models import (
    Towers,
    ids_of,
    publish_all,
    rows,
    save,
    serve,
    shown,
    towers_plan,
)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "weights", 0.1)
    return tmp_path / "weights"


def with_own_layers(folder, **options):
    return shard(Towers(-1), towers_plan(), weights=folder, **options)


def only_tables(value=0):
    model = Towers(value)
    del model.top
    return model


def test_load_dense_reads_the_version_that_the_model_serves(folder):
    model = shard(
        Towers().to("meta"), towers_plan(), weights=folder, version=publish_all(folder, 1)
    )
    publish_all(folder, 2)
    compact(folder)
    load_dense(model, folder)
    assert shown(model) == [1] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_they_switch_in_the_models_own_dtype(folder, dtype):
    model = serve(folder).to(dtype)
    save(folder, 2)
    reload(model, weights=folder)
    assert (shown(model), model.top.bias.dtype) == ([2] * 4, dtype)


def test_they_switch_between_training_checkpoints_that_are_saved_over_each_other(tmp_path):
    torch.save({"model": Towers(1).state_dict(), "step": 1}, trained := tmp_path / "trained.pt")
    model = serve(trained)
    torch.save({"model": Towers(2).state_dict(), "step": 2}, trained)
    reload(model, weights=trained)
    assert shown(model) == [2] * 4


def test_a_reload_leaves_the_users_own_alone(folder):
    model, tuned = with_own_layers(folder), serve(folder)
    nn.init.constant_(tuned.top.bias, -1)
    save(folder, 2)
    for each in (model, tuned):
        reload(each, weights=folder)
    assert (shown(model), shown(tuned)) == ([2, 2, -1, -1], pytest.approx([2, 2, 0.1, -1]))


def test_a_reload_to_other_shapes_is_refused_and_changes_nothing(folder):
    model = serve(folder)
    save_weights(Towers(2, width=3), folder)
    with pytest.raises(WeightsError, match=r"'top.weight' has the shape \[1, 2\], and the new"):
        reload(model, weights=folder)
    assert shown(model) == pytest.approx([0.1] * 4)


def test_a_follower_with_its_own_stops_before_a_change_with_dense_layers(folder, caplog):
    model = with_own_layers(folder, follow="checkpoints")
    reaches(model, Publisher(folder).publish(rows(1)))
    publish_all(folder, 2)
    Publisher(folder).publish(rows(3))
    wait_for(lambda: counters(model)["replaced"] and "load_dense" in caplog.text)
    assert shown(model) == [1, 1, -1, -1]
    load_dense(model, folder)
    reaches(model, 3)
    assert (shown(model), counters(model)["replaced"]) == ([3, 3, 2, 2], 0)


def test_a_follower_with_its_own_takes_a_rollback_that_only_takes_dense_layers_back(folder, run):
    publish_all(folder, 1)
    model = with_own_layers(folder, follow=True)
    run("rollback", folder, "--to", 0)
    reaches(model, 2)
    assert shown(model) == pytest.approx([0.1, 0.1, -1, -1])


def test_a_follower_with_its_own_stops_before_a_new_checkpoint(folder, caplog):
    model = with_own_layers(folder, follow="checkpoints")
    save(folder, 2)
    wait_for(lambda: counters(model)["replaced"] and "the new checkpoint" in caplog.text)
    assert shown(model) == pytest.approx([0.1, 0.1, -1, -1])


def test_a_follower_stops_before_a_checkpoint_that_has_none(folder, caplog):
    model = serve(folder, follow="checkpoints")
    save_weights(only_tables(2), folder)
    wait_for(lambda: counters(model)["replaced"] and "has no dense layers" in caplog.text)
    assert shown(model) == pytest.approx([0.1] * 4)


def test_a_model_that_is_only_tables_takes_everything(folder):
    model = shard(only_tables(), towers_plan(), weights=folder, follow="checkpoints")
    reaches(model, publish_all(folder, 1))
    save(folder, 2, published="drop")
    reaches(model, publish_all(folder, 3))
    assert model.users(ids_of(0, 1)).values()[:, 0].tolist() == [3, 2]


def test_saving_a_model_that_is_only_tables_keeps_its_versions_dense_layers(folder):
    publish_all(folder, 1)
    save_weights(shard(only_tables(), towers_plan(), weights=folder, follow=True), folder)
    assert shown(serve(folder)) == [1] * 4


@pytest.mark.parametrize("count", [5, 40])
def test_a_reload_takes_tables_with_more_or_fewer_rows(folder, count):
    model = serve(folder)
    save_weights(Towers(2, rows=count), folder)
    with pytest.raises(InvalidRequestError, match=f"weights: is needed.* the plan has {count}"):
        reload(model, towers_plan(count))
    reload(model, towers_plan(count), folder)
    assert shown(model, count - 1) == [2] * 4
    assert model.users.embedding_bag_configs()[0].num_embeddings == count


def test_an_output_head_that_is_tied_to_a_table_has_its_rows(tmp_path):
    def build(value):
        model = nn.Sequential(nn.Embedding(3, 16), nn.Linear(16, 3, bias=False))
        model[1].weight = nn.init.constant_(model[0].weight, value)
        return model

    def start():
        plan = plan_for(build(0), {"0": table_wise(0)})
        model = shard(build(0), plan, weights=tmp_path, follow="checkpoints")
        load_dense(model, tmp_path)
        return model

    save_weights(build(1), tmp_path)
    model = start()
    reaches(model, publish_rows(tmp_path, "0", [1], torch.full((1, 16), 2.0)))
    assert [each(torch.tensor(0)).tolist() for each in (model, start())] == [[16, 32, 16]] * 2
    reaches(model, save_weights(build(3), tmp_path, published="drop"))
    assert model(torch.tensor(0)).tolist() == [144] * 3


def exported(model, example, plan, folder, **options):
    torch.export.save(torch.export.export(model, (example,)), path := folder / "model.pt2")
    return load_exported(path, plan, folder, **options)


def test_an_exported_head_that_is_tied_to_a_table_takes_its_rows(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 16), nn.Linear(16, 3, bias=False))
    model[1].weight = nn.init.ones_(model[0].weight)
    save_weights(model, tmp_path)
    plan, ids = plan_for(model, {"0": table_wise(0)}), torch.tensor([0])
    loaded = exported(shard(model, plan, weights=tmp_path), ids, plan, tmp_path, follow=True)
    reaches(loaded, publish_rows(tmp_path, "0", [1], torch.full((1, 16), 2.0)))
    assert loaded(ids).tolist() == [[16, 32, 16]]


def test_an_export_takes_the_dense_layers_that_were_published_after_it(tmp_path):
    save(tmp_path, 1)
    before = serve(tmp_path)
    publish_all(tmp_path, 2)
    loaded = exported(before, ids_of(0), towers_plan(), tmp_path, follow=True, check_weights=False)
    load_dense(loaded, tmp_path)
    reaches(loaded, publish_all(tmp_path, 3))
    assert shown(loaded) == [3] * 4


def test_a_saved_export_loads_into_the_model_that_it_came_from(tmp_path):
    save(tmp_path, 1)
    save_weights(exported(serve(tmp_path), ids_of(0), towers_plan(), tmp_path), tmp_path / "saved")
    assert shown(serve(tmp_path / "saved")) == [1] * 4


@pytest.mark.parametrize("source", ["model", "state dict"])
def test_a_layer_with_two_names_changes_under_both(tmp_path, source):
    model = Towers(1)
    model.twin = model.top
    save_weights(model, tmp_path, None if source == "model" else model.state_dict())
    Publisher(tmp_path).publish(dense={"twin.bias": torch.tensor([2.0])})
    load_dense(model := shard(model, towers_plan(), weights=tmp_path), tmp_path)
    assert shown(model) == [1, 1, 1, 2]


def test_an_expanded_buffer_switches_too(tmp_path):
    model = Towers(1)
    model.register_buffer("scale", torch.ones(1).expand(3))
    save_weights(model, tmp_path)
    model = shard(model, towers_plan(), weights=tmp_path, follow=True)
    reaches(model, Publisher(tmp_path).publish(dense={"scale": torch.full((3,), 2.0)}))
    assert model.scale.tolist() == [2, 2, 2]
