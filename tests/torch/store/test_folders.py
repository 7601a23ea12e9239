"""Folders as operators handle them: linked, copied piece by piece, overwritten and read-only."""

import os
import random
import shutil
import subprocess
from contextlib import suppress

import pytest

from shardplan import WeightsError
from shardplan_torch import Publisher, counters, save_weights
from shardplan_torch._serving.served_model import served_model
from tests.support.builders import weights_file
from tests.support.processes import wait_for
from tests.support.publishing import compact, files_in, reaches, read_only
from tests.support.whole_models import publish_all, rows, save, serve, shown


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "weights", 0)
    publish_all(tmp_path / "weights", 1)
    return tmp_path / "weights"


@pytest.mark.parametrize("way", ["folder", "marker", "every file"])
def test_links_lead_to_what_is_published_beside_the_originals(folder, tmp_path, way):
    linked = tmp_path / "linked"
    if way == "folder":
        linked.symlink_to("weights")
    elif way == "marker":
        linked.mkdir()
        (linked / "weights.safetensors").symlink_to(folder / "weights.safetensors")
    else:
        subprocess.run(["cp", "-rs", folder, linked], check=True)
    model = serve(linked, follow=True)
    reaches(model, publish_all(folder, 2))
    reaches(model, publish_all(linked, 3))
    assert shown(model) == shown(serve(folder)) == [3] * 4


def test_a_folder_of_links_into_a_cache_of_blobs_is_whole(folder, tmp_path):
    for number, path in enumerate(files_in(folder)):
        path.symlink_to(path.rename(tmp_path / f"blob-{number}"))
    assert shown(serve(folder)) == [1] * 4


@pytest.mark.parametrize("name", ["", "weights.safetensors", "log", "log/*/*1", "weights/*"])
def test_a_link_that_leads_nowhere_is_named_with_its_target(folder, tmp_path, name):
    path = next(folder.glob(name)) if name else folder
    path.rename(tmp_path / "moved")
    path.symlink_to("/mnt/not-mounted")
    with pytest.raises(WeightsError, match=f"{path} is a link to /mnt/not-mounted"):
        serve(folder)


def test_a_link_that_is_switched_takes_followers_along_and_stops_publishers(folder, tmp_path):
    (link := tmp_path / "current").symlink_to(folder)
    model, publisher = serve(link, follow="checkpoints"), Publisher(link)
    save(tmp_path / "next", 7)
    (tmp_path / "new").symlink_to(tmp_path / "next")
    (tmp_path / "new").replace(link)
    with pytest.raises(WeightsError, match="now leads to"):
        publisher.publish(rows(2))
    wait_for(lambda: shown(model) == [7] * 4)
    reaches(model, publish_all(link, 8))


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_in_any_order_gives_whole_versions_and_a_follower_never_goes_back(
    folder, tmp_path, seed
):
    shutil.copytree(folder, copy := tmp_path / "copy")
    rng, model, seen = random.Random(seed), serve(copy, follow="checkpoints"), [1]
    for value in range(2, 8):
        publish_all(folder, value) if value != 5 else save(folder, value, published="drop")
        if rng.random() < 0.5:
            compact(folder)
        if value in (2, 5):
            continue
        ours, theirs = ({x.relative_to(root) for x in files_in(root)} for root in (copy, folder))
        for name in rng.sample(sorted(ours ^ theirs), len(ours ^ theirs)):
            if name in theirs:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, copy / "arriving").replace(copy / name)
            else:
                (copy / name).unlink(missing_ok=True)
            with suppress(WeightsError):
                loaded = serve(copy)
                assert shown(loaded) == [counters(loaded)["version"]] * 4
                del loaded
            with model.users.host.owner.turn:
                model.users.host.retry()
                model.users.host.follow()
            (now,) = set(shown(model))
            assert now >= seen[-1]
            seen.append(now)
    reaches(model, 7)
    assert (shown(model), counters(model)["replaced"]) == ([7] * 4, 0)


def damaged_backup(folder):
    backup = shutil.copytree(folder, folder.with_name("backup"))
    status = (path := weights_file(backup)).stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(b"damage")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return backup


def test_a_damaged_backup_that_is_copied_over_the_folder_is_not_mapped(folder):
    serve(folder, mmap=True)
    subprocess.run(["cp", "-a", f"{damaged_backup(folder)}/.", folder], check=True)
    with pytest.raises(WeightsError, match="fails its checksum"):
        serve(folder, mmap=True)


@pytest.mark.parametrize("follow", [False, True])
def test_a_mapped_model_stops_until_its_overwritten_file_is_whole_again(folder, tmp_path, follow):
    def answer():
        with suppress(WeightsError):
            return shown(model)

    model, good = (
        serve(folder, mmap=True, follow=follow),
        shutil.copytree(folder, tmp_path / "good"),
    )
    subprocess.run(["cp", "-a", f"{damaged_backup(folder)}/.", folder], check=True)
    with pytest.raises(WeightsError, match="has written into"):
        save_weights(model, tmp_path / "saved")
    wait_for(lambda: answer() is None)
    subprocess.run(["cp", "-a", f"{good}/.", folder], check=True)
    wait_for(lambda: answer() == [1] * 4)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_reader_with_no_write_access_follows_through_compactions_and_saves(
    folder, tmp_path, mmap
):
    with read_only(folder, tmp_path / "view") as view:
        model = serve(view, follow=True, mmap=mmap)
        assert not list(folder.glob("leases/*"))
        with model.users.host.owner.turn:  # which holds it back until its changes are gone
            version = max(publish_all(folder, value, ids=[value]) for value in (2, 3, 4))
            compact(folder)
        reaches(model, version)
        for value in (8, 9):
            save(folder, value, published="drop")
        assert [shown(model, id_)[0] for id_ in range(5)] == [1, 0, 2, 3, 4]


def test_a_save_leaves_the_files_of_others_where_they_are(tmp_path):
    names = "weights/epoch1.safetensors", "log/train.tmp", "leases/notes", "verified/list.txt"
    for path in (theirs := [tmp_path / name for name in names]):
        path.parent.mkdir()
        path.write_text("mine")
    for value in range(3):
        save(tmp_path, value)
    assert [path.read_text() for path in theirs] == ["mine"] * 4


def test_a_copy_that_missed_a_rollback_and_its_compaction_is_caught_up(folder, tmp_path, run):
    def names(root):
        return {x.relative_to(root) for x in files_in(root) if x.parent.name != "leases"}

    Publisher(folder).publish(rows(666, [5]))
    model = serve(copy := shutil.copytree(folder, tmp_path / "copy"), follow=True)
    run("rollback", folder, "--to", 1)
    version = publish_all(folder, 4)
    compact(folder)
    with served_model(model).owner.turn:
        for name in names(folder) - names(copy):
            shutil.copy(folder / name, copy / name)
        for name in names(copy) - names(folder):
            (copy / name).unlink()
    reaches(model, version)
    assert shown(model, 5) == [0, 0, 4, 4]
