"""Publishers, `versions`, `promote`, `rollback` and retention."""

import json
import os
import time
from unittest import mock

import pytest
import torch

from shardplan import BatchError, InvalidRequestError, ModelError, WeightsError
from shardplan_torch import Publisher, counters, reload
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._store import commits, leases
from shardplan_torch._store.entry import encode_header
from shardplan_torch._store.folder import open_log
from shardplan_torch._store.log import Log
from shardplan_torch._store.storage import LocalStorage
from tests.support.processes import FORKS, wait_for
from tests.support.publishing import changes_in, compact, files_in, reaches, weights_files
from tests.support.whole_models import dense, publish_all, rows, save, serve, shown, towers_plan


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "weights", 0, step=100)
    return tmp_path / "weights"


@pytest.fixture
def listed(run, folder):
    def states():
        found = json.loads(run("versions", folder, "--json")[1])
        return {each["version"]: each["state"] for each in found["checkpoints"]}

    return states


def value_at(folder, version=None):
    (value,) = set(shown(serve(folder, version=version)))
    return value


def test_versions_lists_each_checkpoint(folder, run):
    publish_all(folder, 1)
    publish_all(folder, 2)
    save(folder, 3, step=200, published="drop")
    save(folder, 4, stage=True)
    publish_all(folder, 5)
    found = json.loads(run("versions", folder, "--json")[1])
    fields = "version", "step", "state", "changes"
    assert (found["current"], [[x[name] for name in fields] for x in found["checkpoints"]]) == (
        5,
        [[0, 100, "earlier", 2], [3, 200, "current", 1], [4, None, "staged", 0]],
    )
    assert found["checkpoints"][0]["saved_at"].startswith(time.strftime("%Y", time.gmtime()))
    assert run("versions", folder)[1].splitlines()[2].split()[-2:] == ["3,", "5"]
    assert [value_at(folder, version) for version in range(6)] == [0, 1, 2, 3, 4, 5]


def test_a_staged_checkpoint_takes_its_choice_when_it_is_promoted(folder, run):
    staged = save(folder, 9, step=200, stage=True, published="keep")
    for id_, step in enumerate([150, 250]):
        publish_all(folder, step, step, [id_])
    assert shown(serve(folder), 5) == [0, 0, 250, 250]
    assert (
        run("promote", folder)[1]
        == "Checkpoint 1 is current, as version 4, with 1 change carried over.\n"
    )
    assert [shown(serve(folder), id_) for id_ in (0, 1)] == [[9, 9, 250, 250], [250] * 4]
    assert shown(serve(folder, version=staged), 1) == [9] * 4


def test_a_promotion_that_would_drop_rows_needs_a_choice(folder, run):
    publish_all(folder, 1)
    older, _ = (save(folder, value, stage=True) for value in (8, 9))
    assert "--published" in run("promote", folder, older)[2]
    assert run("promote", folder, older, "--published", "drop")[0] == 0
    assert value_at(folder) == 8


def test_a_rollback_is_a_new_version_with_the_last_state_of_the_checkpoint_before(folder, run):
    publish_all(folder, 1)
    save(folder, 2, published="drop")
    publish_all(folder, 3)
    assert run("rollback", folder)[1].startswith("Version 4 is current. It has what version 1 had")
    assert (value_at(folder), value_at(folder, 3), publish_all(folder, 5)) == (1, 3, 5)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("compacted", [False, True])
def test_a_follower_takes_a_rollback_within_its_checkpoint(folder, run, mmap, compacted):
    model = serve(folder, follow=True, mmap=mmap)
    for value in (1, 2):
        reaches(model, publish_all(folder, value, ids=range(value, 15)))
    if compacted:
        compact(folder)
    run("rollback", folder, "--to", 0 if compacted else 1)
    reaches(model, 3)
    assert [shown(model, id_) for id_ in (1, 14)] == [[0 if compacted else 1] * 4] * 2
    reaches(model, publish_all(folder, 4))
    assert (shown(model), counters(model)["replaced"]) == ([4] * 4, 0)


