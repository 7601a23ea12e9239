"""`Publisher(folder, model)` for a model in one process."""

import json
from copy import deepcopy

import pytest
import torch
from torch import nn

from shardplan import BatchError, ModelError, WeightsError
from shardplan_torch import Publisher, counters, publish_rows, save_weights
from shardplan_torch._store import row_files
from shardplan_torch._store.upkeep import compact, rollback, versions
from tests.support.builders import make_batch
from tests.support.publishing import changes_in, reaches
from tests.support.publishing_trainer import served
from tests.support.step_models import KEYS, feature_processed, own_dict, position_collection
from tests.support.whole_models import Towers, dense, rows, serve, shown

IDS = torch.arange(500)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(500, 16), nn.Linear(16, 3))


def train(model, optimizer, ids=IDS[:10]):
    optimizer.zero_grad()
    model(ids).square().sum().backward()
    optimizer.step()


def last_change(folder):
    """How many rows it has of each table and tensor."""
    with changes_in(folder)[-1].open("rb") as file:
        return {part[1]: part[2] for part in json.loads(file.readline()[9:])["parts"]}


def assert_served(folder, model, version, follower):
    reaches(follower, version)
    for server in (follower, served(build, folder)):
        assert torch.equal(server(IDS), model(IDS))


@pytest.fixture
def model(tmp_path):
    save_weights(model := build(), tmp_path)
    return model


@pytest.mark.parametrize(("kind", "moved"), [(torch.optim.SGD, 10), (torch.optim.AdamW, 500)])
def test_exactly_the_rows_that_the_optimizer_moved_are_sent(tmp_path, model, kind, moved):
    publisher, follower = Publisher(tmp_path, model), served(build, tmp_path)
    optimizer = kind(model.parameters(), lr=0.01)
    for step in range(1, 4):
        train(model, optimizer, IDS[10 * step :][:10])
        assert_served(tmp_path, model, publisher.publish(step=step), follower)
        assert last_change(tmp_path) == {"0": moved, "1.weight": 1, "1.bias": 1}


def test_a_row_that_quantizes_to_what_is_served_is_not_sent(tmp_path):
    model = build()
    model[0].weight.data.copy_(torch.arange(16.0) * 17)
    save_weights(model, tmp_path, data_type="INT8")
    publisher = Publisher(tmp_path, model)
    model[0].weight.data[:, 5] += 0.2
    assert publisher.publish() == 0
    model[0].weight.data[7, 5] += 0.4
    assert publisher.publish() == 1
    assert last_change(tmp_path) == {"0": 1}


@pytest.mark.parametrize("is_folded", [False, True])
def test_rows_that_another_process_published_become_the_trainers_again(tmp_path, model, is_folded):
    publisher, follower = Publisher(tmp_path, model), served(build, tmp_path)
    assert publisher.publish() == 0
    for id_ in (3, 4):
        publish_rows(tmp_path, "0", [id_], torch.ones(1, 16))
    if is_folded:
        compact(tmp_path)
    assert_served(tmp_path, model, publisher.publish(), follower)
    assert last_change(tmp_path) == {"0": 2}


def test_what_is_given_takes_the_place_of_what_has_changed(tmp_path):
    save_weights(model := Towers(0), tmp_path)
    publisher = Publisher(tmp_path, model)
    model.load_state_dict(Towers(1).state_dict())
    for arguments, expected in [
        ({"rows": rows(5, tables=["user"])}, [5, 0, 1, 1]),
        ({"dense": dense(7)}, [1, 1, 7, 7]),
        ({"dense": {}}, [1, 1, 7, 7]),
        ({"rows": {}}, [1, 1, 1, 1]),
    ]:
        publisher.publish(**arguments)
        assert shown(serve(tmp_path)) == expected


def test_a_checkpoint_with_hot_rows_first_is_compared_by_id(tmp_path):
    model, hot = nn.ModuleDict({"a": nn.Embedding(50_000, 16)}), torch.arange(7, 50_000, 997)
    save_weights(model, tmp_path, samples=[{"a": hot.repeat(20)}] * 4)
    assert b"ordered_rows" in next(tmp_path.glob("weights/*")).read_bytes()[:2000]
    model.a.weight.data[[0, 7]] += 1
    Publisher(tmp_path, model).publish()
    assert last_change(tmp_path) == {"a": 2}


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_wrapped_model_is_published_under_its_own_names(tmp_path, model, wrap):
    publisher, follower = Publisher(tmp_path, wrap(model)), served(build, tmp_path)
    train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert_served(tmp_path, model, publisher.publish(), follower)


def test_a_tied_head_is_published_as_its_table(tmp_path):
    def tied():
        model = nn.Sequential(build()[0], nn.Linear(16, 500, bias=False))
        model[1].weight = model[0].weight
        return model

    save_weights(model := tied(), tmp_path)
    publisher, follower = Publisher(tmp_path, model), served(tied, tmp_path)
    model[0].weight.data[3] += 1
    reaches(follower, publisher.publish())
    assert last_change(tmp_path) == {"0": 1}
    assert torch.equal(follower(IDS), model(IDS))


