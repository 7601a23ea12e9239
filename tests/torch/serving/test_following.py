"""A model in one process that follows its folder."""

import gc
import os
import shutil
import threading
from itertools import cycle

import pytest
import torch

from shardplan import InvalidRequestError, ModelError, WeightsError
from shardplan_torch import counters, publish_rows, reload, save_weights, shard, update_rows
from tests.support.builders import Table, collection, float_collection, plan_for, table_wise
from tests.support.oracle import Oracle, tensors
from tests.support.processes import FORKS, wait_for
from tests.support.publishing import (
    changes_in,
    compact,
    every_row,
    fill,
    publish,
    reaches,
    rows_of,
    weights_files,
    whole_and_rising,
)
from tests.support.remote_models import TABLES, busy, check, load, local_plan


@pytest.mark.parametrize("mmap", [False, True])
def test_it_applies_what_is_published_through_compactions(folder, oracle, mmap):
    model, still = load(folder, follow=True, mmap=mmap), load(folder)
    for seed, table in enumerate(TABLES * 3):
        reaches(model, publish(folder, oracle, table.name, [seed, 25, 99], seed))
        check(model, oracle, size=200)
        if seed % 4 == 3:
            assert not compact(folder).is_held_back
    assert (len(weights_files(folder)), len(changes_in(folder))) == (2, 1)
    check(still, Oracle(collection(TABLES)))
    assert [counters(still)[name] for name in ("version", "lag")] == [0, 12]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_row_is_whole_and_never_goes_back_through_compactions_and_reloads(folder, mmap):
    for value in range(4):
        fill(folder, value)
    model, batch, last = load(folder, follow=True, mmap=mmap), every_row(TABLES), {}
    plans = cycle([local_plan(), local_plan(whole=table_wise(3), columns=table_wise(0))])
    with (
        busy(lambda: whole_and_rising(model, last)),
        busy(lambda: reload(model, next(plans))),
        busy(lambda: compact(folder)),
    ):
        reaches(model, max(fill(folder, value) for value in range(4, 124)))
    assert [rows.unique().item() for rows in tensors(model(batch)).values()] == [120, 121, 122, 123]


def test_it_stays_behind_a_damaged_change_until_that_is_restored(folder, oracle, tmp_path, caplog):
    shutil.copytree(folder, copy := tmp_path / "copy")
    model, before = load(copy, follow=True), Oracle(collection(TABLES))
    for seed in range(3):
        publish(folder, oracle, "rows", [seed], seed)
    first, second, third = (copy / path.relative_to(folder) for path in changes_in(folder))
    first.write_bytes(changes_in(folder)[0].read_bytes()[:-1])
    shutil.copy(changes_in(folder)[2], third)
    wait_for(lambda: counters(model)["lag"] == 3 and f"{first} is damaged" in caplog.text)
    check(model, before, size=200)
    shutil.copy(changes_in(folder)[0], first)
    wait_for(lambda: f"{second} is missing" in caplog.text)
    assert counters(model)["version"] == 1
    shutil.copy(changes_in(folder)[1], second)
    reaches(model, 3)
    check(model, oracle, size=200)


def test_a_copy_of_the_folder_that_skipped_changes_is_caught_up_with(folder, oracle, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "copy")
    model = load(copy, follow=True)
    for seed in range(3):
        publish(folder, oracle, "rows", [seed], seed)
    compact(folder)
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    reaches(model, 3)
    check(model, oracle, size=200)


def test_a_row_that_the_plans_type_cannot_hold_stops_it_until_it_is_mended(tmp_path, caplog):
    tables = [Table("a")]
    source = float_collection(tables)
    save_weights(source, tmp_path)
    plan = plan_for(source, {"a": table_wise(0)}, data_type="INT8")
    model = shard(source, plan, weights=tmp_path, follow=True)
    publish_rows(tmp_path, "a", [4], torch.full((1, 16), 1e9))
    wait_for(
        lambda: "version 1 cannot be served under this plan: the new row for id 4" in caplog.text
    )
    publish_rows(tmp_path, "a", [4], torch.ones(1, 16))
    reaches(model, 2)
    assert rows_of(model, tables, "a")[4].tolist() == [1] * 16


