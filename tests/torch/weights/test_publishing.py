"""Publishing to a checkpoint's folder and compacting it, as loads see them."""

import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open

from shardplan import BatchError, ModelError, WeightsError
from shardplan_api._cli import main
from shardplan_torch import publish_rows, save_weights, shard, update_rows
from tests.support.builders import (
    Table,
    collection,
    column_wise,
    digest_of,
    float_collection,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.cluster import FORKS
from tests.support.oracle import assert_identical
from tests.support.publishing import changes_in, compact, every_row, publish_for_ever, rows_of

TABLES = [Table("a", 3000, 64), Table("b", 3000, 32, "INT4"), Table("c", 3000, 16, "FP32")]
PLACEMENTS = {"a": row_wise(0, 1, 2), "b": column_wise(3, 0), "c": table_wise(1)}
PLAN = plan_for(collection(TABLES), PLACEMENTS)


def load(folder):
    return shard(float_collection(TABLES).to("meta"), PLAN, weights=folder)


@pytest.fixture
def folder(tmp_path):
    save_weights(collection(TABLES), tmp_path / "weights")
    return tmp_path / "weights"


def format_of(folder):
    with safe_open(folder / "weights.safetensors", "pt") as opened:
        return opened.metadata()["format_version"]


@pytest.mark.parametrize("build", [collection, float_collection])
def test_every_load_has_what_update_rows_would_have_written(tmp_path, build):
    save_weights(build(TABLES), tmp_path)
    expected, rng, batch = load(tmp_path), random.Random(0), every_row(TABLES)
    for version in range(1, 31):
        table = rng.choice(TABLES)
        ids = rng.choices(range(rng.choice([5, 3000])), k=rng.randint(1, 40))
        values = torch.rand(len(ids), table.dim)
        assert publish_rows(tmp_path, table.name, ids, values) == version
        update_rows(expected, table.name, ids, values)
        if version % 7 == 0:
            compact(tmp_path)
        if version % 5 == 0:
            assert_identical(load(tmp_path)(batch), expected(batch))
    assert publish_rows(tmp_path, "a", [], []) == 30


def test_a_compaction_leaves_one_file_with_the_digest_of_its_rows(folder, tmp_path, capsys):
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    save_weights(load(folder), tmp_path / "saved")
    for said in ("Folded 1 change.", "Nothing to fold."):
        with pytest.raises(SystemExit, match="0"):
            main(["compact", str(folder)])
        assert capsys.readouterr().out == f"{said} The weights file is at version 1.\n"
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["weights.safetensors"]
    assert digest_of(folder) == digest_of(tmp_path / "saved")


def test_the_format_is_one_that_the_release_refuses_only_while_there_are_changes(folder):
    assert format_of(folder) == "1"
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    assert format_of(folder) == "2"
    compact(folder)
    assert format_of(folder) == "1"


@pytest.mark.parametrize("compacted", [False, True])
def test_saving_the_same_weights_again_starts_from_version_0(folder, compacted):
    before = load(folder)(every_row(TABLES))
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    if compacted:
        compact(folder)
    save_weights(collection(TABLES), folder)
    assert os.listdir(folder) == ["weights.safetensors"]
    assert_identical(load(folder)(every_row(TABLES)), before)
    assert publish_rows(folder, "a", [1], torch.ones(1, 64)) == 1


def test_publishers_and_compactions_at_once_lose_nothing(folder):
    def publish(first):
        ids = range(first, first + 25)
        return [publish_rows(folder, "c", [id_], torch.full((1, 16), id_ + 0.0)) for id_ in ids]

    with ThreadPoolExecutor(6) as threads:
        publishers = [threads.submit(publish, first) for first in range(0, 100, 25)]
        while not all(publisher.done() for publisher in publishers):
            list(threads.map(lambda job: job(folder), [compact, compact, load]))
    assert sorted(n for publisher in publishers for n in publisher.result()) == [*range(1, 101)]
    assert rows_of(load(folder), TABLES, "c")[:100, 0].tolist() == [*range(100)]


def test_what_was_acknowledged_survives_kill_9(folder):
    for _ in range(4):
        acknowledged, report = FORKS.Pipe(duplex=False)
        process = FORKS.Process(target=publish_for_ever, args=(folder, "c", 16, report))
        process.start()
        report.close()
        values = [acknowledged.recv() for _ in range(random.randint(3, 30))]
        process.kill()
        process.join()
        served = rows_of(load(folder), TABLES, "c")[:100].unique()
        assert len(served) == 1
        assert served.item() >= values[-1]
    (folder / ".shardplan-0.tmp").touch()  # as from a compaction killed before its first byte
    compact(folder)
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["weights.safetensors"]


def fork_while_publishing_and_die(folder, report):
    def fork(_):
        if not (child := os.fork()):
            signal.pause()
        report.send(child)
        os._exit(0)

    os.fsync = fork
    publish_rows(folder, "a", [1], torch.ones(1, 64))


def test_a_dead_publishers_forked_child_does_not_keep_the_folder_locked(folder):
    ours, theirs = FORKS.Pipe()
    FORKS.Process(target=fork_while_publishing_and_die, args=(folder, theirs)).start()
    child = ours.recv()
    try:
        assert publish_rows(folder, "a", [1], torch.ones(1, 64)) == 1
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_compaction_by_root_leaves_the_file_to_its_owner(folder):
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    os.chown(folder / "weights.safetensors", 12345, 12345)
    compact(folder)
    assert (folder / "weights.safetensors").stat().st_uid == 12345


def from_another_folder(path):
    other = path.parent.parent.with_name("other")
    save_weights(collection(TABLES), other)
    for _ in range(2):
        publish_rows(other, "a", [9], torch.ones(1, 64))
    shutil.copy(changes_in(other)[1], path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"a"', b'"b"')), "checksum"),
        (lambda path: path.write_bytes(b""), "fails its checksum"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: shutil.copy(changes_in(path.parent.parent)[0], path), "holds version 1"),
        (from_another_folder, "does not follow from version 1"),
    ],
)
def test_a_damaged_change_is_named_and_never_skipped(folder, damage, message):
    for id_ in range(3):
        publish_rows(folder, "a", [id_], torch.ones(1, 64))
    path = changes_in(folder)[1]
    damage(path)
    for use in (load, compact):
        with pytest.raises(WeightsError, match=f"change 2 .*{path}, .*{message}"):
            use(folder)


