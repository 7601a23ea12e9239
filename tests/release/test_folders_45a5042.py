"""Folders that 45a5042 wrote open whole, and the first write moves them on to today's format."""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors import safe_open

from shardplan import WeightsError
from shardplan_torch import counters, publish_rows, save_weights, shard
from tests.release.surface import KEPT
from tests.support import builders as b
from tests.support.processes import FORKS
from tests.support.publishing import compact, files_in, reaches, read_only
from tests.support.step_models import assert_same, managed_collision, raw_batch

STORED = KEPT.with_name("45a5042")
TABLES = [b.Table("a", 8), b.Table("b", 8)]
# Row r was saved as r. Two changes were compacted, and three were not.
A, B = [0, 105, 2, 103, 4, 5, 6, 7], [0, 1, 104, 3, 4, 5, 6, 7]


def load(folder, tables=TABLES, **options):
    model, types = b.float_collection(tables), {"a": "FP32", "*": "INT8"}
    plan = b.plan_for(model, {t.name: b.row_wise(0, 1) for t in tables}, data_type=types)
    return shard(model, plan, weights=folder, **options)


def values(model, names="ab", count=8):
    found = model(b.make_batch({name: [[id_] for id_ in range(count)] for name in names}))
    return [found[name][:, 0].tolist() for name in names]


def publish(folder, value=200.0):
    return publish_rows(folder, "a", [0], torch.full((1, 16), value))


def format_of(folder):
    with safe_open(folder / "weights.safetensors", "pt") as marker:
        return int(marker.metadata()["format_version"])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "published", tmp_path / "weights")


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"follow": True}])
def test_reading_gives_every_change_and_writes_nothing(folder, run, options):
    before = {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}
    model = load(folder, **options)
    assert (values(model), counters(model)["version"]) == ([A, B], 5)
    assert json.loads(run("versions", folder, "--json")[1])["current"] == 5
    assert {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))} == before


def test_the_first_write_makes_credentials_with_the_mode_and_group_of_the_weights(folder):
    (folder / "weights.safetensors").chmod(0o640)
    os.chown(folder / "weights.safetensors", -1, 4321 if os.geteuid() == 0 else -1)
    old = (folder / "weights.safetensors").stat()
    publish(folder)
    made = (folder / "credentials.pem").stat()
    assert (made.st_mode, made.st_gid) == (old.st_mode, old.st_gid)


def test_credentials_that_were_made_before_it_is_moved_on_stay(folder, run):
    assert run("credentials", folder)[0] == 0
    made, before = (folder / "credentials.pem").read_bytes(), format_of(folder)
    publish(folder)
    assert (before, format_of(folder)) == (2, 4)
    assert (folder / "credentials.pem").read_bytes() == made


def test_it_opens_on_a_read_only_mount(folder, tmp_path):
    with read_only(folder, tmp_path / "view") as view:
        assert values(load(view, mmap=True, follow=True)) == [A, B]


@pytest.mark.parametrize("moved_on", [False, True])
def test_an_order_holds_for_the_file_and_its_changes(tmp_path, moved_on):
    shutil.copytree(STORED / "ordered", folder := tmp_path / "weights")
    if moved_on:
        compact(folder)
    model = b.float_collection([b.Table("a", 2000, 4)])
    model = shard(model, b.plan_for(model, {"a": b.row_wise(0, 1)}), weights=folder)
    assert values(model, "a", 2000) == [[-2, *range(1, 1999), -1]]


@pytest.mark.parametrize("moved_on", [False, True])
def test_an_id_map_comes_with_its_rows(tmp_path, moved_on):
    shutil.copytree(STORED / "state", folder := tmp_path / "weights")
    if moved_on:
        compact(folder)
    expected, model = managed_collision(), managed_collision(seed=1)
    bags = expected._embedding_module.embedding_bags
    for number, bag in enumerate(bags.values()):
        bag.weight.data[:] = 100 * number + torch.arange(100.0)[:, None]
    bags["whole"].weight.data[64] = -1
    model = shard(model, b.plan_for(model, dict.fromkeys(bags, b.table_wise(0))), weights=folder)
    assert_same(model(raw_batch(200)), expected(raw_batch(200)))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_publish_moves_it_on_under_a_follower(folder, mmap):
    model = load(folder, follow=True, mmap=mmap)
    reaches(model, version := publish(folder))
    assert (version, values(model)) == (6, [[200, *A[1:]], B])
    assert values(load(folder, version=5)) == [A, B]
    assert (format_of(folder), list(folder.glob("changes-*"))) == (4, [])