def test_a_follower_takes_a_rollback_past_a_change_that_was_damaged_after_it_took_it(folder, run):
    model = serve(folder, follow=True)
    reaches(model, max(publish_all(folder, value) for value in (1, 2, 3, 4)))
    changes_in(folder)[1].write_bytes(b"")
    assert "is damaged" in run("rollback", folder, "--to", 3)[2]
    assert run("rollback", folder, "--to", 1)[0] == 0
    reaches(model, 5)
    assert shown(model) == [1] * 4


def test_a_rollback_frees_a_follower_whose_plan_cannot_take_a_row(folder, run, caplog):
    model = serve(folder, towers_plan(data_type="INT8"), follow=True)
    publish_all(folder, 1e9)
    publish_all(folder, 2, ids=[1])
    wait_for(lambda: counters(model)["lag"] == 2 and "beyond the range of INT8" in caplog.text)
    assert shown(model) == [0] * 4
    run("rollback", folder, "--to", 0)
    reaches(model, publish_all(folder, 4))
    assert shown(model) == [4] * 4


def test_a_rollback_across_checkpoints_awaits_a_reload(folder, run):
    save(folder, 1)
    model = serve(folder, follow=True)
    run("rollback", folder)
    wait_for(lambda: counters(model)["replaced"])
    assert shown(model) == [1] * 4
    reload(model, weights=folder)
    assert (shown(model), counters(model)["replaced"]) == ([0] * 4, 0)


def test_a_model_at_a_named_version_stays_there_until_a_reload(folder):
    publish_all(folder, 1)
    model, follower = serve(folder, follow=True, version=0), serve(folder, follow=True)
    reaches(follower, publish_all(folder, 2))
    reload(model, towers_plan())
    assert (shown(model), counters(model)["lag"]) == ([0] * 4, 2)
    reload(model, version=1)
    assert shown(model) == [1] * 4
    reload(model, weights=folder)
    reaches(model, publish_all(folder, 3))


@pytest.mark.parametrize("command", [["rollback", "--to", 0], ["promote"]])
def test_a_publisher_is_refused_after_a_rollback_or_a_promotion(folder, run, command):
    publisher = Publisher(folder)
    save(folder, 1, stage=True, published="drop")
    publisher.publish(rows(1))
    compact(folder)
    publisher.publish(rows(2))
    assert run(command[0], folder, *command[1:])[0] == 0
    with pytest.raises(WeightsError, match="make a new Publisher"):
        publisher.publish(rows(3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rows": rows(1) | {"usr": ([0], [[0.0]])}}, ModelError, "did you mean 'user'"),
        ({"rows": {"user": torch.ones(2, 16)}}, BatchError, "must be a pair"),
        ({"rows": [1]}, InvalidRequestError, "rows: is"),
        ({"rows": rows(1), "dense": {"top.wieght": 1}}, ModelError, "did you mean 'top.weight'"),
        ({"dense": {"top.bias": torch.ones(2)}}, BatchError, r"shape \[2\], and the checkpoint"),
        ({"dense": {"top.bias": torch.tensor([torch.nan])}}, BatchError, "has a NaN"),
        ({"rows": rows(1), "step": "7"}, InvalidRequestError, "step: is a whole number"),
    ],
)
def test_a_bad_change_publishes_no_part_of_it(folder, change, error, message):
    with pytest.raises(error, match=message):
        Publisher(folder).publish(**change)
    assert Publisher(folder).publish() == 0


def test_dense_may_be_the_state_dict_of_a_whole_wrapped_model(folder):
    state = {f"module.{key}": value for key, value in dense(3).items()}
    state["module.users.embedding_bags.user.weight"] = torch.ones(20, 16)
    Publisher(folder).publish(dense=state, step=torch.tensor(5))
    assert shown(serve(folder)) == [0, 0, 3, 3]


def test_a_version_that_is_gone_is_an_error(folder, run):
    for value in (1, 2, 3):
        publish_all(folder, value)
    compact(folder)
    assert [value_at(folder, version) for version in (0, 3)] == [0, 3]
    for version, fate in [(2, "is gone"), (4, "does not exist")]:
        with pytest.raises(WeightsError, match=f"version {version} {fate}"):
            serve(folder, version=version)
        assert f"version {version} {fate}" in run("rollback", folder, "--to", version)[2]


