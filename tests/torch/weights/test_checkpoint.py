import io
import os
import random
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors import safe_open
from torch import nn

from shardplan import ShardplanError
from shardplan_torch import save_weights, shard, update_rows
from shardplan_torch._store.opening import open_weights
from tests.support import builders
from tests.support.builders import (
    MIXED_TOPOLOGY,
    Table,
    collection,
    column_wise,
    digest_of,
    float_collection,
    make_batch,
    plan_for,
    random_batch,
    row_wise,
    table_wise,
    weights_file,
)
from tests.support.oracle import Oracle
from tests.support.publishing import files_in

TABLES = [Table("a", 3000, 64), Table("b", 2000, 32, "INT4"), Table("c", 10, 16, "FP16")]
PLACEMENTS = {"a": row_wise(0, 1, 2), "b": column_wise(3, 0), "c": table_wise(1)}


def meta(tables, pooled=True):
    return float_collection(tables, pooled).to("meta")


def types_of(tables):
    return {table.name: table.data_type for table in tables}


def load(folder, tables=TABLES):
    model = meta(tables)
    placements = {table.name: PLACEMENTS.get(table.name, table_wise(0)) for table in tables}
    return shard(model, plan_for(model, placements, data_type=types_of(tables)), weights=folder)


def stored_bytes(module):
    return {key: value.flatten().tolist() for key, value in module.state_dict().items()}


@pytest.fixture
def file(tmp_path):
    save_weights(collection(TABLES), tmp_path)
    return weights_file(tmp_path)


def test_new_files_take_the_mode_of_the_folders_marker(file, tmp_path):
    before = files_in(tmp_path)
    (tmp_path / "weights.safetensors").chmod(0o600)
    save_weights(collection(TABLES, seed=1), tmp_path)
    assert {path.stat().st_mode & 0o777 for path in files_in(tmp_path) - before} == {0o600}


@pytest.mark.parametrize("seed", range(12))
def test_every_source_gives_torchrec_s_own_quantization_under_any_plan(seed, tmp_path):
    rng, pooled = random.Random(seed), seed % 3 > 0
    tables = builders.random_tables(rng, pooled)
    floats = float_collection(tables, pooled)
    split = seed % 2 == 0 and all(table.data_type.startswith("INT") for table in tables)
    quantized = collection(tables, pooled, quant_state_dict_split_scale_bias=split)
    placements = builders.random_placements(rng, tables, MIXED_TOPOLOGY)
    plan = plan_for(quantized, placements, MIXED_TOPOLOGY)
    expected = shard(quantized, plan, emulate=True)
    batch = random_batch(tables, 8, seed)
    Oracle(quantized).check(expected(batch), batch)

    assert stored_bytes(shard(floats, plan, emulate=True)) == stored_bytes(expected)
    save_weights(floats, tmp_path / "float")
    save_weights(floats, tmp_path / "float quantized", data_type=types_of(tables))
    save_weights(quantized, tmp_path / "quantized")
    save_weights(expected, tmp_path / "sharded")
    for folder in tmp_path.iterdir():
        loaded = shard(meta(tables, pooled), plan, emulate=True, weights=folder)
        assert stored_bytes(loaded) == stored_bytes(expected), folder.name
    assert len({digest_of(f) for f in tmp_path.iterdir() if f.name != "float"}) == 1


def test_a_table_of_many_pieces_and_blocks_keeps_every_row(tmp_path):
    tables = [Table("a", 20_011, 132)]
    save_weights(float_collection(tables), tmp_path)
    batch = make_batch({"a": [[row] for row in range(20_011)]})
    Oracle(collection(tables)).check(load(tmp_path, tables)(batch), batch)


@pytest.mark.parametrize(("data_type", "dim"), [("INT8", 7), ("INT4", 6), ("INT2", 4)])
def test_rows_of_an_odd_number_of_bytes_are_quantized_too(data_type, dim):
    model = float_collection([Table("a", 5, dim)])
    sharded = shard(model, plan_for(model, {"a": table_wise(0)}, data_type=data_type))
    batch = make_batch({"a": [[row] for row in range(5)]})
    half_step = 1 / (2 ** int(data_type[3:]) - 1)
    torch.testing.assert_close(
        sharded(batch).values(), model(batch).values().detach(), rtol=0, atol=half_step + 2e-3
    )


def test_a_checkpoint_replaces_the_model_s_own_weights(file):
    other, batch = collection(TABLES, seed=1), random_batch(TABLES, 8)
    sharded = shard(other, plan_for(other, PLACEMENTS), weights=file.parents[1])
    Oracle(collection(TABLES)).check(sharded(batch), batch)


