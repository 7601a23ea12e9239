"""The pods of a launcher, a worker and a compaction. No command goes through a shell."""

from collections.abc import Mapping
from math import ceil

from shardplan._schema import Pool
from shardplan_api._manifests.options import CLAIM_MOUNT
from shardplan_api._manifests.revision import Data, Revision

HTTP_PORT, GRPC_PORT, METRICS_PORT = 8000, 29700, 9100

_USER = 10001  # as in the Dockerfile
_SCRATCH, _PARTS = "/tmp", "/plan"
_PLAN = f"{_SCRATCH}/plan.json"
_GPU = "nvidia.com/gpu"
_MIB, _GIB = 1 << 20, 1 << 30
# A start may take this long, and as long again as its rows take from slow storage.
_START_S, _SLOW_BYTES_PER_S = 600, 20e6
_PROBE_S = 5
# For this long a launcher that is to stop still gets requests, from proxies that have not heard.
_LEAVING_S = 10
_UNPACK = (
    "import gzip, pathlib, sys; plan, *parts = map(pathlib.Path, sys.argv[1:]); "
    "plan.write_bytes(gzip.decompress(b''.join(part.read_bytes() for part in parts)))"
)


def launcher_pod(revision: Revision) -> Data:
    """It runs its image's own command, which gets all that it needs in variables."""
    pool, options = revision.launchers, revision.options
    cores = revision.fleet.machine_of(pool).cores
    variables = {
        "SHARDPLAN_PLAN": _PLAN,
        "SHARDPLAN_WEIGHTS": options.folder.path,
        "SHARDPLAN_WORKERS": f"{revision.workers_service}:{GRPC_PORT}" if revision.workers else "",
        "SHARDPLAN_THREADS": pool.threads or cores,
        "SHARDPLAN_CORES": cores,
    }
    container: Data = _container(revision, "launcher", options.launcher_image, variables, pool) | {
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "lifecycle": {"preStop": {"sleep": {"seconds": _LEAVING_S}}},
        **_probes(revision, pool, "http"),
    }
    groups = revision.fleet.plan.request.topology.device_groups
    gpus = sum(group.world_size for group in groups if group.compute_device == "cuda")
    if not gpus:
        return _serving_pod(revision, pool, container)
    container["resources"]["limits"][_GPU] = gpus
    tolerations = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    return _serving_pod(revision, pool, container) | {"tolerations": tolerations}


def worker_pod(revision: Revision, pool: Pool, rank: int) -> Data:
    options = revision.options
    variables = {"OMP_NUM_THREADS": revision.fleet.machine_of(pool).cores}
    container: Data = _container(revision, "worker", options.worker_image, variables, pool) | {
        "command": ["shardplan", "worker"],
        "args": [
            _PLAN,
            f"--weights={_literal(options.folder.path)}",
            f"--rank={rank}",
            # The pod's own address suits a cluster of IPv4 and one of IPv6, as no wildcard does.
            f"--listen=[$(POD_IP)]:{GRPC_PORT}",
            f"--metrics-port={METRICS_PORT}",
        ],
        "ports": [
            {"name": "grpc", "containerPort": GRPC_PORT},
            {"name": "metrics", "containerPort": METRICS_PORT},
        ],
        **_probes(revision, pool, "metrics"),
    }
    address = {"fieldRef": {"fieldPath": "status.podIP"}}
    container["env"].append({"name": "POD_IP", "valueFrom": address})
    return _serving_pod(revision, pool, container)


def compaction_pod(revision: Revision) -> Data:
    options = revision.options
    image = options.worker_image or options.launcher_image
    container = _container(revision, "compact", image, {"OMP_NUM_THREADS": 1}) | {
        "command": ["shardplan", "compact"],
        "args": [_literal(options.folder.path), f"--keep={options.keep}"],
        # The fleet has asked for all of its machines' cores, so this runs on their idle time.
        "resources": {"requests": {"cpu": 0, "memory": _quantity(_GIB)}},
    }
    return _pod(revision, container) | {"restartPolicy": "Never"}


def start_s(revision: Revision, pool: Pool | None = None) -> int:
    """How long a process may take to load: a worker its shards, and any other the whole model.
    A launcher waits for its workers."""
    ranks = revision.fleet.plan.ranks
    if pool and pool.role == "worker":
        size = max(rank.weight_bytes for rank in ranks if rank.device_group == pool.device_group)
    else:
        size = sum(rank.weight_bytes for rank in ranks)
    return _START_S + ceil(size / _SLOW_BYTES_PER_S)


