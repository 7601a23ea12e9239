"""Published rows, compactions and new checkpoints, with workers."""

import shutil

import pytest

from shardplan import InvalidRequestError, RankDownError
from shardplan_torch import counters, reload, save_weights, workers
from tests.support.builders import collection, plan_for, table_wise
from tests.support.cluster import farm, health, metric, states, topology, wait_until
from tests.support.oracle import Oracle
from tests.support.publishing import (
    changes_in,
    compact,
    every_row,
    fill,
    publish,
    reaches,
    whole_and_rising,
)
from tests.support.remote_models import MIXED, TABLES, busy, check, update
from tests.support.server import wait_for


def test_launchers_at_different_versions_get_whole_rows_that_never_go_back(cluster):
    for value in range(4):
        fill(cluster.weights, value)
    fleet = [
        cluster.listen(rank, *flags) for rank, *flags in [[0], [0, "--mmap"], [1, "--mmap"], [2]]
    ]
    models = [cluster.connect(fleet, mmap=mmap) for mmap in (False, True)]
    lasts = [{}, {}]
    with (
        busy(lambda: whole_and_rising(models[0], lasts[0])),
        busy(lambda: whole_and_rising(models[1], lasts[1])),
    ):
        for value in range(4, 124):
            version = fill(cluster.weights, value)
            if value == 40:
                assert compact(cluster.weights).kept_files == 0
            if value == 60:
                fleet[0].kill()
                cluster.listen(0, at=fleet[0].address)
                reload(models[0])
        for model in models:
            reaches(model, version)
        with models[1].engine.host.gate.updating:  # which holds this one back
            for value in range(124, 132):
                reaches(models[0], fill(cluster.weights, value))
                whole_and_rising(models[1], {})
            assert counters(models[1])["version"] == version
    assert metric(fleet[2], "shardplan_version") == version + 8


def test_a_launcher_catches_up_within_the_call_when_its_worker_is_ahead(cluster, monkeypatch):
    monkeypatch.setattr("shardplan_torch._serving.served_model.POLL_S", 3600)
    fleet = [cluster.listen(rank) for rank in range(3)]
    model = cluster.connect(fleet)
    fleet[1].kill()
    for table in TABLES:
        publish(cluster.weights, cluster.oracle, table.name, [3, 25, 77])
    restarted = cluster.listen(1, at=fleet[1].address)
    wait_for(lambda: health(restarted)[0] == 200)
    check(model, cluster.oracle, size=200)


def test_a_worker_whose_copy_is_damaged_holds_its_launcher_back_and_says_so(cluster):
    shutil.copytree(cluster.weights, copy := cluster.folder / "copy")
    fleet = [cluster.listen(0), cluster.listen(1, weights=copy), cluster.listen(2)]
    model, before = cluster.connect(fleet), Oracle(cluster.build())
    publish(cluster.weights, cluster.oracle, "columns", [3])
    (change,) = changes_in(cluster.weights)
    (copied := copy / change.relative_to(cluster.weights)).parent.mkdir()
    copied.write_bytes(b"cut short")
    wait_until(model, "up", "behind", "up")
    assert f"{copied}, is damaged" in workers(model).status()[1].reason
    assert health(fleet[1])[0] == 503
    assert health(fleet[1])[1].startswith("behind: change 1 of the checkpoint")
    check(model, before, size=200)
    assert [counters(model)[name] for name in ("version", "lag")] == [0, 1]
    shutil.copy(change, copied)
    reaches(model, 1)
    check(model, cluster.oracle, size=200)
    assert health(fleet[1]) == (200, "ready\n")


def test_a_copy_of_the_folder_with_other_changes_is_refused(cluster):
    shutil.copytree(cluster.weights, copy := cluster.folder / "copy")
    for seed, folder in enumerate((cluster.weights, copy)):
        publish(folder, cluster.oracle, "rows", [30], seed)
    fleet = [cluster.listen(0), cluster.listen(1, weights=copy), cluster.listen(2)]
    with pytest.raises(RankDownError, match=r"rank 1 .* the worker has at version 1 the changes"):
        cluster.connect(fleet)


@pytest.mark.parametrize("way", ["connect", "rendezvous"])
def test_a_save_over_the_folder_strands_no_restarted_worker_and_a_reload_takes_it(cluster, way):
    def restart():
        old = cluster.workers[1]
        old.kill()
        wait_for(lambda: states(model)[1] == "down")
        cluster.listen(1, at=old.address) if way == "connect" else cluster.start(1)
        workers(model).wait()

    publish(cluster.weights, cluster.oracle, "rows", [30])
    if way == "connect":
        model = cluster.connect([cluster.listen(rank) for rank in range(3)])
    else:
        model = cluster.start_all().shard()
    compact(cluster.weights)
    for seed in (1, 2):
        save_weights(collection(TABLES, seed=seed), cluster.weights)
    restart()
    check(model, cluster.oracle, size=200)
    batch = every_row(TABLES)
    either = [each(batch).values() for each in (model, collection(TABLES, seed=2))]

    def old_or_new():
        found = model(batch).values()
        assert any(found.equal(each) for each in either)

    with busy(old_or_new):
        reload(model, weights=cluster.weights)
    restart()
    assert model(batch).values().equal(either[1])
    wait_for(lambda: compact(cluster.weights).kept_files == 0)


def test_a_launcher_that_does_not_follow_keeps_its_version_on_restarted_workers(
    running, monkeypatch
):
    monkeypatch.setattr("shardplan_torch._weights.compact._FOLLOWERS_S", 0)
    publish(running.weights, running.oracle, "columns", [1])
    model, later = running.shard(), Oracle(running.build())
    publish(running.weights, later, "columns", [1])
    publish(running.weights, later, "columns", [2, 3])
    assert compact(running.weights).kept_files == 1
    running.restart(1).says("serving the launcher")
    workers(model).wait()
    check(model, running.oracle, size=200)
    update(model, running.oracle, "whole", list(range(50)))
    moved = plan_for(running.build(), MIXED | {"whole": table_wise(*farm(1))}, topology())
    with pytest.raises(InvalidRequestError, match="weights: is needed"):
        reload(model, moved)
    reload(model)
    check(model, running.oracle, size=200)
    reload(model, weights=running.weights)
    check(model, later, size=200)


def test_with_follow_a_rendezvous_has_replicas_that_keep_what_was_published(running):
    model = running.shard(follow=True)
    first = running.workers[1]
    running.start(1)
    wait_for(lambda: counters(model)["replicas_up"] == 4)
    reaches(model, publish(running.weights, running.oracle, "columns", [1, 2]))
    first.kill()
    check(model, running.oracle, size=200)
