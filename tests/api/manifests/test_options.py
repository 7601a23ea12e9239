"""What `shardplan manifests` refuses, and what it warns of."""

import pytest

from tests.kubernetes.manifests import flags, fleet_of


@pytest.fixture
def manifests(run):
    def command(fleet=None, **options):
        (fleet or fleet_of("workers")).save("fleet.json")
        return run("manifests", "fleet.json", *flags(**options))

    return command


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("weights", "/data/weights", "Pods cannot see this machine's folders"),
        ("weights", "", "must be a bucket's URL"),
        ("weights", "http://models/ranker", "s3://, gs:// or az://"),
        ("weights", "s3://", "BUCKET/FOLDER"),
        ("weights", "models/../etc", "'..'"),
        ("weights", "models/a\nb", "control character"),
        ("launcher_image", "a b", "must be an image"),
        ("worker_image", "a\n", "must be an image"),
        ("worker_image", None, "the fleet has workers"),
        ("name", "1st", "from a letter"),
        ("name", "a" * 41, "at most 40"),
        ("namespace", "a'; id", "lower-case letters"),
        ("secret", "Keys", "lower-case letters"),
        ("service_account", "-", "at each end"),
        ("node_label", "a/b/c", "a label's key"),
    ],
)
def test_a_bad_option_is_refused_by_its_name(manifests, option, value, cause):
    status, printed, errors = manifests(**{option: value})
    assert (status, printed) == (2, "")
    assert f"--{option.replace('_', '-')}" in errors
    assert cause in errors


def test_a_key_in_a_url_is_refused_and_not_repeated(manifests):
    status, printed, errors = manifests(weights="s3://user:hunter2@models/ranker")
    assert status == 2
    assert "hunter2" not in printed + errors


def test_a_machine_that_no_label_can_name_is_refused_for_node_label(manifests):
    status, _, errors = manifests(fleet_of("memory", machine="a: b #c"), node_label="kind")
    assert status == 2
    assert "Rename 'a: b #c'" in errors


def test_a_plan_is_not_taken_for_a_fleet(manifests):
    status, _, errors = manifests(fleet_of("memory").plan)
    assert status == 2
    assert "is a plan, not a fleet" in errors


def test_a_fleet_with_no_spare_machine_gets_a_warning(manifests):
    assert "lets no node be drained" in manifests(fleet_of("workers", 0))[2]


@pytest.mark.parametrize(("weights", "warns"), [("models", True), ("s3://models/ranker", False)])
def test_rows_on_disk_get_a_warning_only_in_a_claim(manifests, weights, warns):
    status, _, errors = manifests(fleet_of("disk"), weights=weights)
    assert (status, "read from the claim" in errors) == (0, warns)
