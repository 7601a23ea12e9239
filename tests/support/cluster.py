"""Workers and launchers as real processes on loopback."""

import ctypes
import os
import pickle
import socket
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from torch.multiprocessing import start_processes

from shardplan import ShardplanError
from shardplan_api._cli import main
from shardplan_torch import counters, save_weights, shard, workers
from shardplan_torch._fused.lookup_loops import lookup_loop
from shardplan_torch._layout import lay_out
from tests.support.processes import FORKS, Child, take_over, wait_for

# For the benchmarks. The tests start their fork server in conftest.py.
FORKS.set_forkserver_preload(["tests.support.preloaded"])
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}
_HTTP = build_opener(ProxyHandler({}))
# Long enough for a machine that is very busy. Tests of the timeout give their own.
PATIENT = {"timeout": 60, "connect_timeout": 300}


def topology(world_size=3, compute_device="cpu"):
    """Two local ranks in "host", and the remote group "farm"."""
    farm = {"name": "farm", "compute_device": compute_device, "world_size": world_size}
    return {
        "device_groups": [
            {"name": "host", "compute_device": "cpu", "world_size": 2, "memory": "8GiB"},
            {**farm, "memory": "8GiB", "remote": True},
        ]
    }


def farm(*ranks):
    return [("farm", rank) for rank in ranks]


def states(model):
    return [status.state for status in workers(model).status()]


def wait_until(model, *expected):
    wait_for(lambda: states(model) == list(expected))


def replicas(model, count):
    wait_for(lambda: counters(model)["replicas_up"] == count)


def health(worker):
    """The status and the text of a listening worker's /healthz, or 0 before it has one."""
    try:
        with _HTTP.open(f"{worker.url}/healthz") as reply:
            return reply.status, reply.read().decode()
    except HTTPError as reply:
        return reply.code, reply.read().decode()
    except OSError:
        return 0, ""


def metric(worker, name):
    with _HTTP.open(f"{worker.url}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def in_processes(count, function, *arguments, **variables):
    """Runs `function(number, *arguments)` in so many new processes at once, and raises if one does.

    They get this process's environment and `variables`, but only after the runtime's imports.
    """
    given = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables, function, arguments
    start_processes(_run_numbered, given, count, start_method="forkserver")


def in_a_process(function, *arguments, **variables):
    in_processes(1, _without_number, function, *arguments, **variables)


class Launcher(Child):
    """A launcher in another process. `call(function, ...)` gives its `function(model, ...)`."""

    def __init__(self, log, namespace, *arguments):
        self._pipe, theirs = FORKS.Pipe()
        super().__init__(log, _run_in, namespace, _launch, theirs, pickle.dumps(arguments))
        theirs.close()

    def call(self, function, *arguments):
        self._pipe.send_bytes(pickle.dumps((function, arguments)))
        result = pickle.loads(self._pipe.recv_bytes())
        if isinstance(result, ShardplanError):
            raise result
        return result

    def finish(self):
        self._pipe.close()
        return self.exit_status()


class Cluster:
    """A plan and its checkpoint in `folder`, and all that is started for them.

    `build()` gives a new copy of the model. As a context manager, it ends what it started.
    """

    def __init__(self, folder, build, plan, rendezvous=None):
        self.folder, self.build, self.plan = Path(folder), build, plan
        self.plan_file, self.weights = self.folder / "plan.json", self.folder / "weights"
        if not self.weights.exists():
            save_weights(build(), self.weights)
        plan.save(self.plan_file)
        _compile_for_workers(plan)
        self._reservations = []
        self.rendezvous = rendezvous or self.free_address()
        self.workers = {}
        self._children, self._launched = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for served in self._launched:
            served.close()
        for child in self._children:
            child.kill()
        for reservation in self._reservations:
            reservation.close()

    def free_address(self, host="127.0.0.1", port=0):
        """Bound and not listening, it keeps the port from everyone but our own processes."""
        self._reservations.append(reservation := socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, port))
        return "{}:{}".format(*reservation.getsockname())

    def arguments(self, **changes):
        options = {"weights": self.weights, "rendezvous": self.rendezvous} | changes
        plan_file = options.pop("plan_file", self.plan_file)
        return [
            "worker",
            str(plan_file),
            *(f"--{k}={v}" for k, v in options.items() if v is not None),
        ]

    def start(self, rank, *flags, namespace=None, command=main, **changes):
        arguments = [*self.arguments(rank=rank, **changes), *flags]
        self.workers[rank] = self.run(command, arguments, namespace=namespace)
        return self.workers[rank]

    def run(self, function, *arguments, namespace=None):
        self._children.append(Child(self._new_log(), _run_in, namespace, function, *arguments))
        return self._children[-1]

    def listen(self, rank, *flags, at=None, **changes):
        """A listening worker, with its `address` and the `url` of its metrics port."""
        at = at or self.free_address()
        metrics = self.free_address("127.0.0.1" if "[" in at else at.partition(":")[0])
        changes |= {"rendezvous": None, "listen": at, "metrics-port": metrics.partition(":")[2]}
        worker = self.start(rank, *flags, **changes)
        worker.address, worker.url = at, f"http://{metrics}"
        return worker

    def connect(self, workers, **options):
        return self.shard(**self.connecting(workers), **options)

    def connecting(self, workers):
        return {"rendezvous": None, "connect": [worker.address for worker in workers]}

    def start_all(self, *flags):
        for rank in self.plan.ranks:
            if rank.device_group == "farm" and rank.weight_bytes:
                self.start(rank.rank, *flags)
        return self

    def restart(self, rank):
        self.workers[rank].kill()
        return self.start(rank)

    def shard(self, model=None, plan=None, **options):
        model = self.build() if model is None else model
        model = shard(model, plan or self.plan, **self.options(**options))
        self._launched.append(workers(model))
        return model

    def launcher(self, namespace=None, **options):
        arguments = self.build, self.plan, self.options(**options)
        self._children.append(Launcher(self._new_log(), namespace, *arguments))
        return self._children[-1]

    def options(self, **options):
        return {"weights": self.weights, "rendezvous": self.rendezvous, **PATIENT, **options}

    def _new_log(self):
        return self.folder / f"process-{len(self._children)}.log"


def _compile_for_workers(plan):
    """Fills Numba's cache, or all workers would compile the same loops at the same time."""
    for place, layout in lay_out(plan).items():
        group = plan.request.topology.group(place.device_group)
        for kernel in layout.kernels if group.remote and group.compute_device == "cpu" else ():
            form = kernel.module.pooled, kernel.module.is_weighted, layout.on_disk, False
            for stack in kernel.slots:
                lookup_loop(stack.data_type, *form)


def _run_numbered(number, environment, function, arguments):
    take_over(environment)
    function(number, *arguments)


def _without_number(_, function, *arguments):
    function(*arguments)


def _run_in(namespace, function, *arguments):
    if namespace is not None:
        entrance = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(entrance, 0) == 0
    function(*arguments)


def _launch(pipe, arguments):
    build, plan, options = pickle.loads(arguments)
    model = shard(build(), plan, **options)
    while True:
        try:
            function, arguments = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            result = function(model, *arguments)
        except ShardplanError as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))
