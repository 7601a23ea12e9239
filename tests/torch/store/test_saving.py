"""What a save does with the rows that were published to its folder."""

import shutil

import pytest
import torch
from torch import nn

from shardplan import InvalidRequestError, WeightsError
from shardplan_torch import (
    Publisher,
    counters,
    describe,
    save_weights,
    shard,
    update_rows,
)
from shardplan_torch._sources.from_modules import ModuleWeights
from tests.support.builders import plan_for, table_wise
from tests.support.processes import wait_for
from tests.support.publishing import compact, files_in, reaches, weights_files
from tests.support.remote_models import busy
from tests.support.step_models import known_ids, managed_collision
from tests.support.whole_models import (
    ROWS,
    Towers,
    dense,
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
    assert save(tmp_path / "weights", 0) == 0
    return tmp_path / "weights"


def users(folder, count=4, **options):
    return serve(folder, **options)(ids_of(*range(count)))[:, 0].tolist()


def publish(folder, id_, value, step=None):
    return Publisher(folder).publish(rows(value, [id_], ["user"]), step=step)


def during_the_save(monkeypatch, work):
    def read(*arguments, read=ModuleWeights.read):
        monkeypatch.undo()
        work()
        return read(*arguments)

    monkeypatch.setattr(ModuleWeights, "read", read)


def test_versions_go_on_over_checkpoints(folder):
    assert [publish(folder, 0, 1), save(folder, 2, published="drop"), publish(folder, 0, 3)] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("compacted", [False, True])
def test_a_save_that_would_drop_rows_is_refused_at_once_with_their_count(
    folder, compacted, monkeypatch
):
    publish_all(folder, 1, ids=[0, 1, 2])
    publish_all(folder, 1, ids=[2])
    if compacted:
        compact(folder)
    before = files_in(folder)
    during_the_save(monkeypatch, pytest.fail)
    with pytest.raises(WeightsError, match=r"6 published rows and 2 published dense .*published="):
        save(folder, 9)
    assert files_in(folder) == before


def test_convert_is_refused_until_it_is_told(folder, run):
    publish(folder, 1, 5)
    torch.save(Towers(9).state_dict(), "trained.pt")
    status, _, errors = run("convert", "trained.pt", folder)
    assert (status, "drop 1 published row," in errors, "--published" in errors) == (1, True, True)
    assert run("convert", "trained.pt", folder, "--published", "keep", "--step", 7)[0] == 0
    assert (users(folder), shown(serve(folder))) == ([9, 5, 9, 9], [9] * 4)


@pytest.mark.parametrize(("published", "row"), [(None, None), ("keep", 5), ("drop", 9)])
def test_a_change_that_arrives_during_the_save_counts(folder, monkeypatch, published, row):
    during_the_save(monkeypatch, lambda: publish(folder, 0, 5))
    if published is None:
        with pytest.raises(WeightsError, match="drop 1 published row"):
            save(folder, 9)
        assert (users(folder, 2), len(weights_files(folder))) == ([5, 0], 1)
    else:
        save(folder, 9, published=published)
        assert users(folder, 2) == [row, 9]


def test_a_model_that_is_behind_the_folder_lacks_only_the_later_rows(folder):
    publish(folder, 0, 1)
    model = serve(folder)
    update_rows(model, "user", [0], torch.full((1, 16), 8.0))
    publish(folder, 1, 2)
    with pytest.raises(WeightsError, match="drop 1 published row,"):
        save_weights(model, folder)
    save_weights(model, folder, published="keep")
    assert users(folder) == [8, 2, 0, 0]


@pytest.mark.parametrize("source", ["folder", "follower"])
def test_rows_that_a_save_took_from_the_folder_still_count_as_published(folder, source):
    publish(folder, 0, 1, step=5)
    if source == "folder":
        save_weights(Towers(), folder, weights=folder)
    else:
        save_weights(serve(folder, follow=True), folder)
    with pytest.raises(WeightsError, match="drop 1 published row,"):
        save(folder, 9, step=4)


@pytest.mark.parametrize("compacted", [False, True])
def test_keep_carries_over_the_changes_with_a_later_step(folder, compacted):
    for id_, step in enumerate([10, 20, 30]):
        publish(folder, id_, step, step)
    Publisher(folder).publish(dense=dense(30), step=30)
    for step, expected in [(10, [9, 20, 30, 9]), (20, [9, 9, 30, 9])]:
        if compacted:
            compact(folder)
        save(folder, 9, step=step, published="keep")
        assert (users(folder), shown(serve(folder))[2:]) == (expected, [30, 30])


def test_a_save_whose_step_covers_every_change_needs_no_choice(folder):
    publish_all(folder, 1, step=10)
    save(folder, 9, step=10)
    assert shown(serve(folder)) == [9] * 4


@pytest.mark.parametrize(("change_step", "save_step"), [(None, 5), (5, None), (None, None)])
def test_a_change_whose_step_cannot_be_compared_is_carried_over_once(
    folder, change_step, save_step
):
    publish(folder, 0, 1, change_step)
    for expected in (1, 9):
        save(folder, 9, step=save_step, published="keep")
        compact(folder)
        assert users(folder, 1) == [expected]


def test_keep_gives_rows_the_new_type(folder):
    publish(folder, 1, 3)
    for data_type in ("INT8", "INT4"):
        save(folder, 1, data_type=data_type, published="keep")
        assert users(folder, 2, plan=towers_plan(data_type=data_type)) == [1, 3]
        publish(folder, 1, 3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Towers(dim=32), "their width is 16, and its is 32"),
        (Towers(rows=ROWS - 1), "one has id 19, and its table has 19 rows"),
        (Towers(width=3), r"'top.weight' .* \[1, 2\], and it has the shape \[1, 3\]"),
    ],
)
def test_keep_is_refused_where_a_row_would_mean_something_else(folder, model, message):
    publish_all(folder, 1, ids=[ROWS - 1])
    with pytest.raises(WeightsError, match=message):
        save_weights(model, folder, published="keep")
    assert (shown(serve(folder), ROWS - 1), len(weights_files(folder))) == ([1] * 4, 1)


