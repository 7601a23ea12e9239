"""What `shardplan manifests` writes. `make test-kubernetes` gives it to a real API server."""

import json

import pytest

from shardplan import Plan
from tests.kubernetes.manifests import (
    ODD_NAMES,
    SHAPES,
    fleet_of,
    largest_fleet,
    manifests_of,
    names_of,
    selects,
    text_of,
    wordy_fleet,
)
from tests.kubernetes.pods import LocalPod, expanded

BUCKET = "s3://models/ranker"


def variables_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def size_of(quantity):
    return int(quantity[:-2]) << {"Mi": 20, "Gi": 30}[quantity[-2:]]


def plan_in_a_pod(manifests, folder):
    pod = LocalPod(manifests.templates("launcher")[0], manifests, folder, {"models": folder})
    pod.initialize()
    return Plan.load(pod.volumes["scratch"] / "plan.json")


@pytest.fixture(scope="module")
def manifests():
    return manifests_of(fleet_of("workers"))


@pytest.mark.parametrize("shape", SHAPES)
def test_there_is_a_pod_for_each_machine(shape):
    fleet = fleet_of(shape)
    for pool in fleet.pools:
        deployments = manifests_of(fleet).of("Deployment", pool.role)
        assert sum(each["spec"]["replicas"] for each in deployments) == pool.count


def test_each_rank_has_a_deployment(manifests):
    ranks = [rank.rank for rank in fleet_of("workers").plan.ranks if rank.device_group == "workers"]
    pods = (template["spec"]["containers"][0] for template in manifests.templates("worker"))
    found = [word for pod in pods for word in pod["args"] if word.startswith("--rank")]
    assert len(ranks) > 1
    assert found == [f"--rank={rank}" for rank in ranks]


def test_a_fleet_without_workers_needs_no_image_for_them():
    manifests = manifests_of(fleet_of("memory"), worker_image=None, launcher_image="mine")
    assert [x["spec"]["containers"][0]["image"] for x in manifests.templates()] == ["mine"] * 2


def test_a_launcher_without_workers_is_told_of_none():
    launcher = manifests_of(fleet_of("memory")).container("launcher")
    assert variables_of(launcher)["SHARDPLAN_WORKERS"] == ""


def test_a_launcher_is_told_its_pools_threads(manifests):
    threads = fleet_of("workers").pools[0].threads
    assert variables_of(manifests.container("launcher"))["SHARDPLAN_THREADS"] == str(threads)


def test_a_pod_asks_for_the_memory_that_sizing_found(manifests):
    for pool in fleet_of("workers").pools:
        asked = size_of(manifests.container(pool.role)["resources"]["requests"]["memory"])
        assert asked == pytest.approx(pool.memory_bytes, abs=1 << 20)


def test_a_pod_asks_for_the_disk_that_its_copy_of_a_bucket_takes():
    fleet = fleet_of("disk")
    requests = manifests_of(fleet, weights=BUCKET).container("launcher")["resources"]["requests"]
    asked = size_of(requests["ephemeral-storage"])
    assert asked == pytest.approx(fleet.pools[0].disk_bytes, abs=1 << 20)


def test_a_launcher_asks_for_the_plans_gpus():
    limits = manifests_of(fleet_of("gpu")).container("launcher")["resources"]["limits"]
    assert limits["nvidia.com/gpu"] == 2


