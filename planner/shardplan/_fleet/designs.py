"""Designs: which machines launch, which are workers, and where the tables may be.

A design is a fleet without its counts. It depends neither on the traffic nor on the other machines
of the list, so a longer list only adds designs.
"""

from collections.abc import Iterator
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from shardplan._cost import Bools, CostModel, add_up
from shardplan._documents.fields import as_tuple
from shardplan._documents.messages import shown
from shardplan._fleet.processes import Dense, launcher_threads
from shardplan._planner import Placed
from shardplan._schema import (
    DISK,
    GPU,
    HOST,
    MOST_WORKER_RANKS,
    PROCESS_BYTES,
    WORKERS,
    FleetRequest,
    Machine,
    Pool,
    Request,
    format_bytes,
)

#: What CUDA's context takes of each GPU.
CONTEXT_BYTES = 1 << 30
# Tables are sure to fit in so many times their bytes.
_SLACK = 1.03


class Shape(NamedTuple):
    """Where tables may be, beside the launchers' memory. With workers, a disk is theirs."""

    gpu: bool
    workers: bool
    disk: bool

    def __str__(self) -> str:
        return "+".join(name for name in self._fields if getattr(self, name)) or "memory"


SHAPES = sorted((Shape(*flags) for flags in product([False, True], repeat=3)), key=sum)