def test_keep_is_refused_under_another_id_map(tmp_path):
    save_weights(managed_collision(), tmp_path)
    Publisher(tmp_path).publish({"rows": (known_ids(1)[:1], torch.ones(1, 16))})
    assert save_weights(managed_collision(), tmp_path, stage=True, published="keep") == 2
    with pytest.raises(WeightsError, match="another id map"):
        save_weights(managed_collision(seed=1), tmp_path, published="keep")
    assert save_weights(managed_collision(), tmp_path, published="keep") == 3


def test_a_following_model_is_saved_at_one_version(folder, tmp_path):
    model, values = serve(folder, follow=True), iter(range(1, 10**6))
    with busy(lambda: publish_all(folder, next(values), ids=range(ROWS))):
        for number in range(7):
            wait_for(lambda number=number: counters(model)["version"] > 20 * number)
            save_weights(model, tmp_path / str(number))
    for number in range(7):
        assert len(serve(tmp_path / str(number))(ids_of(*range(ROWS))).unique()) == 1


def test_a_follower_is_rescued_into_a_folder_that_was_put_back(folder, tmp_path):
    publish_all(folder, 1)
    shutil.copytree(folder, tmp_path / "backup")
    model, other = serve(folder, follow=True), serve(folder, follow="checkpoints")
    for value in (2, 3):
        reaches(model, version := publish_all(folder, value))
    reaches(other, version)
    shutil.rmtree(folder)
    (tmp_path / "backup").rename(folder)
    wait_for(lambda: counters(model)["replaced"] and counters(other)["replaced"])
    assert save_weights(model, folder) > version
    assert shown(serve(folder)) == [3] * 4
    reaches(other, publish_all(folder, 4))