def test_a_follower_takes_what_an_older_process_still_publishes(folder):
    held = (last := max(folder.glob("changes-*/*"))).rename(folder / "held")
    model = load(folder, follow=True)
    assert counters(model)["version"] == 4
    held.rename(last)
    reaches(model, 5)
    assert values(model) == [A, B]


def test_its_published_rows_are_not_dropped_unasked(folder):
    model = b.float_collection(TABLES)
    with pytest.raises(WeightsError, match="3 published rows and the rows of 2 changes"):
        save_weights(model, folder)
    assert format_of(folder) == 2
    assert save_weights(model, folder, published="keep") == 6
    assert values(load(folder))[0][1:4:2] == [105, 103]


def test_a_damaged_change_stays_named_and_can_be_rolled_back_past(folder, run):
    sorted(folder.glob("changes-*/*"))[1].write_bytes(b"")
    with pytest.raises(WeightsError, match="000000000004 is damaged"):
        load(folder)
    assert run("rollback", folder, "--to", 3)[0] == 0
    assert values(load(folder))[0] == [0, 101, *A[2:]]


def test_it_waits_for_the_lock_of_an_older_publisher_and_takes_its_change(folder):
    held = (last := max(folder.glob("changes-*/*"))).rename(folder / "held")
    with ThreadPoolExecutor(1) as thread, (folder / ".shardplan.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        publishing = thread.submit(publish, folder)
        with pytest.raises(TimeoutError):
            publishing.result(0.5)
        held.rename(last)
        (folder / ".shardplan.lock").unlink()
    assert (publishing.result(), values(load(folder))) == (6, [[200, *A[1:]], B])


def test_a_file_that_an_older_process_puts_over_the_marker_hides_nothing(folder):
    publish(folder)
    shutil.copy(STORED / "published" / "weights.safetensors", folder)
    for use in (load, publish):
        with pytest.raises(WeightsError, match="written by an older shardplan"):
            use(folder)
    (folder / "weights.safetensors").unlink()
    assert (publish(folder, 201.0), format_of(folder)) == (7, 4)


def publish_and_die_at(folder, calls):
    """As under kill -9, before so many more calls that change the file system."""

    def dying(call, *arguments, **options):
        return call(*arguments, **options) if next(left) else os._exit(9)

    left = itertools.count(calls, -1)
    for name in ("fsync", "link", "replace", "unlink", "mkdir", "rmdir"):
        setattr(os, name, partial(dying, getattr(os, name)))
    publish(folder)


def test_a_kill_at_any_point_of_moving_on_loses_nothing(tmp_path):
    for calls in itertools.count():
        folder = shutil.copytree(STORED / "published", tmp_path / str(calls))
        (process := FORKS.Process(target=publish_and_die_at, args=(folder, calls))).start()
        process.join()
        a, b_ = values(load(folder))
        assert (a[1:], b_) == (A[1:], B)
        assert a[0] == 0 or format_of(folder) == 4
        publish(folder, 201.0)
        compact(folder)
        assert values(load(folder)) == [[201, *A[1:]], B]
        assert not list(folder.glob("changes-*"))
        if process.exitcode == 0:
            break
    assert calls > 20


def test_moving_on_leaves_the_weights_bytes_as_they_were(folder):
    digest = hashlib.sha256((folder / "weights.safetensors").read_bytes()).digest()
    publish(folder)
    assert digest in {hashlib.sha256(path.read_bytes()).digest() for path in files_in(folder)}
