"""`mmap=True`: shards that are read in place from the checkpoint."""

import gc
import random
import shutil

import psutil
import pytest
import torch

from shardplan import WeightsError
from shardplan_torch import publish_rows, reload, save_weights, shard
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

LARGE = [Table("a", 60_000, 128)]
SIZE_BYTES = 60_000 * 132


@pytest.fixture(scope="module")
def large():
    return collection(LARGE)


@pytest.fixture
def folder(tmp_path, large):
    save_weights(large, tmp_path / "weights")
    return tmp_path / "weights"


def plan_of(placement):
    return plan_for(float_collection(LARGE).to("meta"), {"a": placement}, data_type="INT8")


def mapped(folder, **options):
    model = float_collection(LARGE).to("meta")
    return shard(model, plan_of(row_wise(0, 1)), weights=folder, mmap=True, **options)


def bytes_read_by(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize("seed", range(16))
def test_any_plan_gives_the_bits_of_copied_shards(tmp_path, seed):
    rng, pooled = random.Random(seed), seed % 2 == 0
    tables = random_tables(rng, pooled)
    source = collection(tables, pooled)
    save_weights(source, tmp_path)
    plan = plan_for(source, random_placements(rng, tables, MIXED_TOPOLOGY), MIXED_TOPOLOGY)
    for table in tables:
        publish_rows(tmp_path, table.name, [table.rows - 1], torch.rand(1, table.dim))
    options = {"weights": tmp_path, "emulate": True, "on_bad_id": "zero"}
    options["output"] = "sharded" if seed % 4 > 1 else "gathered"
    models = [shard(source, plan, mmap=mmap, **options) for mmap in (True, False)]
    assert_alike_after_updates(models, tables, tmp_path, seed)


def test_a_file_is_read_only_until_it_is_known_to_be_whole(folder, tmp_path):
    mapped(folder)  # whatever a first load imports
    assert bytes_read_by(lambda: mapped(folder)) < SIZE_BYTES / 10
    publish_rows(folder, "a", [0], torch.ones(1, 128))
    assert bytes_read_by(lambda: mapped(folder)) < SIZE_BYTES / 10
    shutil.copytree(folder, copy := tmp_path / "copy")
    assert bytes_read_by(lambda: mapped(copy)) > SIZE_BYTES
    assert bytes_read_by(lambda: mapped(copy)) < SIZE_BYTES / 10


def test_a_file_that_was_changed_in_place_is_verified_again(folder):
    with (weights_file(folder)).open("r+b") as file:
        file.seek(SIZE_BYTES // 2)
        file.write(bytes(64))
    with pytest.raises(WeightsError, match=r"table 'a'.* fails its checksum"):
        mapped(folder)


def test_a_checkpoint_of_another_type_is_refused_with_the_command(tmp_path):
    save_weights(float_collection(LARGE), tmp_path)
    with pytest.raises(WeightsError, match=r"table 'a'.*shardplan convert .* --model PLAN"):
        mapped(tmp_path)


def test_a_save_over_the_folder_does_not_touch_a_mapped_model(folder, large):
    model, batch = mapped(folder), random_batch(LARGE, 200)
    save_weights(collection(LARGE, seed=1), folder)
    assert_identical(model(batch), large(batch))
    reload(model, plan_of(table_wise(3)))
    assert_identical(model(batch), large(batch))


def test_private_pages_are_given_back_after_a_compaction(folder):
    def private_bytes():
        gc.collect()
        return sum(mapping.anonymous for mapping in mappings_of(folder))

    model, ids = mapped(folder, follow=True), range(0, 60_000, 20)
    reload(model, plan_of(table_wise(3)))
    assert mappings_of(folder)
    assert private_bytes() == 0
    reaches(model, publish_rows(folder, "a", ids, torch.ones(len(ids), 128)))
    assert private_bytes() > 0.9 * SIZE_BYTES
    compact(folder)
    wait_for(lambda: private_bytes() == 0)
    assert model(make_batch({"a": [[20]]})).values().tolist() == [[1] * 128]
