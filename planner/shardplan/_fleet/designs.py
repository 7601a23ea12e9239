"""Designs: which machines launch, which are workers, and where the tables may be.

A design is a fleet without its counts. It depends neither on the traffic nor on the other machines
of the list, so a longer list only adds designs.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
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
    ShardingType,
    format_bytes,
)

#: What CUDA's context takes of each GPU.
CONTEXT_BYTES = 1 << 30
# Tables are sure to fit in so many times their bytes.
_SLACK = 1.03


class Shape(NamedTuple):
    """What a fleet uses beside the launchers' cores and memory. With workers, a disk is theirs."""

    gpu: bool
    workers: bool
    disk: bool

    def __str__(self) -> str:
        return "+".join(name for name in self._fields if getattr(self, name)) or "memory"

    @property
    def groups(self) -> set[str]:
        """The device groups of its plans."""
        has = {GPU: self.gpu, HOST: True, DISK: self.disk > self.workers, WORKERS: self.workers}
        return {name for name in has if has[name]}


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
        sizes = cost.weight_bytes(tables, cost.rows, cost.dim, 1 + 0 * tables).tolist()
        self.weight_bytes: int = sum(sizes)
        #: The ids and the outputs of one request.
        self._request_bytes = int(cost.buffer_bytes(tables, cost.dim, cost.batch_size).sum())
        #: The bytes that a constraint, by its key, keeps in some groups.
        self._kept: Counter[tuple[str, tuple[str, ...]]] = Counter()
        whole: Counter[str | int] = Counter()
        for index, (rule, size) in enumerate(zip(cost.request.rules(), sizes, strict=True)):
            if rule.device_group:
                self._kept[rule.source("device_group"), rule.device_group] += size
            if rule.colocate or ShardingType.ROW_WISE not in (rule.sharding_types or ShardingType):
                whole[rule.colocate or index] += size
        #: The bytes of each unit that may not be cut by rows, from the largest down.
        self._whole = sorted(whole.values(), reverse=True)
        self._far_bytes = cache(self._find_far_bytes)
        self._named_ranks = cost.request.topology.group(WORKERS).world_size

    def barred(self, shape: Shape) -> str | None:
        """Why the request rules this shape out, if it does."""
        needs = [(f"constraint {shown(key)}", groups) for key, groups in self._kept]
        for module in self.request.model.modules:
            if device := module.output_device:
                needs.append((f"the output of {shown(module.path)}", (device.device_group,)))
        for what, groups in needs:
            if shape.groups.isdisjoint(groups):
                return f"{what} needs the group {' or '.join(map(shown, groups))}"
        return None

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
        if self._host_room(design) <= 0 or (shape.gpu and self._gpu_room(design) <= 0):
            needed = format_bytes(self._own_bytes(launcher, self._threads(design)))
            return f"{name} has no room beside its reserve, its process and its requests, {needed}"
        beyond = self.weight_bytes - self.near_bytes(design)
        if worker is None:
            room = self.near_bytes(design) + launcher.disk // 2 * shape.disk
            if self.weight_bytes > room:
                return f"{name} has no room for the tables, {size}, and a second checkpoint of them"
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
        if design.worker and self._fits_launcher(design):
            return 0
        return min(self._launcher_room(design), self.weight_bytes - self._far_bytes(design.shape))

    def is_tight(self, design: Design) -> bool:
        """Whether the tables may not fit, with their buffers and the gaps between them, or a
        constraint names a later rank."""
        ranks, near = design.ranks, self.near_bytes(design)
        room = ranks * (self._worker_room(design) - self._request_bytes)
        # With the largest whole units first, a gap is smaller than the first that shares a rank.
        gaps = min(near, sum(self._whole[:1])) + ranks * sum(self._whole[ranks : ranks + 1])
        needed = _SLACK * self.weight_bytes + 3 * self._request_bytes + gaps
        return room > 0 and (needed > room + near or ranks < self._named_ranks)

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
            reserve = f"{gpus.memory - self._gpu_room(design)}B"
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
        fields = {"role": "worker", "count": design.ranks * replicas, "replicas": replicas}
        return first, pool(worker, worker.cores, ranks.remote, device_group=WORKERS, **fields)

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
        needed = _SLACK * self.weight_bytes + 3 * self._request_bytes
        return needed <= self._launcher_room(design) and not self._far_bytes(design.shape)

    def _find_far_bytes(self, shape: Shape) -> int:
        """Of the tables that constraints keep out of a launcher's memory and off its GPUs."""
        near = shape.groups & {GPU, HOST}
        return sum(size for (_, groups), size in self._kept.items() if near.isdisjoint(groups))

    def _launcher_room(self, design: Design) -> int:
        gpus = design.launcher.gpus
        on_gpus = gpus.count * self._gpu_room(design) if gpus and design.shape.gpu else 0
        return self._host_room(design) + on_gpus

    def _host_room(self, design: Design) -> int:
        return self._room(design.launcher, self._threads(design))

    def _gpu_room(self, design: Design) -> int:
        """The outputs of the requests under way are where the dense layers run."""
        gpus = design.launcher.gpus
        assert gpus
        outputs = 0 if gpus.dense_ms is None else self._threads(design) * self._request_bytes
        return (gpus.memory - gpus.reserve - CONTEXT_BYTES - outputs) // 2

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
