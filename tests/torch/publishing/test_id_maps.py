"""Managed collision while its trainer goes on admitting and evicting ids."""

import random

import pytest
import torch

from shardplan import BatchError, ModelError, WeightsError
from shardplan_torch import Publisher, publish_rows, save_weights
from shardplan_torch._store import log
from shardplan_torch._store.upkeep import compact, rollback, versions
from tests.support.builders import Table, float_collection, make_batch
from tests.support.publishing import reaches
from tests.support.publishing_trainer import CPU, served
from tests.support.step_models import known_ids, managed, mc_modules, mpzch

ROWS = 3000
ASKED = [*range(-5, 9000), 2**63 - 1, -(2**63)]


def build(remap=None, **options):
    policy = mc_modules.LRU_EvictionPolicy()
    remap = remap or mc_modules.MCHManagedCollisionModule(ROWS, CPU, policy, 1, **options)
    bags = float_collection([Table("user", remap.output_size())])
    remaps = mc_modules.ManagedCollisionCollection({"user": remap}, bags.embedding_bag_configs())
    return managed.ManagedCollisionEmbeddingBagCollection(
        bags, remaps, allow_in_place_embed_weight_update=True
    )


def batch(ids):
    return make_batch({"user": [[raw] for raw in ids]})


def answers(model, ids=ASKED):
    return model.eval()(batch(ids))[0].values().detach()


def train(model, ids):
    model.zero_grad()
    model.train()(batch(ids))[0].values().square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.fixture
def model(tmp_path):
    train(model := build(), range(2800))
    save_weights(model, tmp_path, step=0)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_followers_and_new_loads_answer_as_the_trainer_for_every_id(tmp_path, model, seed):
    """Small changes are searched beside the map, and large ones make it anew."""
    publisher, follower, rng = (
        Publisher(tmp_path, model),
        served(build, tmp_path),
        random.Random(seed),
    )
    for step in range(1, 16):
        train(model, rng.sample(range(9000), rng.choice([5, 5, 30, 30, 400])))
        version = publisher.publish(step=step)
        if step == 9:
            compact(tmp_path)
        if rng.random() < 0.7:
            reaches(follower, version)
            assert torch.equal(answers(follower), answers(model))
    assert torch.equal(answers(served(build, tmp_path)), answers(model))


def test_an_evicted_id_reads_the_row_of_unseen_ones(tmp_path, model):
    publisher, follower = Publisher(tmp_path, model), served(build, tmp_path)
    assert not torch.equal(*answers(follower, [5, 10**9]))
    for first in range(10_000, 13_000, 1000):
        train(model, range(first, first + 1000))
    reaches(follower, publisher.publish())
    evicted, unseen, new = answers(follower, [5, 10**9, 12_345])
    assert torch.equal(evicted, unseen)
    assert not torch.equal(new, unseen)


@pytest.mark.parametrize("count", [3, 1000])
def test_a_rollback_takes_the_map_back(tmp_path, model, count):
    follower, before = served(build, tmp_path), answers(model)
    train(model, range(5000, 5000 + count))
    reaches(follower, Publisher(tmp_path, model).publish())
    rollback(tmp_path, 0)
    reaches(follower, 2)
    assert torch.equal(answers(follower), before)


def test_a_follower_that_is_saved_has_the_map_of_its_version(tmp_path, model):
    follower = served(build, tmp_path)
    train(model, range(5000, 5010))
    reaches(follower, Publisher(tmp_path, model).publish())
    for folder in (tmp_path / "copy", tmp_path):
        save_weights(follower, folder)
        assert torch.equal(answers(served(build, folder)), answers(model))


def test_a_checkpoint_of_an_earlier_step_keeps_the_later_admissions(tmp_path, model):
    publisher = Publisher(tmp_path, model)
    for step in (1, 2, 3):
        train(model, range(3000 + 500 * step, 3500 + 500 * step))
        publisher.publish(step=step)
        if step == 1:
            torch.save(model.state_dict(), tmp_path / "nightly.pt")
    with pytest.raises(WeightsError, match=r"published values of id maps"):
        save_weights(build(), tmp_path, tmp_path / "nightly.pt", step=1)
    save_weights(build(), tmp_path, tmp_path / "nightly.pt", step=1, published="keep")
    assert torch.equal(answers(served(build, tmp_path)), answers(model))


def test_admissions_are_not_carried_over_to_another_trainers_map(tmp_path, model):
    train(model, [5000])
    Publisher(tmp_path, model).publish(step=1)
    train(other := build(), range(100, 200))
    with pytest.raises(WeightsError, match="another id map"):
        save_weights(other, tmp_path, step=0, published="keep")


