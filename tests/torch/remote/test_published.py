"""Published rows, compactions and new checkpoints, with workers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from shardplan import RankDownError
from shardplan_torch import Publisher, counters, publish_rows, reload, save_weights, workers
from tests.support.builders import collection, float_collection, plan_for, row_wise, table_wise
from tests.support.cluster import Cluster, farm, health, metric, states, topology, wait_until
from tests.support.oracle import Oracle
from tests.support.processes import wait_for
from tests.support.publishing import (
    changes_in,
    compact,
    every_row,
    fill,
    publish,
    reaches,
    rows_of,
    whole_and_rising,
)
from tests.support.remote_models import TABLES, busy, check
from tests.support.whole_models import ROWS, Towers, publish_all, rows, save, shown, towers_plan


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
                compact(cluster.weights)
            if value == 60:
                fleet[0].kill()
                cluster.listen(0, at=fleet[0].address)
                reload(models[0])
        for model in models:
            reaches(model, version)
        with models[1].host.owner.turn:  # which holds this one back
            for value in range(124, 132):
                reaches(models[0], fill(cluster.weights, value))
                whole_and_rising(models[1], {})
            assert counters(models[1])["version"] == version
    assert metric(fleet[2], "shardplan_version") == version + 8


def test_a_restarted_worker_goes_back_to_its_launchers_version_in_place(cluster):
    fleet = [cluster.listen(rank) for rank in range(3)]
    model, before = cluster.connect(fleet), Oracle(cluster.build())
    with model.host.owner.turn:  # which holds it back
        fleet[1].kill()
        for table in TABLES:
            version = publish(cluster.weights, cluster.oracle, table.name, [3, 25, 77])
        restarted = cluster.listen(1, at=fleet[1].address)
        wait_for(lambda: health(restarted)[0] == 200)
        check(model, before, size=200)
    reaches(model, version)
    check(model, cluster.oracle, size=200)
    assert restarted.log().count("loaded") == 1


def test_no_call_fails_when_a_healthy_replica_restarts_while_another_rank_lags(cluster):
    shutil.copytree(cluster.weights, copy := cluster.folder / "copy")
    fleet = [
        cluster.listen(0),
        cluster.listen(0),
        cluster.listen(1, weights=copy),
        cluster.listen(2),
    ]
    model, before = cluster.connect(fleet), Oracle(cluster.build())
    with busy(lambda: check(model, before)):
        for table in TABLES:
            version = publish(cluster.weights, cluster.oracle, table.name, [3, 25, 77])
        for old in fleet[:2]:
            restarted(cluster, old).says("serving the launcher")
    assert [counters(model)[name] for name in ("version", "lag", "errors")] == [0, 4, 0]
    shutil.copytree(cluster.weights / "log", copy / "log", dirs_exist_ok=True)
    reaches(model, version)
    check(model, cluster.oracle, size=200)


def test_a_worker_whose_copy_is_damaged_stays_ready_and_says_why_it_lags(cluster):
    shutil.copytree(cluster.weights, copy := cluster.folder / "copy")
    fleet = [cluster.listen(0), cluster.listen(1, weights=copy), cluster.listen(2)]
    model, before = cluster.connect(fleet), Oracle(cluster.build())
    publish(cluster.weights, cluster.oracle, "columns", [3])
    (change,) = changes_in(cluster.weights)
    (copied := copy / change.relative_to(cluster.weights)).write_bytes(b"cut short")
    wait_for(lambda: f"{copied} is damaged" in (workers(model).status()[1].reason or ""))
    status, text = health(fleet[1])
    assert (status, states(model)) == (200, ["up"] * 3)
    assert text.startswith(f"ready, but behind at version 0, with a lag of 1: {copied} is damaged")
    check(model, before, size=200)
    assert [counters(model)[name] for name in ("version", "lag")] == [0, 1]
    shutil.copy(change, copied)
    reaches(model, 1)
    check(model, cluster.oracle, size=200)
    wait_for(lambda: health(fleet[1]) == (200, "ready\n"))


def test_a_copy_of_the_folder_with_other_changes_is_refused(cluster):
    shutil.copytree(cluster.weights, copy := cluster.folder / "copy")
    for seed, folder in enumerate((cluster.weights, copy)):
        publish(folder, cluster.oracle, "rows", [30], seed)
    fleet = [cluster.listen(0), cluster.listen(1, weights=copy), cluster.listen(2)]
    with pytest.raises(
        RankDownError, match=r"rank 1 .* the worker has the changes up to version 1"
    ):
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
        save_weights(collection(TABLES, seed=seed), cluster.weights, published="drop")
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
    wait_for(lambda: not compact(cluster.weights).is_held_back)


def test_a_launcher_that_does_not_follow_keeps_its_version_on_restarted_workers(running):
    publish(running.weights, running.oracle, "columns", [1])
    model, later = running.shard(), Oracle(running.build())
    publish(running.weights, later, "columns", [1])
    publish(running.weights, later, "columns", [2, 3])
    assert compact(running.weights).is_held_back
    running.restart(1).says("serving the launcher")
    workers(model).wait()
    check(model, running.oracle, size=200)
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


@pytest.fixture
def one_rank(tmp_path):
    """A float checkpoint under an INT8 plan, with "whole" in a worker and "rows" here."""
    build = partial(float_collection, TABLES[:2])
    placements = {"whole": table_wise(*farm(0)), "rows": table_wise(0)}
    plan = plan_for(build(), placements, topology(), data_type="INT8")
    with Cluster(tmp_path, build, plan) as cluster:
        yield cluster


def set_row(folder, table, value):
    return publish_rows(folder, table, [0], torch.full((1, 16), float(value)))


def row_of(model):
    return rows_of(model, TABLES[:2], "whole")[0, 0].item()


def restarted(cluster, worker):
    worker.kill()
    new = cluster.listen(0, at=worker.address)
    wait_for(lambda: health(new)[0] == 200)
    return new


def test_a_launcher_that_is_stuck_is_served_its_version_by_a_restarted_worker(one_rank):
    model = one_rank.connect([worker := one_rank.listen(0)])
    reaches(model, set_row(one_rank.weights, "whole", 1))
    set_row(one_rank.weights, "rows", 1e9)
    set_row(one_rank.weights, "whole", 2)
    restarted(one_rank, worker)
    assert row_of(model) == 1
    version = set_row(one_rank.weights, "rows", 0)
    reaches(model, version)
    assert row_of(model) == 2


def test_a_launcher_does_not_pass_a_stuck_worker_whose_link_is_lost(one_rank):
    model = one_rank.connect([worker := one_rank.listen(0)], timeout=1)
    reaches(model, set_row(one_rank.weights, "whole", 1))
    set_row(one_rank.weights, "whole", 1e9)
    wait_for(lambda: "cannot be served" in (workers(model).status()[0].reason or ""))
    worker.hang()
    wait_until(model, "down")
    worker.resume()
    wait_until(model, "up")
    assert row_of(model) == 1


def test_a_new_launcher_waits_for_a_worker_whose_copy_lags(one_rank):
    shutil.copytree(one_rank.weights, copy := one_rank.folder / "copy")
    worker = one_rank.listen(0, weights=copy)
    before = row_of(model := one_rank.connect([worker]))
    set_row(one_rank.weights, "whole", 1)
    with pytest.raises(RankDownError, match="is behind: its folder does not have that yet"):
        one_rank.connect([worker], connect_timeout=0.5)
    assert row_of(model) == before
    with ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(one_rank.connect, [worker])
        shutil.copytree(one_rank.weights / "log", copy / "log", dirs_exist_ok=True)
        assert row_of(connecting.result()) == 1


@pytest.mark.parametrize("fits", [True, False])
def test_a_restarted_worker_is_ready_with_the_checkpoint_that_launchers_serve(one_rank, fits):
    model = one_rank.connect([worker := one_rank.listen(0)])
    before = row_of(model)
    tables = [table._replace(rows=100 if fits else 120) for table in TABLES[:2]]
    save_weights(float_collection(tables, seed=1), one_rank.weights)
    worker = restarted(one_rank, worker)
    assert row_of(model) == before
    assert "loaded" not in worker.log().partition("listening at")[2]


def test_a_folder_that_was_put_back_from_a_backup_is_noticed_and_can_be_reloaded(one_rank):
    set_row(one_rank.weights, "whole", 1)
    shutil.copytree(one_rank.weights, backup := one_rank.folder / "backup")
    model = one_rank.connect([worker := one_rank.listen(0)])
    reaches(model, max(set_row(one_rank.weights, "whole", value) for value in (2, 3)))
    shutil.rmtree(one_rank.weights)
    backup.rename(one_rank.weights)
    assert set_row(one_rank.weights, "whole", 42) == 2
    wait_for(lambda: counters(model)["replaced"] and "no longer has version 3" in health(worker)[1])
    assert row_of(model) == 3
    reload(model, weights=one_rank.weights)
    assert row_of(model) == 42
    reaches(model, set_row(one_rank.weights, "whole", 43))
    assert row_of(model) == 43


def test_a_worker_stays_ready_while_its_storage_is_away(one_rank):
    model = one_rank.connect([worker := one_rank.listen(0)])
    reaches(model, set_row(one_rank.weights, "whole", 1))
    away = one_rank.weights.rename(one_rank.folder / "away")
    wait_for(lambda: "No such file" in health(worker)[1])
    assert (health(worker)[0], row_of(model), counters(model)["replaced"]) == (200, 1, 0)
    away.rename(one_rank.weights)
    reaches(model, set_row(one_rank.weights, "whole", 2))
    assert row_of(model) == 2


def test_a_worker_that_restarts_behind_a_damaged_change_serves_its_launcher(one_rank, run):
    model = one_rank.connect([worker := one_rank.listen(0)])
    reaches(model, set_row(one_rank.weights, "whole", 1))
    with model.host.owner.turn:
        worker.kill()
        set_row(one_rank.weights, "whole", 2)
        changes_in(one_rank.weights)[-1].write_bytes(b"")
    restarted(one_rank, worker)
    assert row_of(model) == 1
    assert run("rollback", one_rank.weights, "--to", 1)[0] == 0
    reaches(model, set_row(one_rank.weights, "whole", 3))
    assert row_of(model) == 3


def test_a_rollback_frees_a_worker_that_cannot_take_a_row(one_rank, run):
    model = one_rank.connect([one_rank.listen(0)])
    reaches(model, set_row(one_rank.weights, "whole", 1))
    set_row(one_rank.weights, "whole", 1e9)
    set_row(one_rank.weights, "rows", 5)
    run("rollback", one_rank.weights, "--to", 1)
    reaches(model, set_row(one_rank.weights, "rows", 6))
    assert (row_of(model), rows_of(model, TABLES[:2], "rows")[0, 0]) == (1, 6)


@pytest.fixture
def towers(tmp_path):
    """Two collections and dense layers, with "user" cut over a worker and this process."""
    placements = {"user": row_wise(*farm(0), 0), "item": table_wise(0)}
    with Cluster(tmp_path, Towers, towers_plan(ROWS, placements, topology())) as cluster:
        cluster.worker = cluster.listen(0)
        yield cluster


def test_a_canary_shares_the_workers_and_its_promotion_and_rollback_reach_the_fleet(towers, run):
    def is_whole():
        assert len(set(shown(fleet))) == 1

    fleet = towers.connect([towers.worker], follow="checkpoints")
    with busy(is_whole):
        reaches(fleet, publish_all(towers.weights, 1, step=1))
        staged = save(towers.weights, 5, stage=True, step=1)
        canary = towers.connect([towers.worker], model=Towers(5), version=staged)
        reaches(fleet, publish_all(towers.weights, 2, step=1))
        assert (shown(canary), shown(fleet)) == ([5] * 4, [2] * 4)
        run("promote", towers.weights)
        wait_for(lambda: shown(fleet) == [5] * 4)
        reaches(fleet, publish_all(towers.weights, 6))
        run("rollback", towers.weights)
        wait_for(lambda: shown(fleet) == [2] * 4)
    assert (shown(canary), counters(canary)["version"]) == ([5] * 4, staged)
    assert towers.worker.log().count("loaded") <= 3


def test_a_launcher_that_stays_far_behind_gets_shards_of_its_own(towers):
    fleet, pinned = (towers.connect([towers.worker], version=version) for version in (None, 0))
    publisher = Publisher(towers.weights)
    reaches(fleet, max(publisher.publish(rows(value, range(ROWS))) for value in range(1, 301)))

    def is_relieved():
        assert (shown(pinned)[0], shown(fleet)[0]) == (0, 300)
        return towers.worker.log().count("loaded") == 2

    wait_for(is_relieved)
    reaches(fleet, publisher.publish(rows(301)))
    assert (shown(pinned)[0], shown(fleet)[0]) == (0, 301)
