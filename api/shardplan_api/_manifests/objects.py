"""A revision's Kubernetes objects, and those that all revisions of a fleet share."""

from base64 import b64encode
from collections.abc import Iterator

from shardplan._schema import MOST_LAUNCHERS, Pool
from shardplan_api._manifests import pods
from shardplan_api._manifests.revision import RANK, ROLE, Data, Revision

_API_VERSIONS = {
    "ConfigMap": "v1",
    "CronJob": "batch/v1",
    "Deployment": "apps/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "Service": "v1",
}
_LAUNCHER, _WORKER = {ROLE: "launcher"}, {ROLE: "worker"}
# Launchers must have found a new worker before the next one stops. DNS is cached for this long.
_DNS_S = 30
# Beside its load, a new pod may wait for a machine and an image.
_MACHINE_S = 1200
_DAY_S = 24 * 3600


def objects_of(revision: Revision) -> Iterator[Data]:
    """In an order in which nothing starts before what it needs, or what guards it."""
    name, shared, own = revision.options.name, revision.fleet_labels, revision.labels

    def made(kind: str, name: str, labels: dict[str, str], **fields: object) -> Data:
        namespace = revision.options.namespace
        metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
        head = {"apiVersion": _API_VERSIONS[kind], "kind": kind}
        return head | {"metadata": metadata | {"labels": labels}} | fields

    def deployment(suffix: str, pool: Pool, labels: dict[str, str], pod: Data) -> Data:
        spec = _deployment(revision, pool, labels, pod)
        return made("Deployment", f"{revision.name}-{suffix}", labels, spec=spec)

    yield made("NetworkPolicy", name, shared, spec=_network_policy(shared))
    # Sizing allows for `spare` machines lost in all, so launchers and workers share one budget.
    budget = {
        "selector": {"matchLabels": own},
        "maxUnavailable": revision.fleet.request.spare,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    yield made("PodDisruptionBudget", revision.name, own, spec=budget)
    for part, content in revision.plan_parts.items():
        data = {part: b64encode(content).decode()}
        yield made("ConfigMap", part, own, immutable=True, binaryData=data)
    if workers := revision.workers:
        # A worker tells a launcher its rank, so one name does for all. It also says when it is
        # ready, and sooner than DNS would.
        headless = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": own | _WORKER,
            "ports": [_port("grpc", pods.GRPC_PORT), _port("metrics", pods.METRICS_PORT)],
        }
        yield made("Service", revision.workers_service, own | _WORKER, spec=headless)
        for rank in range(workers.count // (workers.replicas or 1)):
            labels = own | _WORKER | {RANK: str(rank)}
            pod = pods.worker_pod(revision, workers, rank)
            yield deployment(f"worker-{rank}", workers, labels, pod)
    yield deployment("launcher", revision.launchers, own | _LAUNCHER, pods.launcher_pod(revision))
    front = {"selector": shared | _LAUNCHER, "ports": [_port("http", pods.HTTP_PORT)]}
    yield made("Service", name, shared | _LAUNCHER, spec=front)
    labels = shared | {ROLE: "compaction"}
    yield made("CronJob", f"{name}-compact", labels, spec=_compaction(revision, labels))


def _deployment(revision: Revision, pool: Pool, labels: dict[str, str], pod: Data) -> Data:
    # A roll uses the spare machines, or else one more, unless workers would refuse that launcher.
    is_full = revision.workers and pool.role == "launcher" and pool.count >= MOST_LAUNCHERS
    down = revision.fleet.request.spare or (1 if is_full else 0)
    zones = {
        "labelSelector": {"matchLabels": labels},
        "topologyKey": "topology.kubernetes.io/zone",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
    }
    notes = {"shardplan/plan": revision.fleet.plan.id, "shardplan/machine": pool.machine}
    return {
        "replicas": pool.replicas or pool.count,
        "selector": {"matchLabels": labels},
        "strategy": {"rollingUpdate": {"maxUnavailable": down, "maxSurge": 0 if down else 1}},
        "minReadySeconds": _DNS_S if pool.role == "worker" else 0,
        "progressDeadlineSeconds": _MACHINE_S + pods.start_s(revision, pool),
        "template": {
            "metadata": {"labels": labels, "annotations": notes},
            "spec": pod | {"topologySpreadConstraints": [zones]},
        },
    }


def _network_policy(labels: dict[str, str]) -> Data:
    """Only the fleet's launchers reach its workers' rows. Buckets and DNS may be anywhere."""
    launchers = {"podSelector": {"matchLabels": labels | _LAUNCHER}}
    return {
        "podSelector": {"matchLabels": labels},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"ports": [{"port": pods.GRPC_PORT}], "from": [launchers]},
            {"ports": [{"port": pods.HTTP_PORT}, {"port": pods.METRICS_PORT}]},
        ],
    }


def _compaction(revision: Revision, labels: dict[str, str]) -> Data:
    job = {
        "backoffLimit": 2,
        # One that hangs would keep all later ones from starting. It reads the model and writes it.
        "activeDeadlineSeconds": max(2 * pods.start_s(revision), _DAY_S // 2),
        "template": {"metadata": {"labels": labels}, "spec": pods.compaction_pod(revision)},
    }
    return {
        "schedule": "0 3 * * *",
        "timeZone": "Etc/UTC",
        "concurrencyPolicy": "Forbid",
        "jobTemplate": {"metadata": {"labels": labels}, "spec": job},
    }


def _port(name: str, number: int) -> Data:
    return {"name": name, "port": number, "targetPort": name}