def _serving_pod(revision: Revision, pool: Pool, container: Data) -> Data:
    """A first container unpacks the plan, so that the main one finds an ordinary file."""
    parts = list(revision.plan_parts)
    unpack = {key: container[key] for key in ("image", "resources", "securityContext")} | {
        "command": ["python3", "-c", _UNPACK],
        "args": [_PLAN, *(f"{_PARTS}/{part}" for part in parts)],
        "volumeMounts": [_mount("scratch", _SCRATCH), _mount("plan", _PARTS)],
    }
    # A lost machine must take only one process with it, as sizing assumes.
    apart = {
        "labelSelector": {"matchLabels": revision.labels},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod: Data = _pod(revision, container) | {
        "initContainers": [{"name": "plan"} | unpack],
        "terminationGracePeriodSeconds": 60,
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
    }
    sources = [{"configMap": {"name": part}} for part in parts]
    pod["volumes"].append({"name": "plan", "projected": {"sources": sources}})
    if key := revision.options.node_label:
        pod["nodeSelector"] = {key: pool.machine}
    return pod


def _pod(revision: Revision, container: Data) -> Data:
    options = revision.options
    volumes: list[Data] = [{"name": "scratch", "emptyDir": {}}]
    if claim := options.folder.claim:
        volumes.append({"name": "weights", "persistentVolumeClaim": {"claimName": claim}})
    return {
        **({"serviceAccountName": options.service_account} if options.service_account else {}),
        "automountServiceAccountToken": False,
        # A Service named `shardplan` would otherwise set SHARDPLAN_* variables of its own.
        "enableServiceLinks": False,
        # With an `fsGroup`, the kubelet would change the owner and the mode of the folder's files.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": volumes,
    }


def _container(
    revision: Revision,
    name: str,
    image: str | None,
    own: Mapping[str, object],
    pool: Pool | None = None,
) -> Data:
    options = revision.options
    variables = {
        **own,
        "USER": "shardplan",  # torch asks for a name, and the image may have none for the number
        "HOME": _SCRATCH,
        "NUMBA_CACHE_DIR": f"{_SCRATCH}/numba",
        "SHARDPLAN_CACHE_DIR": f"{_SCRATCH}/shardplan",
    }
    mounts = [_mount("scratch", _SCRATCH)]
    if options.folder.claim:
        mounts.append(_mount("weights", CLAIM_MOUNT))  # writable, for leases
    container: Data = {"name": name, "image": image}
    if pool:
        machine = revision.fleet.machine_of(pool)
        cached = 0 if options.folder.claim else pool.disk_bytes
        requests = {"cpu": machine.cores, "memory": _quantity(pool.memory_bytes)}
        if cached:
            requests["ephemeral-storage"] = _quantity(cached)
            variables["SHARDPLAN_CACHE_SIZE"] = f"{machine.disk}B"  # by default, half of that
        # A limit on the cores would stall requests for the rest of each period that reaches it.
        limits = {"memory": _quantity(machine.memory)}
        container["resources"] = {"requests": requests, "limits": limits}
    return container | {
        "env": [{"name": key, "value": _literal(str(value))} for key, value in variables.items()],
        **({"envFrom": [{"secretRef": {"name": options.secret}}]} if options.secret else {}),
        "volumeMounts": mounts,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _probes(revision: Revision, pool: Pool, port: str) -> Data:
    def probe(path: str, failing_s: int) -> Data:
        return {
            "httpGet": {"path": path, "port": port},
            "periodSeconds": _PROBE_S,
            "timeoutSeconds": _PROBE_S,
            "failureThreshold": ceil(failing_s / _PROBE_S),
        }

    return {
        "startupProbe": probe("/healthz", start_s(revision, pool)),
        "readinessProbe": probe("/healthz", 15),
        # /healthz also fails for a fault elsewhere, where a restart would only lose the rows.
        "livenessProbe": probe("/metrics", 120),
    }


def _mount(name: str, path: str) -> Data:
    return {"name": name, "mountPath": path}


def _literal(text: str) -> str:
    """In arguments and variables, Kubernetes expands `$(NAME)`, and reads `$$` as `$`."""
    return text.replace("$", "$$")


def _quantity(size_bytes: int) -> str:
    """Whole MiB, rounded down so that a pod never asks for more than its machine has."""
    mib = max(size_bytes // _MIB, 1)
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"
