"""Publishing to a checkpoint's folder and compacting it, as loads see them."""

import fcntl
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardplan import BatchError, ModelError, WeightsError
from shardplan_torch import publish_rows, save_weights, shard, update_rows
from tests.support.builders import (
    Table,
    collection,
    column_wise,
    float_collection,
    plan_for,
    row_wise,
    table_wise,
)
from tests.support.oracle import assert_identical
from tests.support.processes import FORKS, wait_for
from tests.support.publishing import (
    changes_in,
    compact,
    every_row,
    files_in,
    publish_for_ever,
    rows_of,
    weights_files,
)
from tests.support.remote_models import busy

TABLES = [Table("a", 3000, 64), Table("b", 3000, 32, "INT4"), Table("c", 3000, 16, "FP32")]
PLACEMENTS = {"a": row_wise(0, 1, 2), "b": column_wise(3, 0), "c": table_wise(1)}
PLAN = plan_for(collection(TABLES), PLACEMENTS)


def load(folder):
    return shard(float_collection(TABLES).to("meta"), PLAN, weights=folder)


@pytest.fixture
def folder(tmp_path):
    save_weights(collection(TABLES), tmp_path / "weights")
    return tmp_path / "weights"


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


def test_a_compaction_takes_no_version_and_says_what_it_folded(folder, run):
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    expected = load(folder)(every_row(TABLES))
    for said in ("Folded 1 change", "Nothing to fold"):
        assert run("compact", folder) == (0, f"{said}, up to version 1.\n", "")
    assert_identical(load(folder)(every_row(TABLES)), expected)
    assert publish_rows(folder, "a", [1], torch.ones(1, 64)) == 2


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
    compact(folder)
    assert len(weights_files(folder)) == 2
    assert not [path for path in files_in(folder) if path.suffix == ".tmp"]


def publish_without_locks(folder, first):
    fcntl.flock = lambda *_: None  # as where a lock stays on one host
    for id_ in range(first, first + 30):
        publish_rows(folder, "c", [id_], torch.full((1, 16), id_ + 0.0))


def test_three_processes_lose_nothing_where_locks_do_not_work(folder):
    processes = [FORKS.Process(target=publish_without_locks, args=(folder, n)) for n in (0, 30, 60)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    assert rows_of(load(folder), TABLES, "c")[:90, 0].tolist() == [*range(90)]
    assert publish_rows(folder, "c", [], []) == 90


def publish_and_stop_at(folder, moment, report):
    """Stops itself just before, or just after, it has made its entry."""
    link = os.link

    def stopping(*paths):
        os.link = link
        os.kill(os.getpid(), signal.SIGSTOP if moment == "before" else 0)
        link(*paths)
        os.kill(os.getpid(), signal.SIGSTOP if moment == "after" else 0)

    os.link = stopping
    report.send(publish_rows(folder, "c", [0], torch.full((1, 16), 7.0)))


@pytest.mark.parametrize(("moment", "version"), [("before", 6), ("after", 1)])
def test_a_stopped_publisher_holds_nobody_up_and_lands_once(folder, moment, version):
    ours, theirs = FORKS.Pipe()
    (process := FORKS.Process(target=publish_and_stop_at, args=(folder, moment, theirs))).start()
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    for _ in range(5):
        publish_rows(folder, "c", [1], torch.ones(1, 16))
    compact(folder)
    os.kill(process.pid, signal.SIGCONT)
    assert ours.recv() == version
    assert rows_of(load(folder), TABLES, "c")[:2, 0].tolist() == [7, 1]
    assert publish_rows(folder, "c", [], []) == 6


def test_a_commit_whose_reply_is_lost_is_made_once(folder, monkeypatch):
    def link_and_fail(*paths, link=os.link):
        link(*paths)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "link", link_and_fail)
    assert [publish_rows(folder, "c", [0], torch.ones(1, 16)) for _ in range(2)] == [1, 2]


def test_a_slow_writer_is_not_starved_by_a_quick_one(folder, monkeypatch):
    def fsync(descriptor, fsync=os.fsync):
        time.sleep(0.05 * (threading.current_thread() is threading.main_thread()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with busy(lambda: publish_rows(folder, "c", [1], torch.ones(1, 16))):
        publish_rows(folder, "c", [0], torch.full((1, 16), 7.0))
    assert rows_of(load(folder), TABLES, "c")[0, 0] == 7


def test_no_committed_file_is_ever_written_to(folder):
    def states():
        files = [x for x in files_in(folder) if x.parent.name not in ("leases", "verified")]
        return {path: (path.stat().st_ctime_ns, path.stat().st_ino) for path in files}

    before = states()
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    shard(float_collection(TABLES).to("meta"), PLAN, weights=folder, mmap=True)
    compact(folder)
    assert before.items() <= states().items()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_compaction_by_root_leaves_the_file_to_its_owner(folder):
    publish_rows(folder, "a", [1], torch.ones(1, 64))
    before = files_in(folder)
    os.chown(folder / "weights.safetensors", 12345, 12345)
    compact(folder)
    assert {path.stat().st_uid for path in files_in(folder) - before} == {12345}


def from_another_folder(path):
    other = path.parents[2].with_name("other")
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
        (lambda path: shutil.copy(changes_in(path.parents[2])[0], path), "holds entry 1"),
        (from_another_folder, "does not follow from"),
    ],
)
def test_a_damaged_change_is_named_and_never_skipped(folder, damage, message):
    for id_ in range(3):
        publish_rows(folder, "a", [id_], torch.ones(1, 64))
    path = changes_in(folder)[1]
    damage(path)
    for use in (load, compact):
        with pytest.raises(WeightsError, match=f"{path.parent}/0+[23] .*{message}"):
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
    before = files_in(folder)
    with pytest.raises(error, match=message):
        publish_rows(folder, table, ids, values)
    assert files_in(folder) == before


def test_a_publish_that_fails_adds_no_version(folder, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    publish_rows(folder, "a", [1], torch.ones(1, 64))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(WeightsError, match=r"cannot write .*No space left"):
            publish_rows(folder, "a", [2], torch.ones(1, 64))
    assert publish_rows(folder, "a", [3], torch.ones(1, 64)) == 2
    with pytest.raises(WeightsError, match="cannot open"):
        publish_rows(folder / "nowhere", "a", [3], torch.ones(1, 64))