def ones(*ids):
    return {"user": (list(ids), torch.ones(len(ids), 16))}


def assert_only_these_are_ones(folder, *ids, build=build, asked=ASKED):
    found = (answers(served(build, folder), asked) == 1).all(1).nonzero().flatten().tolist()
    assert [asked[place] for place in found] == list(ids)


def test_rows_are_published_by_raw_id(tmp_path, model):
    by_hand = Publisher(tmp_path)
    by_hand.publish(ones(7))
    with pytest.raises(BatchError, match=r"lacks 2 of these raw ids, such as 5000"):
        by_hand.publish(ones(8, 5000, 2**63 - 1))
    assert_only_these_are_ones(tmp_path, 7)
    train(model, [5000])
    Publisher(tmp_path, model).publish()
    by_hand.publish(ones(5000))
    assert_only_these_are_ones(tmp_path, 5000)


def test_a_trainer_that_also_gives_rows_finds_them_in_the_map_that_it_published(tmp_path, model):
    publisher = Publisher(tmp_path, model)
    publisher.publish(ones(5))
    for first in range(10_000, 13_000, 1000):
        train(model, range(first, first + 1000))
    publisher.publish()
    with pytest.raises(BatchError, match="such as 5"):
        publisher.publish(ones(5))
    publisher.publish(ones(12_345))
    assert_only_these_are_ones(tmp_path, 12_345, asked=range(13_000))


def test_a_row_never_goes_to_the_id_that_took_its_place_meanwhile(tmp_path, model, monkeypatch):
    commit = log.Log.commit

    def evict_first(*arguments):
        monkeypatch.setattr(log.Log, "commit", commit)
        for first in range(10_000, 13_000, 1000):
            train(model, range(first, first + 1000))
        Publisher(tmp_path, model).publish()
        return commit(*arguments)

    monkeypatch.setattr(log.Log, "commit", evict_first)
    with pytest.raises(BatchError, match="lacks 1 of these raw ids"):
        Publisher(tmp_path).publish(ones(5))
    assert versions(tmp_path)["current"] == 1


def test_two_trainers_at_once_never_leave_a_mix_of_their_maps(tmp_path, model, monkeypatch):
    (other := build()).load_state_dict(model.state_dict())
    train(model, range(5000, 5010))
    train(other, range(6000, 6100))
    commit = log.Log.commit

    def other_first(*arguments):
        monkeypatch.setattr(log.Log, "commit", commit)
        Publisher(tmp_path, other).publish()
        return commit(*arguments)

    monkeypatch.setattr(log.Log, "commit", other_first)
    assert Publisher(tmp_path, model).publish() == 2
    assert torch.equal(answers(served(build, tmp_path)), answers(model))


def test_publish_rows_refuses_managed_collision(tmp_path, model):
    with pytest.raises(ModelError, match=r"managed collision.*Publisher\(folder\).publish takes"):
        publish_rows(tmp_path, "user", [1], torch.ones(1, 16))


def test_hashed_ids_are_found_only_with_the_model(tmp_path):
    def hashed():
        return build(input_hash_func=lambda ids, size: ids + 1)

    train(model := hashed(), range(100))
    save_weights(model, tmp_path)
    Publisher(tmp_path, model).publish(ones(7))
    compact(tmp_path)
    with pytest.raises(ModelError, match="holds hashes"):
        Publisher(tmp_path).publish(ones(9))
    assert_only_these_are_ones(tmp_path, 7, build=hashed)


def test_mpzch_takes_admissions_and_raw_ids(tmp_path):
    def zero_collision(seed=0):
        return build(mpzch(seed, disable_fallback=True))

    save_weights(zero_collision(), tmp_path)
    follower, model = served(zero_collision, tmp_path), zero_collision(seed=1)
    reaches(follower, Publisher(tmp_path, model).publish())
    asked = torch.cat([known_ids(0), known_ids(1)]).unique().tolist()
    expected = answers(
        served(zero_collision, save_weights(model, tmp_path / "b") or tmp_path / "b"), asked
    )
    assert torch.equal(answers(follower, asked), expected)
    known = asked[int(expected.any(1).nonzero()[0])]
    Publisher(tmp_path).publish(ones(known))
    assert_only_these_are_ones(tmp_path, known, build=zero_collision, asked=asked)
    with pytest.raises(BatchError, match="such as -1"):
        Publisher(tmp_path).publish(ones(-1))