def test_saves_keep_the_current_the_one_before_and_the_staged(folder, listed, run):
    save(folder, 1, stage=True)
    for value in (2, 3, 4):
        save(folder, value)
    assert listed() == {1: "staged", 3: "earlier", 4: "current"}
    assert run("compact", folder, "--discard", 1)[0] == 0
    assert (listed(), len(weights_files(folder))) == ({3: "earlier", 4: "current"}, 2)


def test_keep_holds_for_later_saves_until_the_next_compact(folder, listed, run):
    run("compact", folder, "--keep", 3)
    for value in range(1, 6):
        save(folder, value)
    assert list(listed()) == [2, 3, 4, 5]
    run("compact", folder)
    assert list(listed()) == [4, 5]


def test_a_folder_does_not_grow_under_changes_and_compactions(folder):
    counts = []
    for value in range(1, 13):
        publish_all(folder, value)
        if value % 3 == 0:
            compact(folder)
            counts.append(len(files_in(folder)))
    assert len(set(counts[1:])) == 1


def serve_for_ever(folder, host, report):
    with mock.patch.object(leases, "_host", return_value=host) if host else mock.MagicMock():
        model = serve(folder)
        report.send(shown(model))
        time.sleep(600)


@pytest.mark.parametrize("host", [None, "another host"])
def test_a_version_stays_for_as_long_as_a_process_serves_it(folder, host, listed, monkeypatch):
    publish_all(folder, 1)
    ours, theirs = FORKS.Pipe()
    (process := FORKS.Process(target=serve_for_ever, args=(folder, host, theirs))).start()
    assert ours.recv() == [1] * 4
    publish_all(folder, 2)
    compact(folder)
    for value in (3, 4):
        save(folder, value, published="drop")
    assert value_at(folder, 1) == 1
    process.kill()
    process.join()
    assert compact(folder).is_held_back == bool(host)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + leases.LEASE_S)
    compact(folder)
    assert (list(listed()), len(weights_files(folder))) == ([3, 4], 2)


def test_a_draft_outlasts_retention(folder, monkeypatch):
    def read(*arguments, read=ModuleWeights.read):
        compact(folder)
        return read(*arguments)

    monkeypatch.setattr(ModuleWeights, "read", read)
    save(folder, 1)
    assert value_at(folder) == 1


def die_while_saving(folder):
    ModuleWeights.read = lambda *_: os._exit(1)
    save(folder, 1)


def test_the_draft_of_a_dead_writer_goes(folder):
    (process := FORKS.Process(target=die_while_saving, args=[folder])).start()
    process.join()
    assert len(weights_files(folder)) == 2
    compact(folder)
    assert len(weights_files(folder)) == 1


def test_a_checkpoint_that_a_canary_serves_is_not_reported_as_discarded(folder, run):
    canary = serve(folder, version=(staged := save(folder, 9, stage=True)))
    status, _, error = run("compact", folder, "--discard", staged)
    assert status != 0
    assert "is still staged" in error
    assert shown(canary) == [9] * 4


def test_a_promotion_does_not_undo_a_rollback_of_what_it_was_saved_from(folder, run):
    publish_all(folder, 666)
    run("convert", folder, folder, "--stage")
    run("rollback", folder, "--to", 0)
    assert "it was rolled back" in run("promote", folder)[2]
    assert shown(serve(folder)) == [0] * 4


def test_two_equal_rollbacks_can_be_told_apart(folder):
    head = open_log(folder).head()
    first, second = (commits.rollback(head, head.catalog.current).version for _ in range(2))
    assert first.digest != second.digest


def test_a_stray_under_the_name_of_a_commit_whose_reply_was_lost_does_not_double_it(
    tmp_path, monkeypatch
):
    save(tmp_path, 0)
    publish_all(tmp_path, 1)
    create = LocalStorage.create

    def stall(storage, name, content):
        monkeypatch.setattr(LocalStorage, "create", create)
        create(storage, name, content)
        stray = Log(storage).entry(2)._replace(token="another's", parts=[])
        for value in (3, 4):
            publish_all(tmp_path, value)
        compact(tmp_path)
        assert create(storage, name, [encode_header(stray)])
        return False

    monkeypatch.setattr(LocalStorage, "create", stall)
    assert publish_all(tmp_path, 2) == 2
    assert shown(serve(tmp_path)) == [4] * 4
