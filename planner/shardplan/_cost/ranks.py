"""A topology's ranks, numbered through all groups, and the links that each one uses."""

from dataclasses import dataclass

import numpy as np

from shardplan._schema import MAX_COUNT, DeviceGroup, Link, RankId, Request

_NO_LINK = Link(latency_us=0.0, gb_per_s=1e9)
_LAUNCHER_HOST = "", 0


@dataclass(frozen=True)
class CostSite:
    """A set of ranks on which any shard costs the same: they have one group and the same links."""

    group: int
    #: From the launcher's memory, where a batch's ids are checked and routed.
    ids_link: Link
    #: To each module's output device.
    links: tuple[Link, ...]
    #: Whether they are cpu ranks in the launcher's own process, and so share its cores.
    in_launcher: bool


class Ranks:
    """All ranks of a topology, numbered from 0 through its groups. Arrays are by that number."""

    def __init__(self, request: Request) -> None:
        self.groups = request.topology.device_groups
        sizes = [group.world_size for group in self.groups]
        self.count = sum(sizes)
        self.group = np.repeat(np.arange(len(sizes)), sizes)
        self.local = np.concatenate([np.arange(size) for size in sizes])
        self.capacity = np.array([c for g in self.groups for c in g.capacities()], dtype=np.int64)
        self.on_disk = np.array([group.on_disk for group in self.groups])[self.group]
        self.remote = np.array([group.remote for group in self.groups])[self.group]
        #: The speed that each further core of the launcher adds.
        self.thread_gain = min(
            (g.hardware.thread_gain for g in self.groups if g.host_cores), default=0
        )
        #: The most rows of a table, and elements of a call's output, that its kernels take.
        self.max_count = np.array([MAX_COUNT[g.compute_device] for g in self.groups])[self.group]
        self.ids = [RankId(g.name, rank) for g in self.groups for rank in range(g.world_size)]
        self.number: dict[tuple[str, int], int] = {key: rank for rank, key in enumerate(self.ids)}
        devices = [module.output_device for module in request.model.modules]
        #: [module]: the rank that its output is gathered on.
        self.output_ranks = [self.number[d.device_group, d.rank] for d in devices if d is not None]
        self.sites: list[CostSite] = []
        self.site = np.zeros(self.count, dtype=np.int64)
        self._find_sites()
        self.in_launcher = np.array([site.in_launcher for site in self.sites])[self.site]
        #: The rank on whose clock each one's time runs. The launcher's cpu ranks all use that of
        #: the first of them, since their times add up. Every other rank has its own.
        self.clock = np.where(self.in_launcher, self.in_launcher.argmax(), np.arange(self.count))

    def group_of(self, rank: int) -> DeviceGroup:
        return self.groups[int(self.group[rank])]

    def label(self, rank: int) -> str:
        name, local = self.ids[rank]
        return f"rank {local} of {name!r}"

    def _find_sites(self) -> None:
        output_ranks = list(dict.fromkeys(self.output_ranks))
        known: dict[tuple[object, ...], int] = {}
        for rank in range(self.count):
            fields = [self._link_field(rank, output_rank) for output_rank in output_ranks]
            group = self.group_of(rank)
            with_launcher = self._host(rank) == _LAUNCHER_HOST
            key = (group.name, with_launcher, *fields)
            if key not in known:
                known[key] = len(self.sites)
                links = {
                    h: self._link(rank, h, k) for h, k in zip(output_ranks, fields, strict=True)
                }
                out = tuple(links[output_rank] for output_rank in self.output_ranks)
                ids_link = _ids_link(group, with_launcher)
                in_launcher = with_launcher and group.compute_device == "cpu"
                self.sites.append(CostSite(int(self.group[rank]), ids_link, out, in_launcher))
            self.site[rank] = known[key]

    def _host(self, rank: int) -> tuple[str, int]:
        """A key for a rank's host. A cpu rank that is not remote runs in the launcher, whatever
        `local_world_size` says."""
        group = self.group_of(rank)
        own = group.compute_device == "cpu" and not group.remote
        return _LAUNCHER_HOST if own else group.host(self.ids[rank][1])

    def _link_field(self, rank: int, output_rank: int) -> str:
        """The field of `Hardware` that has the link between two ranks. Empty if they are one."""
        group, other = self.group_of(rank), self.group_of(output_rank)
        if group.remote or self._host(rank) != self._host(output_rank):
            return "network_link"
        if rank == output_rank:
            return ""
        return "peer_link" if group.compute_device == other.compute_device else "host_link"

    def _link(self, rank: int, output_rank: int, field: str) -> Link:
        """The link between a rank and an output device. A link is as slow as its slower end.
        Between hosts, a GPU's host link is crossed too."""
        if not field:
            return _NO_LINK
        groups = self.group_of(rank), self.group_of(output_rank)
        ends: list[Link] = [getattr(group.hardware, field) for group in groups]
        hops = [
            group.hardware.host_link
            for group in groups
            if field == "network_link" and group.compute_device == "cuda"
        ]
        hops += _software(groups[0])
        return Link(
            latency_us=max(end.latency_us for end in ends) + sum(hop.latency_us for hop in hops),
            gb_per_s=min(link.gb_per_s for link in ends + hops),
        )


def _ids_link(group: DeviceGroup, with_launcher: bool) -> Link:
    hops = [] if with_launcher else [group.hardware.network_link]
    hops += [group.hardware.host_link] if group.compute_device == "cuda" else []
    hops += _software(group)
    return Link(
        latency_us=sum(hop.latency_us for hop in hops),
        gb_per_s=min(link.gb_per_s for link in (*hops, _NO_LINK)),
    )


def _software(group: DeviceGroup) -> list[Link]:
    """What gRPC and TLS allow a worker, however fast the network is."""
    return [Link(latency_us=0.0, gb_per_s=group.hardware.message_gb_per_s)] if group.remote else []