def test_a_module_with_two_names_is_published_once(tmp_path):
    model = nn.ModuleDict({"shared": (table := build()[0]), "encoder": nn.Sequential(table)})
    save_weights(model, tmp_path)
    table.weight.data[3] += 1
    Publisher(tmp_path, model).publish()
    assert last_change(tmp_path) == {"shared": 1}


def test_a_collection_that_the_checkpoint_lacks_is_named(tmp_path):
    save_weights(Towers(), tmp_path, paths=["users"])
    with pytest.warns(RuntimeWarning, match="lacks module 'items', so that is not published"):
        Publisher(tmp_path, Towers())


@pytest.mark.parametrize("make", [position_collection, own_dict])
def test_feature_processors_follow_the_trainer_and_a_rollback(tmp_path, make):
    batch = make_batch({key: [[1, 2, 3]] for key in KEYS}, [1.0] * 3 * len(KEYS))
    save_weights(model := feature_processed(make), tmp_path)
    follower, before = served(lambda: feature_processed(make), tmp_path), model(batch).values()
    model.load_state_dict(feature_processed(make, seed=1).state_dict())
    reaches(follower, Publisher(tmp_path, model).publish())
    compact(tmp_path)
    for server in (follower, served(lambda: feature_processed(make), tmp_path)):
        torch.testing.assert_close(server(batch).values(), model(batch).values())
    rollback(tmp_path, 0)
    reaches(follower, 2)
    torch.testing.assert_close(follower(batch).values(), before)


@pytest.mark.parametrize("data_type", ["FP32", "FP16", "INT8"])
@pytest.mark.parametrize(("layer", "message"), [(0, "row for id 2 "), (1, "'1.weight' has a NaN")])
def test_a_trainer_that_has_diverged_publishes_nothing(tmp_path, data_type, layer, message):
    save_weights(model := build(), tmp_path, data_type=data_type)
    publisher = Publisher(tmp_path, model)
    model[0].weight.data *= 2
    model[layer].weight.data[2, 2] = torch.nan
    with pytest.raises(BatchError, match=message):
        publisher.publish()
    assert versions(tmp_path)["current"] == 0
    model[layer].weight.data[2, 2] = 0
    publisher.publish()
    assert last_change(tmp_path)["0"] == 500


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Sequential(nn.Embedding(400, 16)), "400 x 16 in the model, and 500 x 16 in"),
        (lambda: nn.ModuleDict({"a": nn.Embedding(500, 16)}), "has no module '0'"),
        (lambda: build().append(nn.Linear(3, 3)), "no dense tensor '2.weight'"),
        (lambda: build().state_dict(), "torch.nn.Module"),
    ],
)
def test_another_model_is_refused(tmp_path, model, other, message):
    with pytest.raises(ModelError, match=message):
        Publisher(tmp_path, other()).publish()
    assert versions(tmp_path)["current"] == 0


def test_a_model_with_no_values_is_refused(tmp_path, model):
    with pytest.raises(WeightsError, match="meta device"):
        Publisher(tmp_path, deepcopy(model).to("meta")).publish()
    with pytest.raises(ModelError, match="the trainer's model"):
        Publisher(tmp_path, served(build, tmp_path))


def test_a_save_by_the_trainer_needs_no_choice_and_ends_its_publisher(tmp_path, model):
    publisher = Publisher(tmp_path, model)
    train(model, torch.optim.SGD(model.parameters(), 0.1))
    publisher.publish(step=5)
    assert save_weights(model, tmp_path, step=5) == 2
    with pytest.raises(WeightsError, match="make a new Publisher"):
        publisher.publish(step=6)


@pytest.fixture
def large(tmp_path, model, monkeypatch):
    """A change that is too large for its entry."""
    monkeypatch.setattr(row_files, "INLINE_BYTES", 1000)
    model[0].weight.data += 1
    Publisher(tmp_path, model).publish(step=1)
    (file,) = tmp_path.glob("rows/*")
    return file


def test_a_row_file_stays_for_as_long_as_its_version(tmp_path, model, large):
    orphan = tmp_path / "rows" / ("0" * 16)
    orphan.write_text("of a publisher that was killed")
    save_weights(build(), tmp_path, published="drop")
    assert list(tmp_path.glob("rows/*")) == [large]
    rollback(tmp_path, 1)
    assert torch.equal(served(build, tmp_path)(IDS), model(IDS))
    compact(tmp_path)
    assert not list(tmp_path.glob("rows/*"))
    assert torch.equal(served(build, tmp_path)(IDS), model(IDS))


def test_many_rows_are_carried_over_in_a_row_file(tmp_path, model, large):
    save_weights(build(), tmp_path, step=0, published="keep")
    assert len(list(tmp_path.glob("rows/*"))) == 2
    assert torch.equal(served(build, tmp_path)(IDS), model(IDS))


@pytest.mark.parametrize("harm", [lambda x: x.unlink(), lambda x: x.write_bytes(bytes(40_000))])
def test_a_row_file_that_is_lost_or_damaged_is_named(tmp_path, large, harm):
    harm(large)
    with pytest.raises(WeightsError, match=rf"rows/{large.name} is (missing|damaged)"):
        served(build, tmp_path)
    rollback(tmp_path, 0)
    assert counters(served(build, tmp_path))["version"] == 2
