"""`quantizer="refit"`: the same row format, nearer to the values, and kept by the folder."""

import pytest
import torch

from shardplan import InvalidRequestError, WeightsError
from shardplan._schema import DataType
from shardplan_api._cli import main
from shardplan_torch import Publisher, publish_rows, save_weights, shard, update_rows
from shardplan_torch._rows.quantize import decoded, quantize_rows
from shardplan_torch._store.upkeep import compact
from tests.support.builders import Table, digest_of, float_collection, plan_for, row_wise

TABLES = [Table("t", 300, 16, "FP32")]
INT4 = DataType.INT4
PLAN = plan_for(float_collection(TABLES), {"t": row_wise(0, 1)}, data_type="INT4")


def errors(values, kind, quantizer):
    rows = quantize_rows(values, kind, quantizer)
    return (decoded(rows, kind).double() - values).norm(dim=1)


@pytest.mark.parametrize("width", [4, 12, 64])
@pytest.mark.parametrize("kind", [DataType.INT8, DataType.INT4, DataType.INT2])
def test_no_row_gets_worse(kind, width):
    normal = torch.randn(200, width, generator=torch.Generator().manual_seed(0))
    shapes = normal, normal**5, normal.relu(), normal.round(), 0 * normal, 0 * normal + 0.1
    values = torch.cat(
        [x * k + b for x in shapes for k, b in [(1, 0), (1e-6, 0), (1, 900), (9, 0)]]
    )
    assert (errors(values, kind, "refit") <= errors(values, kind, "minmax")).all()


@pytest.mark.parametrize(("kind", "most"), [(DataType.INT4, 0.92), (DataType.INT2, 0.75)])
def test_ordinary_rows_get_better_whichever_rows_are_beside_them(kind, most):
    values = torch.randn(500, 64, generator=torch.Generator().manual_seed(0))
    assert errors(values, kind, "refit").norm() < most * errors(values, kind, "minmax").norm()
    apart = torch.cat([quantize_rows(part, kind, "refit") for part in values.split(7)])
    assert torch.equal(apart, quantize_rows(values, kind, "refit"))


def weight_of(model):
    return model.embedding_bags["t"].weight.data


def served(folder):
    return shard(float_collection(TABLES, seed=9), PLAN, weights=folder)


def assert_refit(model, source):
    assert torch.equal(
        model.read_rows("t", 0, 300), quantize_rows(weight_of(source), INT4, "refit")
    )


@pytest.mark.parametrize("data_type", ["INT4", "FP32"])
def test_all_that_is_written_later_gets_the_folders_quantizer(tmp_path, data_type):
    trainer = float_collection(TABLES)
    save_weights(trainer, tmp_path, data_type=data_type, quantizer="refit")
    assert_refit(served(tmp_path), trainer)

    weight_of(trainer)[:5] = torch.randn(5, 16)
    publish_rows(tmp_path, "t", range(5), weight_of(trainer)[:5])
    assert_refit(served(tmp_path), trainer)
    compact(tmp_path)

    publisher = Publisher(tmp_path, trainer)
    weight_of(trainer)[5:9] = torch.randn(4, 16)
    publisher.publish()
    assert_refit(model := served(tmp_path), trainer)

    weight_of(trainer)[9:20] = torch.randn(11, 16)
    update_rows(model, "t", range(9, 20), weight_of(trainer)[9:20])
    assert_refit(model, trainer)

    save_weights(trainer := float_collection(TABLES, seed=1), tmp_path, published="drop")
    assert_refit(served(tmp_path), trainer)


def test_every_way_to_save_gives_the_same_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = float_collection(TABLES)
    torch.save(source.state_dict(), "a.pt")
    save_weights(source, "direct", data_type="INT4", quantizer="refit")
    save_weights(served("direct"), "from the served")
    save_weights(source, "copied", weights="direct")
    with pytest.raises(SystemExit, match="0"):
        main(["convert", "a.pt", "converted", "--data-type", "INT4", "--quantizer", "refit"])
    assert len({digest_of(path) for path in tmp_path.iterdir() if path.is_dir()}) == 1

    save_weights(source, "direct", quantizer="minmax")
    save_weights(source, "default", data_type="INT4")
    assert (
        digest_of(tmp_path / "direct")
        == digest_of(tmp_path / "default")
        != digest_of(tmp_path / "copied")
    )


def test_rows_that_are_already_quantized_cannot_be_refitted(tmp_path):
    save_weights(source := float_collection(TABLES), tmp_path / "old", data_type="INT4")
    with pytest.raises(WeightsError, match=r"'t' .* already quantized, with 'minmax'"):
        save_weights(source, tmp_path / "new", weights=tmp_path / "old", quantizer="refit")
    with pytest.raises(InvalidRequestError, match='is "minmax" or "refit"'):
        save_weights(source, tmp_path / "new", quantizer="best")
    assert not (tmp_path / "new").exists()


def test_a_row_that_cannot_be_stored_is_still_refused(tmp_path):
    weight_of(source := float_collection(TABLES))[7, 3] = torch.nan
    with pytest.raises(WeightsError, match="row 7 of table 't'"):
        save_weights(source, tmp_path, data_type="INT4", quantizer="refit")