@pytest.mark.parametrize(
    ("table", "ids", "values", "error", "message"),
    [
        ("d", [0], torch.ones(1, 64), ModelError, "no table is named 'd'"),
        ("a", [3000], torch.ones(1, 64), BatchError, "id 3000 is out of range"),
        ("a", [0], torch.ones(1, 63), BatchError, r"must have shape \[1, 64\]"),
        ("a", [0.5], torch.ones(1, 64), BatchError, "must be integers"),
        ("c", [7], torch.full((1, 16), torch.nan), BatchError, "id 7 .* not finite"),
        ("a", [7], torch.full((1, 64), 1e9), BatchError, "beyond the range of INT8"),
    ],
)
def test_bad_rows_change_nothing(folder, table, ids, values, error, message):
    before = (folder / "weights.safetensors").read_bytes()
    with pytest.raises(error, match=message):
        publish_rows(folder, table, ids, values)
    assert [path.read_bytes() for path in folder.iterdir()] == [before]


def test_a_publish_that_fails_adds_no_version(folder, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    publish_rows(folder, "a", [1], torch.ones(1, 64))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(WeightsError, match=r"cannot publish to .*No space left"):
            publish_rows(folder, "a", [2], torch.ones(1, 64))
    assert publish_rows(folder, "a", [3], torch.ones(1, 64)) == 2
    with pytest.raises(WeightsError, match="cannot open"):
        publish_rows(folder / "nowhere", "a", [3], torch.ones(1, 64))