def test_the_startup_probe_allows_for_a_load_at_20_mb_a_second():
    probe = manifests_of(fleet_of("memory")).container("launcher")["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 600 + (6 << 30) / 20e6


@pytest.mark.parametrize(("spare", "down", "more"), [(0, 0, 1), (2, 2, 0)])
def test_a_roll_stops_no_more_pods_than_are_spare(spare, down, more):
    for deployment in manifests_of(fleet_of("workers", spare)).of("Deployment"):
        roll = deployment["spec"]["strategy"]["rollingUpdate"]
        assert roll == {"maxUnavailable": down, "maxSurge": more}


def test_only_launchers_may_reach_the_workers_rows(manifests):
    (policy,) = manifests.of("NetworkPolicy")
    (rule,) = (x for x in policy["spec"]["ingress"] if {"port": 29700} in x["ports"])
    (source,) = (each["podSelector"]["matchLabels"] for each in rule["from"])
    strangers = manifests_of(fleet_of("workers"), name="other").templates()
    allowed = [pod for pod in manifests.templates() + strangers if selects(source, pod)]
    assert allowed == manifests.templates("launcher")


def test_no_container_can_write_to_its_image(manifests):
    for pod in (template["spec"] for template in manifests.templates()):
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"] is True


def test_every_pod_gets_the_buckets_secret_and_account():
    manifests = manifests_of(fleet_of("workers"), weights=BUCKET, secret="s", service_account="a")
    for pod in (template["spec"] for template in manifests.templates()):
        assert pod["serviceAccountName"] == "a"
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "s"}}]


def test_another_image_or_count_changes_the_same_objects(manifests):
    other = manifests_of(fleet_of("workers", spare=2), launcher_image="newer")
    assert names_of(other.objects) == names_of(manifests.objects)


@pytest.mark.parametrize(("table", "weights"), [("items", "models/ranker"), ("users", BUCKET)])
def test_another_plan_or_folder_starts_beside_the_first(manifests, table, weights):
    other = manifests_of(fleet_of("workers", table=table), weights=weights)
    shared = names_of(other.objects) & names_of(manifests.objects)
    assert sorted(shared) == [
        ("CronJob", "shardplan-compact"),
        ("NetworkPolicy", "shardplan"),
        ("Service", "shardplan"),
    ]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_machines_name_stays_text(name):
    launcher = manifests_of(fleet_of("memory", machine=name)).templates("launcher")[0]
    assert launcher["metadata"]["annotations"]["shardplan/machine"] == name


@pytest.mark.parametrize("name", ["y", "1e3", "0o7"])
def test_a_name_that_only_gos_parser_would_misread_is_quoted(name):
    assert f'shardplan/machine: "{name}"\n' in text_of(fleet_of("memory", machine=name))


def test_a_tables_name_stays_text(tmp_path):
    fleet = fleet_of("memory", table="".join(ODD_NAMES))
    assert plan_in_a_pod(manifests_of(fleet), tmp_path).id == fleet.plan.id


@pytest.mark.parametrize("name", ["$(HOME)", "$$(HOME)", "a b; `id`", "--keep=9", "é: #"])
def test_a_folders_name_reaches_each_process_as_it_is(name):
    manifests = manifests_of(fleet_of("workers"), weights=f"models/{name}")
    given = [
        variables_of(manifests.container("launcher"))["SHARDPLAN_WEIGHTS"],
        manifests.container("worker")["args"][1].removeprefix("--weights="),
        manifests.container("compaction")["args"][0],
    ]
    assert [expanded(text, {"HOME": "/tmp"}) for text in given] == [f"/weights/{name}"] * 3


def assert_fits(manifests):
    """`kubectl apply` keeps a copy of each object in its annotations, which may take 256 KiB."""
    assert max(len(json.dumps(each)) for each in manifests.objects) < 256 << 10


def test_the_plan_of_2002_tables_fits(tmp_path):
    fleet = largest_fleet()
    assert len(fleet.plan.placements()) == 2002
    assert_fits(manifests := manifests_of(fleet))
    assert plan_in_a_pod(manifests, tmp_path).id == fleet.plan.id


def test_a_plan_too_large_for_one_object_arrives_whole(tmp_path):
    manifests = manifests_of(wordy_fleet())
    assert len(manifests.of("ConfigMap")) > 1
    assert_fits(manifests)
    assert plan_in_a_pod(manifests, tmp_path).id == wordy_fleet().plan.id
