"""What a design needs at least, worked out without planning it, so that few designs are planned.

Rows go wherever they cost least, as if tables could be cut anywhere for nothing. Each time here
must be at most that of `processes.py`, for any placement.
"""

from functools import cache

import numpy as np

from shardplan._cost import CostModel, Floats, page_misses
from shardplan._fleet.designs import Design, Designs
from shardplan._fleet.processes import WAKE_US, gil, spread_of
from shardplan._fleet.queues import Process, Resource, Serving
from shardplan._schema import DISK, HOST, WORKERS, Hardware


class Bounds:
    """Arrays are by segment: a run of a table's rows that is read evenly."""

    def __init__(self, designs: Designs) -> None:
        self._designs, cost = designs, designs.cost
        table, share = cost.segments.table, cost.segments.share
        self._row_bytes = (cost.dim * cost.bits / 8 + cost.scale_bias)[table]
        self._bytes, self._spread = cost.segments.rows * self._row_bytes, spread_of(cost)
        self._ids, bags = cost.ids[table] * share, (cost.batch_size * cost.features)[table] * share
        outputs = np.where(cost.pooled[table], bags, self._ids)
        answers = outputs * (cost.dim * cost.output_bytes * cost.gathered)[table]
        self._sent_bytes = np.minimum(self._ids * self._row_bytes, answers)
        self._merged_bytes, self._all_bags = answers * cost.pooled[table], float(bags.sum())
        self._lookup_us, self._cold_pages = cache(self._find_lookup_us), cache(self._find_pages)

    def least(self, design: Design, or_more: bool = False) -> Serving:
        """A launcher and a worker that are no slower than the design's. With `or_more`, that also
        holds for any more ranks."""
        shape, launcher, worker, ranks = design
        dense, room = self._designs.dense(design), self._designs.near_bytes(design)
        output = launcher.gpus.hardware if launcher.gpus and dense.gpu_us else launcher.hardware
        python_us, part = output.call_us, (not or_more) / max(ranks, 1)
        disk_us = self._disk_us(design) * part if part else 0.0
        near_us = self._lookup_us(launcher.hardware) * (not shape.gpu)
        far_us = np.zeros_like(near_us)
        if worker:
            figures = worker.hardware
            python_us += ranks * (figures.start_us + figures.message_us)
            far_ns = self._sent_bytes / min(figures.message_gb_per_s, figures.network_link.gb_per_s)
            far_us = (
                far_ns + self._ids * output.send_ns + self._merged_bytes / output.merge_gb_per_s
            ) / 1e3
        elif not shape.disk:
            far_us = near_us
        sending_us = self._beyond(far_us, room) * bool(worker)
        cores_us = self._either(near_us, far_us, room)
        lookup_us = self._either(near_us / launcher.cores, far_us, room) - sending_us
        in_launcher = _process(
            lookup_us if worker else disk_us,
            gil("", launcher.cores, dense.python_us + python_us),
            Resource("", launcher.cores, dense.cores_us + python_us, cores_us),
            Resource("", 1, dense.gpu_us, sending_us * bool(dense.gpu_us)),
            Resource("", 1, 0, disk_us * (not worker)),
        )
        in_worker = (
            None
            if worker is None
            else _process(
                worker.hardware.worker_us + disk_us,
                gil("", worker.cores, worker.hardware.worker_us),
                Resource("", worker.cores, worker.hardware.worker_us, sending_us * part),
                Resource("", 1, 0, disk_us),
            )
        )
        gather_us = python_us + self._all_bags * output.check_ns / 1e3 + sending_us
        fixed_us = WAKE_US + dense.cores_us + dense.gpu_us
        return Serving(in_launcher, in_worker, ranks, fixed_us, gather_us, self._spread)

    def gains_by_ranks(self, design: Design) -> bool:
        """Whether one more rank would save a request more time than its messages take."""
        worker = design.holder
        figures, room = worker.hardware, self._designs.near_bytes(design)
        work_us = self._beyond(self._lookup_us(figures), room)
        work_us /= 1 + (worker.cores - 1) * figures.thread_gain
        saved_us = (work_us + self._disk_us(design)) / design.ranks / (design.ranks + 1)
        return saved_us > figures.start_us + figures.message_us

    def _disk_us(self, design: Design) -> float:
        """Of all its disks together."""
        disk = design.holder.hardware.disk
        if not (design.shape.disk and disk):
            return 0.0
        cache_bytes = self._designs.page_cache(design) * max(design.ranks, 1)
        pages = self._cold_pages(WORKERS if design.worker else DISK, cache_bytes)
        return self._beyond(pages, self._designs.near_bytes(design)) * disk.page_us

    def _find_lookup_us(self, figures: Hardware) -> Floats:
        """On one core of a launcher."""
        cost = CostModel(self._designs.request.on_every_group(figures))
        return cost.segment_us(cost.ranks.site[cost.ranks.number[HOST, 0]])

    def _find_pages(self, group: str, cache_bytes: int) -> Floats:
        cost = self._designs.cost
        allowed = [group in (rule.device_group or [group]) for rule in cost.request.rules()]
        served = self._ids * np.array(allowed)[cost.segments.table]
        cold = page_misses(served, cost.segments.rows, self._row_bytes, cache_bytes)
        return np.asarray(served * cold)

    def _either(self, near: Floats, far: Floats, room: float) -> float:
        """The least cost of all rows, if those in the room cost `near` and the others `far`."""
        return float(np.minimum(near, far).sum()) + self._beyond(np.maximum(far - near, 0), room)

    def _beyond(self, costs: Floats, room: float) -> float:
        """The costs of the rows that are left, once those that cost most a byte fill the room."""
        order = np.argsort(-costs / self._bytes)
        filled, saved = (np.r_[0, each[order].cumsum()] for each in (self._bytes, costs))
        return float(saved[-1] - np.interp(room, filled, saved))


def _process(lookup_us: float, *resources: Resource) -> Process:
    return Process(resources, lookup_us, on_cores_us=0, one_core_us=0, cores=1, thread_gain=0)