class Design(NamedTuple):
    shape: Shape
    launcher: Machine
    worker: Machine | None = None
    ranks: int = 0

    def __str__(self) -> str:
        text = f"launchers on {shown(self.launcher.name)}"
        if self.worker:
            text += f" and {self.ranks} rank{'s' * (self.ranks > 1)} on {shown(self.worker.name)}"
        return text

    @property
    def holder(self) -> Machine:
        """The machine that has the rows beyond a launcher's memory."""
        return self.worker or self.launcher

    def with_more_ranks(self) -> "Design":
        """Every count up to 16 is tried, and then steps of an eighth."""
        return self._replace(ranks=self.ranks + max(self.ranks // 8, 1))

    def price(self, launchers: int, replicas: int) -> float:
        of_workers = self.worker.price * self.ranks * replicas if self.worker else 0
        return float(f"{self.launcher.price * launchers + of_workers:.12g}")


class Designs:
    """A request's designs, and their topologies.

    A process holds two checkpoints while it switches, so its shards get half of its room. Between
    switches, the other half is the page cache of its disk.
    """

    def __init__(self, request: FleetRequest) -> None:
        self.request = request
        #: The model's tables, with any figures.
        self.cost = cost = CostModel(request.on_every_group())
        tables = np.arange(len(cost.tables))
        self.weight_bytes = int(
            cost.weight_bytes(tables, cost.rows, cost.dim, 1 + 0 * tables).sum()
        )
        #: The ids and the outputs of one request.
        self._request_bytes = int(cost.buffer_bytes(tables, cost.dim, cost.batch_size).sum())

    def of(self, shape: Shape) -> Iterator[Design | str]:
        """Each one with the fewest ranks that could hold the model, or why there is none."""
        # The roomiest come first, since the first cause is the one to report.
        machines = sorted(
            self.request.machines, key=lambda m: (-m.disk * shape.disk, -m.memory, m.name)
        )
        if not (launchers := [each for each in machines if each.gpus or not shape.gpu]):
            yield "no machine has GPUs"
        for launcher, worker in product(launchers, machines if shape.workers else [None]):
            if shape.disk and not (worker or launcher).disk:
                yield f"no machine {'with GPUs ' * (shape.gpu and not worker)}has a disk"
            else:
                yield self._smallest(Design(shape, launcher, worker))

    def _smallest(self, design: Design) -> Design | str:
        shape, launcher, worker, _ = design
        name, size = shown(launcher.name), format_bytes(self.weight_bytes)
        if self._host_room(design) <= 0 or (shape.gpu and self._gpu_room(launcher) <= 0):
            needed = format_bytes(self._own_bytes(launcher, self._threads(design)))
            return f"{name} has no room beside its reserve, its process and its requests, {needed}"
        beyond = self.weight_bytes - self.near_bytes(design)
        if worker is None:
            room = self.near_bytes(design) + launcher.disk // 2 * shape.disk
            if self.weight_bytes > room:
                return (
                    f"{name} has no room for the tables twice, as a switch needs: they take {size}"
                )
            fits = shape.disk and self._fits_launcher(design)
            return f"{name} needs no disk, since the tables fit in its memory" if fits else design
        in_memory = self._room(worker, worker.cores)
        if shape.disk and beyond <= in_memory:
            return f"{shown(worker.name)} needs no disk, since the tables fit in its memory"
        if (
            in_memory <= 0
            or (ranks := max(ceil(beyond / self._worker_room(design)), 1)) > MOST_WORKER_RANKS
        ):
            return f"the tables take {size}, too much for any number of {shown(worker.name)}"
        return design._replace(ranks=ranks)

    def near_bytes(self, design: Design) -> int:
        """The room for shards in a launcher's memory and on its GPUs. A launcher that could hold
        the model holds none of it beside workers, or the planner would leave those empty."""
        return 0 if design.worker and self._fits_launcher(design) else self._launcher_room(design)

    def is_tight(self, design: Design) -> bool:
        """Whether the tables may not fit, with their buffers and what cutting them wastes."""
        room = design.ranks * (self._worker_room(design) - self._request_bytes)
        needed = _SLACK * self.weight_bytes + 3 * self._request_bytes
        return room > 0 and needed > room + self.near_bytes(design)

    def page_cache(self, design: Design) -> int:
        """Of each disk."""
        worker = design.worker
        return 2 * self._room(worker, worker.cores) if worker else self._host_room(design)

    def dense(self, design: Design) -> Dense:
        traffic, gpus = self.request.traffic, design.launcher.gpus
        python_us = 1e3 * traffic.python_ms
        if design.shape.gpu and gpus and gpus.dense_ms is not None:
            return Dense(python_us, python_us, 1e3 * gpus.dense_ms)
        return Dense(1e3 * traffic.dense_ms, python_us)

    def request_for(self, design: Design) -> Request:
        """Raises `InvalidRequestError` if the model or a constraint needs a group that it lacks."""
        shape, launcher, worker, ranks = design
        groups = [_cpu_group(HOST, launcher, launcher.memory, self._host_room(design))]
        changes: dict[str, Any] = {}
        if shape.gpu and (gpus := launcher.gpus):
            figures = {"hardware": gpus.hardware, "world_size": gpus.count, "memory": gpus.memory}
            reserve = f"{gpus.memory - self._gpu_room(launcher)}B"
            groups.insert(0, {"name": GPU, "compute_device": "cuda", "reserve": reserve} | figures)
            if gpus.dense_ms is None:
                on_host = {"output_device": {"device_group": HOST}}
                modules = [
                    m if m.given("output_device") else m.model_copy(update=on_host)
                    for m in self.request.model.modules
                ]
                changes["model"] = {"modules": modules}
        far, holder = {}, design.holder
        if shape.disk:
            far = _cpu_group(DISK, holder, holder.disk, holder.disk // 2)
            far |= {"storage": "disk", "page_cache": f"{self.page_cache(design)}B"}
        if worker:
            far = far or _cpu_group(WORKERS, worker, worker.memory, self._worker_room(design))
            far |= {"name": WORKERS, "remote": True, "world_size": ranks, "local_world_size": 1}
        groups += [far] if far else []
        return self.request.on(groups, constraints=self._constraints(design, groups), **changes)

    def pools(
        self, design: Design, placed: Placed, launchers: int, replicas: int
    ) -> tuple[Pool, ...]:
        ranks, totals = placed.cost.ranks, add_up(placed.cost, placed.splits)
        held = 2 * (totals.weight_bytes + totals.buffer_bytes)

        def pool(machine: Machine, at_once: int, own: Bools, **fields: Any) -> Pool:
            on_disk = int(held.max(where=own & ranks.on_disk, initial=0))
            memory = self._own_bytes(machine, at_once) + int(held.max(where=own, initial=0))
            # A disk's page cache counts as its container's memory.
            memory = machine.memory if on_disk else memory
            return Pool(machine=machine.name, memory_bytes=memory, disk_bytes=on_disk, **fields)

        threads = self._threads(design)
        fields = {"role": "launcher", "count": launchers, "threads": threads}
        first = pool(design.launcher, threads, ranks.in_launcher, **fields)
        if not (worker := design.worker):
            return (first,)
        remote = np.array([group.remote for group in ranks.groups])[ranks.group]
        fields = {"role": "worker", "count": design.ranks * replicas, "replicas": replicas}
        return first, pool(worker, worker.cores, remote, device_group=WORKERS, **fields)

    def _constraints(self, design: Design, groups: list[dict[str, Any]]) -> dict[str, Any]:
        """A constraint keeps those of its groups that the design has, if it has any."""
        names, kept = {group["name"] for group in groups}, {}
        for key, constraint in self.request.constraints.items():
            present = sorted(names.intersection(as_tuple(constraint.device_group or ())))
            kept[key] = constraint.model_dump(exclude_none=True)
            kept[key] |= {"device_group": present} if present else {}
        if design.worker and self._fits_launcher(design):
            kept["*"] = {"device_group": WORKERS} | kept.get("*", {})
        return kept

    def _fits_launcher(self, design: Design) -> bool:
        return _SLACK * self.weight_bytes + 3 * self._request_bytes <= self._launcher_room(design)

    def _launcher_room(self, design: Design) -> int:
        gpus = design.launcher.gpus
        on_gpus = gpus.count * self._gpu_room(design.launcher) if gpus and design.shape.gpu else 0
        return self._host_room(design) + on_gpus

    def _host_room(self, design: Design) -> int:
        return self._room(design.launcher, self._threads(design))

    def _gpu_room(self, machine: Machine) -> int:
        assert machine.gpus
        return (machine.gpus.memory - machine.gpus.reserve - CONTEXT_BYTES) // 2

    def _worker_room(self, design: Design) -> int:
        worker = design.holder
        return worker.disk // 2 if design.shape.disk else self._room(worker, worker.cores)

    def _threads(self, design: Design) -> int:
        return launcher_threads(design.launcher.cores, any(design.shape))

    def _room(self, machine: Machine, threads: int) -> int:
        return (machine.memory - self._own_bytes(machine, threads)) // 2

    def _own_bytes(self, machine: Machine, threads: int) -> int:
        return machine.reserve + PROCESS_BYTES + threads * self._request_bytes


def _cpu_group(name: str, machine: Machine, memory: int, room: int) -> dict[str, Any]:
    sizes = {"memory": f"{memory}B", "reserve": f"{memory - room}B"}
    own = {"name": name, "cores": machine.cores, "hardware": machine.hardware}
    return own | {"compute_device": "cpu"} | sizes