def test_a_published_padding_row_is_not_served(tmp_path, caplog):
    source = float_collection([Table("a")])
    source.embedding_bags["a"].padding_idx = 0
    source.embedding_bags["a"].weight.data[0] = 0
    save_weights(source, tmp_path)
    model = shard(source, plan_for(source, {"a": table_wise(0)}), weights=tmp_path, follow=True)
    reaches(model, publish_rows(tmp_path, "a", [0], torch.zeros(1, 16)))
    publish_rows(tmp_path, "a", [0], torch.ones(1, 16))
    wait_for(lambda: "id 0 is the padding_idx" in caplog.text)
    assert counters(model)["version"] == 1


def test_a_new_checkpoint_in_the_folder_waits_for_a_reload(folder, oracle, caplog):
    model, new = load(folder, follow=True), Oracle(collection(TABLES, seed=1))
    reaches(model, publish(folder, oracle, "rows", [1]))
    save_weights(collection(TABLES, seed=1), folder, published="drop")
    for seed in range(2):
        publish(folder, new, "rows", [2 + seed], seed)
    wait_for(lambda: "has a new checkpoint" in caplog.text)
    check(model, oracle, size=200)
    reload(model, weights=folder)
    reaches(model, publish(folder, new, "whole", [7]))
    check(model, new, size=200)


def test_a_link_that_comes_to_point_at_another_folder_is_a_new_checkpoint(folder, oracle, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    model = load(link, follow=True)
    reload(model, local_plan(whole=table_wise(3)))
    save_weights(collection(TABLES, seed=1), tmp_path / "next")
    link.unlink()
    link.symlink_to(tmp_path / "next")
    wait_for(lambda: counters(model)["replaced"])
    check(model, oracle)
    reload(model, weights=link)
    check(model, Oracle(collection(TABLES, seed=1)))
    assert not counters(model)["replaced"]


def test_saving_a_follower_over_its_folder_mends_a_damaged_change(folder, oracle):
    model = load(folder, follow=True)
    reaches(model, publish(folder, oracle, "rows", [1]))
    changes_in(folder)[0].write_bytes(b"")
    save_weights(model, folder)
    check(load(folder), oracle, size=200)


def follow_in_a_fork(folder, report):
    model = load(folder, follow=True)
    if not (pid := os.fork()):
        try:
            reaches(model, publish_rows(folder, "rows", [3], torch.ones(1, 16)))
            report.send(rows_of(model, TABLES, "rows")[3].tolist())
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def test_a_forked_child_goes_on_following(folder):
    ours, theirs = FORKS.Pipe()
    (process := FORKS.Process(target=follow_in_a_fork, args=(folder, theirs))).start()
    theirs.close()
    assert ours.recv() == [1] * 16
    process.join()
    assert process.exitcode == 0


def test_dropping_the_model_ends_its_thread(folder):
    gc.collect()
    before = set(threading.enumerate())
    model = load(folder, follow=True)
    (thread,) = (x for x in set(threading.enumerate()) - before if "owner" in x.name)
    del model
    wait_for(lambda: not thread.is_alive())


def test_it_takes_no_other_writes_and_needs_our_format(folder, tmp_path):
    with pytest.raises(ModelError, match="publish_rows"):
        update_rows(load(folder, follow=True), "rows", [0], torch.ones(1, 16))
    torch.save(float_collection(TABLES).state_dict(), trained := tmp_path / "my model.pt")
    command = f"`shardplan convert '{trained}' FOLDER`"
    for option in ("follow", "mmap"):
        with pytest.raises(InvalidRequestError, match=f"weights: is needed for {option}"):
            shard(collection(TABLES), local_plan(), **{option: True})
        with pytest.raises(WeightsError, match=f"{option} needs a checkpoint .*{command}"):
            load(trained, **{option: True})
    with pytest.raises(WeightsError, match=f"publishing needs a checkpoint .*{command}"):
        publish_rows(trained, "rows", [0], torch.ones(1, 16))
