"""A deployment: one plan with one set of weights, loaded here and linked to its workers."""

import warnings
from collections.abc import Iterable, Sequence

import torch

from shardplan import InvalidRequestError, Plan
from shardplan._schema import Module, RankId, format_bytes
from shardplan_torch._fused.row_order import Orders
from shardplan_torch._fused.threads import cores
from shardplan_torch._layout import RankLayout, lay_out
from shardplan_torch._lookup.engine import Host
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.plan_engine import PlanEngine
from shardplan_torch._lookup.recent_ids import RecentIds
from shardplan_torch._ranks.follower import Follower
from shardplan_torch._ranks.loading import device_of, load_ranks
from shardplan_torch._ranks.protocol import Rank
from shardplan_torch._remote.address import own_address, parse_address
from shardplan_torch._remote.launcher.dialling import Dialling
from shardplan_torch._remote.launcher.links import Links, LinkSettings
from shardplan_torch._remote.launcher.remote_rank import RemoteRank
from shardplan_torch._remote.launcher.rendezvous import Rendezvous
from shardplan_torch._serving.options import Options
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.checkpoint import Checkpoint
from shardplan_torch._store.file_format import UNVERSIONED
from shardplan_torch._transfer import HOST

# Maps that a plan does not count are worth a warning from this size on.
_UNCOUNTED_BYTES = 16 << 20


class Deployment:
    """Making one loads the local ranks while the workers join, and ends when all have joined.

    `earlier` is the deployment that it is to replace, which goes on serving. With `same_rows`,
    `source` has the rows that `earlier` serves, so they share what they can. After an error,
    nothing of it is left open.
    """

    def __init__(
        self,
        plan: Plan,
        source: WeightSource,
        options: Options,
        errors: dict[RankId, int],
        earlier: "Deployment | None" = None,
        same_rows: bool = False,
    ) -> None:
        self.plan, self.options = plan, options
        self.recent_ids, modules = RecentIds(), plan.request.model.modules
        self.links: Links | None = None
        self.rendezvous: Rendezvous | None = None
        checkpoint = source if isinstance(source, Checkpoint) else None
        if earlier and same_rows and checkpoint is None:
            checkpoint = earlier.follower.checkpoint
        self.follower: Follower = Follower(checkpoint, {})
        try:
            if earlier and same_rows and not options.mmap:
                self.orders: dict[str, Orders] = earlier.orders
            else:
                self.orders = {m.path: source.orders(m, options.mmap) for m in modules}
            _warn_of_maps(modules, self.orders)
            local, remote = _layouts(plan)
            if remote:
                self._link(remote, source, errors, earlier, same_rows)
            cpu_threads = min(plan.request.topology.launcher_cores, torch.get_num_threads())
            self._threads = options.threads or max(1, cpu_threads)
            kept = earlier.follower.ranks.values() if earlier and same_rows else ()
            loaded = load_ranks(
                plan, local, source, options.emulate, self._threads, options.mmap, kept
            )
            self.follower = Follower(checkpoint, loaded)
            self._ranks: dict[RankId, Rank] = dict(loaded)
            if links := self.links:
                self._ranks |= {x.place: RemoteRank(x, links.ranks[x.place]) for x in remote}
                if not (earlier and links is earlier.links):
                    links.wait(options.connect_timeout_s, caught_up=True)
        except BaseException:
            self.close(but=earlier)
            raise

    def engine(
        self, spec: Module, table_order: Iterable[str], need_indices: bool, host: Host
    ) -> PlanEngine:
        return PlanEngine(
            self.plan.id,
            Outputs(spec, table_order),
            self._ranks,
            self.orders[spec.path],
            output_device(self.plan, spec, self.options.emulate),
            host,
            self.recent_ids,
            sharded=self.options.sharded,
            need_indices=need_indices,
            on_bad_id=self.options.on_bad_id,
            threads=self._threads,
        )

    def close(self, but: "Deployment | None" = None, reason: str = "it was replaced") -> None:
        """Closes what it does not share with another."""
        if self.rendezvous and not (but and but.rendezvous is self.rendezvous):
            self.rendezvous.close()
            self.rendezvous = None
        if self.links and not (but and but.links is self.links):
            self.links.close(reason)
        if not (but and but.follower.checkpoint is self.follower.checkpoint):
            self.follower.close()

    def _link(
        self,
        layouts: Sequence[RankLayout],
        source: WeightSource,
        errors: dict[RankId, int],
        earlier: "Deployment | None",
        same_rows: bool,
    ) -> None:
        options, links = self.options, earlier and earlier.links
        if earlier and not options.connect:
            self.rendezvous = earlier.rendezvous
        if (
            earlier
            and links
            and same_rows
            and options == earlier.options
            and links.serve_all(layouts)
        ):
            self.links = links
            return
        if not (options.connect or options.rendezvous):
            problem = (
                f"is needed, since {layouts[0].place} is remote: pass rendezvous='host:port' as "
                "given to `shardplan worker`, or connect=[...] for workers that listen"
            )
            raise InvalidRequestError.at("rendezvous", problem)
        if source.lineage is None:
            problem = (
                f"is needed, since {layouts[0].place} must be loaded anew, and no folder has the "
                "rows that the model serves. save_weights(model, folder) writes one"
            )
            raise InvalidRequestError.at("weights", problem)
        bind = None if options.bind is None else own_address(options.bind, "bind")
        settings = LinkSettings(options.follow, bind, options.timeout_s, errors)
        version = source.version if isinstance(source, Checkpoint) else UNVERSIONED
        self.links = Links(self.plan.id, layouts, source.lineage, version, settings)
        if options.connect:
            Dialling(self.links, options.connect, options.timeout_s)
        else:
            address = parse_address(options.rendezvous, "rendezvous")
            self.rendezvous = self.rendezvous or Rendezvous(address, bind)
            self.rendezvous.add(self.links)


def output_device(plan: Plan, spec: Module, emulate: bool) -> torch.device:
    assert spec.output_device is not None
    group = plan.request.topology.group(spec.output_device.device_group)
    return HOST if group.remote else device_of(group, spec.output_device.rank, emulate)


def warn_of_cores(plan: Plan) -> None:
    topology, held = plan.request.topology, {group.device_group for group in plan.groups}
    used = any(g.host_cores and not g.remote for g in topology.device_groups if g.name in held)
    if used and topology.launcher_cores > cores():
        warnings.warn(
            f"The plan counts on {topology.launcher_cores} cores for its local cpu groups, and "
            f"this process may use {cores()}, so large batches will take longer than predicted. "
            "Give those groups their `cores`, and plan again",
            RuntimeWarning,
            stacklevel=3,
        )


def _warn_of_maps(modules: Iterable[Module], orders: dict[str, Orders]) -> None:
    for module in modules:
        held = sum(order.size_bytes for order in orders[module.path].values())
        if held > module.state_bytes + _UNCOUNTED_BYTES:
            warnings.warn(
                f"The weights store the hot rows of module {module.path!r} first, with maps of "
                f"{format_bytes(held)}, and the plan counts {format_bytes(module.state_bytes)}. "
                "Plan again from describe(model, samples, weights=folder)",
                RuntimeWarning,
                stacklevel=1,
            )


def _layouts(plan: Plan) -> tuple[list[RankLayout], list[RankLayout]]:
    """Of the ranks that hold shards: those in this process, and those in workers."""
    remote = {group.name for group in plan.request.topology.device_groups if group.remote}
    used = [layout for layout in lay_out(plan).values() if layout.kernels]
    return (
        [layout for layout in used if layout.place.device_group not in remote],
        [layout for layout in used if layout.place.device_group in remote],
    )
