"""A trainer on two gloo ranks, whose model has a table of every sharding type."""

import pytest
import torch
from safetensors import safe_open

from shardplan_torch import save_weights
from shardplan_torch._store.upkeep import versions
from tests.support import publishing_trainer
from tests.support.builders import weights_file
from tests.support.cluster import in_processes
from tests.support.publishing_trainer import Model, managed, served
from tests.support.step_models import mpzch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    in_processes(2, publishing_trainer.run, folder, LOCAL_WORLD_SIZE="2")
    return folder


@pytest.fixture(scope="module")
def reports(folder):
    return [torch.load(folder / f"report{rank}.pt") for rank in range(2)]


def assert_as_the_trainer(answers):
    rows = answers["trainer"][:, :-4]  # the last four come from the dense layers
    torch.testing.assert_close(answers["FP32"], answers["trainer"], rtol=0, atol=1e-4)
    torch.testing.assert_close(answers["INT8"][:, :-4], rows, rtol=0, atol=0.03)
    for kind in ("FP32", "INT8"):
        assert torch.equal(answers[kind], answers[f"{kind}, loaded anew"])


@pytest.mark.parametrize("step", range(8))
def test_a_follower_answers_as_the_trainer_does(reports, step):
    assert_as_the_trainer(reports[0]["steps"][step])


def test_training_moves_every_table_by_more_than_that_tolerance(reports):
    first, *_, last = (answers["trainer"] for answers in reports[0]["steps"])
    assert (first - last).abs()[:, :-4].view(len(first), -1, 16).amax((0, 2)).min() > 0.06


def test_every_rank_gets_the_version_of_each_change(reports):
    for report in reports:
        assert report["first versions"] == [0, 0]
        assert [answers["version"] for answers in report["steps"]] == list(range(8))


def test_a_restarted_trainer_publishes_its_difference_from_the_folder(reports):
    restarted = reports[0]["restarted"]
    assert restarted["version"] == 8
    assert torch.equal(restarted["FP32"][:, :-4], reports[0]["steps"][3]["FP32"][:, :-4])
    assert_as_the_trainer(restarted)


def test_a_bad_row_on_one_rank_stops_the_change_on_all(reports):
    assert reports[0]["NaN"].startswith(
        "BatchError: on rank 1: the new row for id 154 of table 'rows'"
    )
    assert reports[1]["NaN"].startswith("BatchError: the new row for id 154")
    assert (reports[0]["after NaN"]["version"], reports[0]["after NaN"]["lag"]) == (8, 0)


def test_the_next_change_has_what_a_failed_one_had(reports):
    assert_as_the_trainer(reports[0]["mended"])


def test_a_model_that_was_just_saved_has_nothing_to_publish(reports):
    assert reports[0]["unchanged"] == [0, 0]


def test_ranks_that_see_different_folders_are_refused(reports):
    for report in reports:
        assert "ranks see different checkpoints" in report["two folders"]


def names_in(folder):
    with safe_open(weights_file(folder), "pt") as file:
        return set(file.keys())


def test_a_sharded_model_is_saved_with_the_tensors_of_the_plain_one(folder, tmp_path):
    save_weights(Model(), tmp_path / "whole")
    save_weights(Model(), tmp_path / "part", paths=["tokens"])
    for name in ("whole", "part"):
        assert names_in(folder / name) == names_in(tmp_path / name)


def test_mpzch_admissions_of_all_ranks_are_served(folder, reports):
    model = served(lambda: torch.nn.ModuleDict({"users": managed(mpzch(0, 400))}), folder / "mpzch")
    assert reports[0]["mpzch"] == 1
    assert model.users.steps.state["user._hash_zch_identities"][[5, 205], 0].tolist() == [
        1000,
        1001,
    ]


def test_a_fully_sharded_model_is_published(reports):
    for report in reports:
        torch.testing.assert_close(*report["fsdp"])


def test_a_model_that_is_only_replicated_is_saved_and_published_once(reports):
    assert [report["replicated"] for report in reports] == [[0, 0, 1, 1]] * 2


def test_no_rank_holds_a_whole_table_or_change(folder, reports):
    assert sum(path.stat().st_size for path in folder.glob("large/rows/*")) == (256 + 8) << 20
    assert versions(folder / "large")["current"] == 1
    assert max(report["growth"] for report in reports) < 64 << 20
