"""Shards of a disk group, which are served from the checkpoint's file."""

import gc
import mmap
import random
import shutil

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file
from torchrec import EmbeddingBagCollection

from shardplan import InvalidRequestError, WeightsError
from shardplan_api._cli import main
from shardplan_torch import publish_rows, reload, save_weights, shard, to_torchrec, update_rows
from shardplan_torch._calibrate.disk import drop_pages
from tests.support.builders import (
    MIXED_TOPOLOGY,
    Table,
    collection,
    float_collection,
    make_batch,
    plan_for,
    random_batch,
    random_placements,
    random_tables,
    row_wise,
    table_wise,
    weights_file,
)
from tests.support.oracle import assert_identical
from tests.support.processes import wait_for
from tests.support.publishing import assert_alike_after_updates, compact, mappings_of, reaches

GPU, HOST, FAR = MIXED_TOPOLOGY["device_groups"]
DISK = FAR | {"storage": "disk"}
LARGE = [Table("a", 200_000, 128)]
SIZE_BYTES = 200_000 * 132
TAIL = row_wise(0, ("far", 0), sizes=[20_000, 180_000])


@pytest.fixture(scope="module")
def large():
    return collection(LARGE)


@pytest.fixture
def folder(tmp_path, large):
    save_weights(large, tmp_path / "weights")
    return tmp_path / "weights"


def empty():
    return EmbeddingBagCollection([LARGE[0].config(True, "FP32")], device=torch.device("meta"))


def plan_of(placement=TAIL):
    return plan_for(empty(), {"a": placement}, {"device_groups": [HOST, DISK]}, data_type="INT8")


def on_disk(folder, **options):
    return shard(empty(), plan_of(), weights=folder, **options)


def read_by(work, counter="read_chars"):
    before = getattr(psutil.Process().io_counters(), counter)
    work()
    return getattr(psutil.Process().io_counters(), counter) - before


def private_bytes(folder):
    gc.collect()
    return sum(mapping.anonymous for mapping in mappings_of(folder))


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_gives_the_bits_of_shards_in_memory(tmp_path, seed):
    rng, pooled = random.Random(seed), seed % 2 == 0
    # Each type is compiled anew for a disk.
    tables = [t._replace(data_type="INT8") for t in random_tables(rng, pooled)]
    source, placements = collection(tables, pooled), random_placements(rng, tables, MIXED_TOPOLOGY)
    placements["t0"] = (
        table_wise(("far", 1)) if tables[0].rows < 3 else row_wise(("gpu", 0), 1, ("far", 0))
    )
    save_weights(source, tmp_path)
    for table in tables:
        publish_rows(tmp_path, table.name, [table.rows - 1], torch.rand(1, table.dim))
    options = {"weights": tmp_path, "emulate": True, "on_bad_id": "zero", "mmap": seed == 2}
    options["output"] = "sharded" if seed > 3 else "gathered"
    models = [
        shard(source, plan_for(source, placements, {"device_groups": [GPU, HOST, far]}), **options)
        for far in (DISK, FAR)
    ]
    assert_alike_after_updates(models, tables, tmp_path, seed)


def test_only_the_shards_in_memory_are_read_once_a_file_is_known_to_be_whole(folder, tmp_path):
    on_disk(folder)  # whatever a first load imports
    shutil.copytree(folder, copy := tmp_path / "copy")
    assert read_by(lambda: on_disk(copy)) > SIZE_BYTES
    assert read_by(lambda: on_disk(copy)) < SIZE_BYTES / 5