def test_updated_rows_are_saved_and_change_the_digest(file, tmp_path):
    model, before = load(file.parents[1]), file.read_bytes()
    update_rows(model, "a", torch.tensor([2500]), torch.full((1, 64), 3.0))
    save_weights(model, tmp_path / "new")
    assert file.read_bytes() == before
    assert digest_of(tmp_path / "new") != digest_of(file.parents[1])
    batch = make_batch({"a": [[2500]], "b": [[]], "c": [[]]})
    assert load(tmp_path / "new")(batch)["a"].tolist() == [[3.0] * 64]


def test_the_safetensors_library_reads_it(tmp_path):
    model = nn.ModuleDict({"m": float_collection(TABLES)})
    save_weights(model, tmp_path, data_type={"a": "INT8", "c": "FP16"})
    with safe_open(weights_file(tmp_path), "pt") as opened:
        assert opened.metadata()["format_version"] == "4"
        assert opened.get_tensor("m.a.weight").shape == (3000, 68)
        assert opened.get_tensor("m.b.weight").equal(model.m.embedding_bags["b"].weight)
        assert opened.get_tensor("m.c.weight").equal(model.m.embedding_bags["c"].weight.half())


def test_only_the_slice_is_read_and_nothing_is_mapped(tmp_path):
    model = collection([Table("a", 100_000, 128)])
    save_weights(model, tmp_path)
    plan = plan_for(model, {"a": row_wise(0, 1, 2, sizes=[50_000, 10_000, 40_000])})
    ((_, table),) = plan.request.model.tables()
    # Only a worker loads less than a whole table, so this goes to the reader itself.
    process, out = psutil.Process(), torch.empty(10_000, 132, dtype=torch.uint8)
    before, source = process.io_counters().read_chars, open_weights(tmp_path)
    source.fill(table, plan.groups[0].shards[1], "cpu", out)
    assert out.numel() <= process.io_counters().read_chars - before < 1.3 * out.numel()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([Table("d")], "has no table 'd'"),
        ([Table("a", 3001, 64)], "table 'a'.* as 3000 x 64, but the plan has 3001 x 64"),
        ([Table("a", 3000, 32)], "table 'a'.* as 3000 x 64, but the plan has 3000 x 32"),
        ([Table("b", 2000, 32)], "table 'b'.* as INT4, but the plan has INT8"),
    ],
)
def test_a_mismatched_checkpoint_is_refused_naming_the_table(file, tables, message):
    with pytest.raises(ShardplanError, match=message):
        load(file.parents[1], tables)


def zero_a_page(data):
    return data[:100_000] + bytes(4096) + data[104_096:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-99], "truncated.* cuts off table 'b' of module ''$"),
        (lambda data: data[:-1], "truncated.* cuts off its checksums"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "its checksums are not those that were"),
        (lambda data: data[:100_000], "truncated.* cuts off table 'a' of module '' and 1 more"),
        (lambda data: data[:100], "truncated within its header"),
        (lambda data: b"", "truncated within its header"),
        (zero_a_page, "damaged: table 'a'.* fails its checksum near row 963"),
        (lambda data: b"version https://git-lfs" + data, "not a safetensors file"),
        (lambda data: data.replace(b'": {', b'"; {', 1), "header is damaged"),
        (lambda data: data.replace(b"3000, 64", b"3001, 64"), "damaged header"),
        (lambda data: data.replace(b"INT4", b"INT5"), "damaged header"),
        (lambda data: data.replace(b"shardplan-", b"otherplan-"), "not written by save_weights"),
        (lambda data: data.replace(b'n": "4"', b'n": "9"'), "version 9, which is newer.*Upgrade"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_model_is_left_as_it_was(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    source = collection(TABLES)
    model = nn.Sequential(source)
    with pytest.raises(ShardplanError, match=message):
        load(file.parents[1])
    with pytest.raises(ShardplanError):
        shard(model, plan_for(model, PLACEMENTS), weights=file.parents[1])
    assert model[0] is source


def test_missing_weights_are_explained(tmp_path):
    with pytest.raises(ShardplanError, match=r"cannot open .*save_weights"):
        load(tmp_path / "nowhere")
    with pytest.raises(ShardplanError, match=r"table 'a'.* meta device.*weights=folder"):
        load(None)
    with pytest.raises(ShardplanError, match="meta device"):
        save_weights(meta(TABLES), tmp_path)
    with pytest.raises(ShardplanError, match="folder"):
        save_weights(collection(TABLES), None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_checkpoint_and_nothing_else(file, monkeypatch, failure):
    def fail(_):
        raise failure

    before, files = file.read_bytes(), files_in(file.parents[1])
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ShardplanError if isinstance(failure, OSError) else KeyboardInterrupt):
        save_weights(collection(TABLES, seed=1), file.parents[1])
    assert files_in(file.parents[1]) == files
    assert file.read_bytes() == before


def test_progress_is_shown_on_a_terminal_only(file, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    load(file.parents[1])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    load(file.parents[1])
    assert "Loading weights" in terminal.getvalue()