def test_a_follower_does_not_take_a_restored_folder_that_has_caught_up_in_number(folder, tmp_path):
    shutil.copytree(folder, backup := tmp_path / "backup")
    model = serve(folder, follow=True)
    reaches(model, publish_all(folder, 1))
    for value in (7, 8, 9):
        publish_all(backup, value)
    compact(backup)
    folder.rename(tmp_path / "lost")
    backup.rename(folder)
    wait_for(lambda: counters(model)["replaced"])
    assert shown(model) == [1] * 4


def test_float_rows_take_the_folders_types_unless_told(run):
    def types():
        return [table.data_type for _, table in describe(Towers(), weights="weights").tables()]

    save("weights", 0, data_type={"user": "INT8", "item": "INT4"})
    torch.save(Towers(1).state_dict(), "trained.pt")
    for work in (lambda: run("convert", "trained.pt", "weights"), lambda: save("weights", 2)):
        work()
        assert types() == ["INT8", "INT4"]
    run("convert", "trained.pt", "weights", "--data-type", "item=FP16")
    assert types() == ["INT8", "FP16"]


@pytest.mark.parametrize("source", ["model", "sharded", "file"])
def test_tables_that_share_a_tensor_both_take_what_is_published_to_one(source, run):
    def tied():
        model = Towers()
        model.items.embedding_bags["item"].weight = model.users.embedding_bags["user"].weight
        return model

    if source == "file":
        torch.save(tied().state_dict(), "trained.pt")
        run("convert", "trained.pt", "weights")
    else:
        save_weights(tied() if source == "model" else shard(tied(), towers_plan()), "weights")
    follower = serve("weights", follow=True)
    compact("weights")
    reaches(follower, publish("weights", 0, 1))
    assert shown(follower)[:2] == shown(serve("weights"))[:2] == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"published": "yes"}, 'published: is "keep" or "drop"'),
        ({"step": -1}, "step: is a whole number"),
        ({"step": 1.5}, "step: is a whole number"),
    ],
)
def test_bad_options_save_nothing(tmp_path, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        save(tmp_path, 0, **options)
    assert not files_in(tmp_path)


def test_another_programs_weights_file_is_not_replaced(tmp_path):
    from safetensors.torch import save_file

    save_file({"a": torch.ones(2)}, file := tmp_path / "weights.safetensors")
    before = file.read_bytes()
    with pytest.raises(WeightsError, match=r"would be replaced\. Choose another folder"):
        save(tmp_path, 0)
    assert (files_in(tmp_path), file.read_bytes()) == ({file}, before)


def test_an_optimizers_state_is_left_out(run):
    model = nn.ModuleDict({"net": Towers(1), "options": nn.Linear(1, 1)})
    moments = {"state": {0: {"exp_avg": torch.ones(1000)}}}
    torch.save(model.state_dict() | {"optimizer": moments}, "trained.pt")
    run("convert", "trained.pt", "weights")
    plan = plan_for(model, dict.fromkeys(("user", "item"), table_wise(0)))
    stored = shard(model, plan, weights="weights").net.users.host.snapshot.bookmark.file
    assert {key for _, key in stored.tensors("dense")} == {
        *("net.top.weight", "net.top.bias", "options.weight", "options.bias")
    }


def test_saving_a_follower_with_its_own_dense_layers_does_not_drop_published_ones(tmp_path):
    save(tmp_path, 0)
    publish_all(tmp_path, 1)
    model = shard(Towers(-1), towers_plan(), weights=tmp_path, follow=True)
    with pytest.raises(WeightsError, match="would drop 2 published dense tensors"):
        save_weights(model, tmp_path)


@pytest.mark.parametrize(
    ("published", "problem"), [(None, "would drop 1 published row"), ("keep", "no such table")]
)
def test_a_save_without_a_table_does_not_drop_its_published_rows(tmp_path, published, problem):
    save(tmp_path, 0)
    publish_all(tmp_path, 1)
    with pytest.raises(WeightsError, match=problem):
        save_weights(Towers(), tmp_path, weights=tmp_path, paths=["users"], published=published)