@pytest.mark.parametrize("threads", [1, 2])
def test_cold_pages_are_asked_for_and_no_others_and_again_once_they_are_dropped(
    folder, large, threads
):
    def look_up(ids):
        batch = make_batch({"a": [[id_] * (1 + 15 * (threads - 1)) for id_ in ids]})
        expected = large(batch)
        return read_by(lambda: assert_identical(model(batch), expected), "read_bytes")

    def asked():
        return set(
            np.unpackbits(held.pages._note[2:].view(np.uint8), bitorder="little").nonzero()[0]
        )

    def pages_of(ids):
        starts = held.rows.data_ptr() - held.pages._note[0] + (np.array(ids) - 20_000) * 132
        return {*starts // mmap.PAGESIZE, *(starts + 131) // mmap.PAGESIZE}

    def drop():
        held.pages._memory.madvise(mmap.MADV_DONTNEED)
        drop_pages(folder)

    model, ids = on_disk(folder, threads=threads), list(range(20_000, 200_000, 90))
    (held,) = model.engine.ranks["far", 0].shards
    look_up(range(100))  # whatever a first call imports
    assert not asked()
    drop()
    if not (cold_bytes := look_up(ids)):
        pytest.skip("the temporary folder is not on a disk")
    # A read that nobody asked for would have cleared the note.
    assert asked() == pages_of(ids)
    assert cold_bytes == pytest.approx(len(pages_of(ids)) * mmap.PAGESIZE, rel=0.1)
    assert look_up(ids) == 0
    drop()
    look_up(ids[:1500])
    assert asked() <= pages_of(ids[:1500])
    assert pages_of(ids[1499:1500]) <= asked() or threads > 1


def test_a_file_that_cannot_serve_names_the_table(folder, tmp_path):
    def refused(words):
        with pytest.raises(WeightsError, match=words) as caught:
            on_disk(folder)
        assert "table 'a'" in str(caught.value)

    with (path := weights_file(folder)).open("r+b", buffering=0) as file:
        file.seek(SIZE_BYTES // 2)
        file.write(bytes(64))
        refused("fails its checksum")
        file.truncate(SIZE_BYTES // 2)
        refused("is truncated")
        file.seek(0)
        file.write(bytes(64))
        refused("header is damaged")
        file.truncate(0)
        refused("is truncated")
    path.unlink()
    refused("No such file")
    shutil.rmtree(folder)
    refused("does not exist")


def test_other_weights_are_refused_with_a_command_that_works(tmp_path, large):
    floats, plan, batch = float_collection(LARGE), plan_of(), random_batch(LARGE, 20)
    plan.save(tmp_path / "plan.json")
    with pytest.raises(InvalidRequestError, match="is needed for a disk group"):
        shard(large, plan)
    with pytest.raises(WeightsError, match=r"table 'a'.*save_weights"):
        on_disk(floats.state_dict())
    save_file(floats.state_dict(), tmp_path / "trained.safetensors")
    save_weights(floats, tmp_path / "floats")
    for source in (tmp_path / "trained.safetensors", tmp_path / "floats"):
        with pytest.raises(WeightsError, match=f"table 'a'.*convert {source} FOLDER.*--model PLAN"):
            on_disk(source)
        with pytest.raises(SystemExit, match="0"):
            main(
                [
                    "convert",
                    *map(str, [source, tmp_path / "new", "--model", tmp_path / "plan.json"]),
                ]
            )
        assert_identical(on_disk(tmp_path / "new")(batch), large(batch))
    with pytest.raises(InvalidRequestError, match="cannot serve 'far' from a disk"):
        to_torchrec(plan)


def test_reload_moves_rows_between_memory_and_disk(folder, large):
    model, batch = shard(empty(), plan_of(table_wise(0)), weights=folder), random_batch(LARGE, 200)
    for placement, mapped in ((table_wise(("far", 0)), True), (table_wise(0), False), (TAIL, True)):
        reload(model, plan_of(placement))
        gc.collect()
        assert bool(mappings_of(folder)) == mapped
        assert_identical(model(batch), large(batch))


def test_rows_that_no_folder_has_stay_on_disk_or_move_to_memory_but_never_to_disk(folder):
    model, batch = on_disk(folder), make_batch({"a": [[199_999]]})
    update_rows(model, "a", [199_999], torch.ones(1, 128))
    with pytest.raises(InvalidRequestError, match=r"weights: is needed, since table 'a'.* disk"):
        reload(model, plan_of(table_wise(("far", 0))))
    for placement in (row_wise(1, ("far", 1), sizes=TAIL[2]), table_wise(0)):
        reload(model, plan_of(placement))
        assert model(batch).values().tolist() == [[1] * 128]


def test_published_rows_are_private_until_a_compaction(folder):
    model, ids = on_disk(folder, follow=True), range(20_000, 200_000, 100)
    assert private_bytes(folder) == 0
    reaches(model, publish_rows(folder, "a", ids, torch.ones(len(ids), 128)))
    assert private_bytes(folder) >= len(ids) * mmap.PAGESIZE
    compact(folder)
    wait_for(lambda: private_bytes(folder) == 0)
    assert model(make_batch({"a": [[20_100]]})).values().tolist() == [[1] * 128]


def test_hot_rows_that_are_stored_first_need_no_page_of_the_disk(folder, large):
    hot, cold = (make_batch({"a": [list(range(first, 200_000, 97))] * 8}) for first in (0, 1))
    save_weights(large, folder, samples=[hot] * 4)
    model = on_disk(folder)
    (held,) = model.engine.ranks["far", 0].shards
    for batch, asks in ((hot, False), (cold, True)):
        assert_identical(model(batch), large(batch))
        assert held.pages._note[2:].any() == asks
