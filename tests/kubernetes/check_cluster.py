"""The manifests on a real control plane. `make test-kubernetes` runs this."""

import pytest

from tests.kubernetes.control_plane import ControlPlane, Namespace
from tests.kubernetes.manifests import (
    ODD_NAMES,
    SHAPES,
    Manifests,
    fleet_of,
    largest_fleet,
    names_of,
    role_of,
    text_of,
    wordy_fleet,
)
from tests.support.processes import wait_for

BUCKET = {"weights": "s3://models/ranker", "secret": "keys", "service_account": "default"}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        running.start()
        yield running


@pytest.fixture
def space(plane):
    return Namespace(plane)


def machines_of(fleet):
    return sum(pool.count for pool in fleet.pools)


def deploy(space, fleet, **options):
    """Its pods may go only to nodes that have this namespace's name as a label."""
    text = text_of(fleet, **{"namespace": space.name, "node_label": space.name} | BUCKET | options)
    assert space.apply(text, "--server-side") == ""
    return text


def add_nodes(space, count):
    room = {"cpu": "100", "memory": "1Ti", "pods": "100"}
    for name in (f"{space.name}-{number}" for number in range(count)):
        metadata = {"name": name, "labels": {space.name: "m", "kubernetes.io/hostname": name}}
        space.create({"kind": "Node", "metadata": metadata, "status": {"allocatable": room}})


def serving(space, fleet, **options):
    deploy(space, fleet, **options)
    space.mark_ready(pods := space.pods(machines_of(fleet)))
    return pods


@pytest.mark.parametrize("options", [BUCKET, {}], ids=["bucket", "claim"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_kind_of_fleet_is_accepted_with_no_warning(space, shape, options):
    assert (
        space.apply(text_of(fleet_of(shape), **options), "--server-side", "--dry-run=server") == ""
    )


@pytest.mark.parametrize("how", [["--server-side"], []], ids=["server-side", "client-side"])
@pytest.mark.parametrize("fleet", [largest_fleet, wordy_fleet])
def test_a_large_plan_is_accepted(space, fleet, how):
    assert space.apply(text_of(fleet(), node_label=space.name), *how) == ""


def test_every_pod_is_admitted_under_the_longest_name(space):
    deploy(space, fleet := fleet_of("workers"), name="a" * 40)
    assert len(space.pods(machines_of(fleet))) == machines_of(fleet)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_machines_name_is_stored_as_it_is(space, name):
    deploy(space, fleet_of("memory", machine=name), node_label=None)
    (deployment,) = space.list("deployments")
    assert deployment["spec"]["template"]["metadata"]["annotations"]["shardplan/machine"] == name


@pytest.mark.parametrize(
    ("right", "wrong", "refusal"),
    [
        ('Gi"', 'GiB"', "quantities must match"),
        ("startupProbe", "startProbe", "startProbe"),
        ("maxSurge: 0", "maxSurge: -1", "maxSurge"),
        ("mountPath: /plan", "mountPath: /tmp", "/tmp"),
        ('"0 3 * * *"', '"0 25 * * *"', "schedule"),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "PodSecurity"),
    ],
)
def test_a_spoiled_manifest_is_refused(space, right, wrong, refusal):
    text = text_of(fleet_of("workers")).replace(right, wrong)
    assert refusal in space.apply(text, "--server-side", "--dry-run=server")


def test_the_namespace_admits_no_pod_that_may_be_root(space):
    text = text_of(fleet_of("memory")).replace("runAsNonRoot: true", "runAsNonRoot: false")
    space.apply(text, "--server-side")
    wait_for(lambda: "is forbidden: violates PodSecurity" in str(space.list("replicasets")))
    assert space.list("pods") == []


def test_the_compaction_jobs_pod_is_admitted(space):
    deploy(space, fleet := fleet_of("memory"))
    space.kubectl("create", "job", "now", "--from=cronjob/shardplan-compact")
    assert "compaction" in map(role_of, space.pods(machines_of(fleet) + 1))


def test_each_service_leads_to_its_own_pods(space):
    def behind_services():
        found = {}
        for part in space.list("endpointslices"):
            names = {each["targetRef"]["name"] for each in part["endpoints"] or ()}
            found[role_of(part)] = found.get(role_of(part), set()) | names
        return found

    expected = {"launcher": set(), "worker": set()}
    add_nodes(space, machines_of(fleet := fleet_of("workers")))
    for pod in serving(space, fleet):
        expected[role_of(pod)].add(pod["metadata"]["name"])
    wait_for(lambda: behind_services() == expected)


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_a_drain_takes_no_more_pods_than_are_spare(space, spare):
    pods = serving(space, fleet_of("workers", spare))
    wait_for(lambda: space.list("pdb")[0]["status"]["currentHealthy"] == len(pods))
    refusals = [space.evict(pod) for pod in reversed(pods)]
    assert refusals[:spare] == [""] * spare
    assert all("disruption budget" in refusal for refusal in refusals[spare:])


def test_each_pod_gets_a_machine_of_its_own(space):
    """The nodes could hold all the pods, and there is one too few."""
    count = machines_of(fleet := fleet_of("workers"))
    add_nodes(space, count - 1)
    deploy(space, fleet)

    def nodes():
        pods = space.pods(count)
        is_judged = all(pod["status"].get("conditions") for pod in pods)
        return is_judged and [pod["spec"].get("nodeName") for pod in pods]

    assert len(set(wait_for(nodes))) == count


def test_the_commands_in_the_header_leave_only_the_new_revision(space):
    old = serving(space, fleet_of("workers"))
    text = deploy(space, fleet := fleet_of("workers", table="items"))
    space.mark_ready(space.pods(len(old) + machines_of(fleet)))
    commands = [line[1:] for line in text.splitlines() if line.startswith("#   ")]
    space.plane.run("sh", "-c", "\n".join(commands))
    left = space.list("deployments,services,pdb,configmaps,networkpolicies,cronjobs")
    assert names_of(left) == names_of(Manifests(text).objects)
