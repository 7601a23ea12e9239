"""A snapshot: one plan with one set of weights, loaded here and linked to its workers."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from shardplan import InvalidRequestError, Plan
from shardplan._cores import cores
from shardplan._schema import Module, RankId, format_bytes
from shardplan_torch._bucket.place import BucketPath
from shardplan_torch._fused.row_order import Orders
from shardplan_torch._layout import RankLayout, lay_out
from shardplan_torch._lookup.engine import Engine
from shardplan_torch._lookup.outputs import Outputs
from shardplan_torch._lookup.recent_ids import RecentIds
from shardplan_torch._modules.host import Host
from shardplan_torch._modules.padding import check_padding
from shardplan_torch._modules.swap import ModuleForm
from shardplan_torch._ranks.loading import device_of, devices_of, load_ranks
from shardplan_torch._ranks.protocol import Rank
from shardplan_torch._remote.address import is_numeric, own_address, parse_address
from shardplan_torch._remote.launcher.links import Links, LinkSettings
from shardplan_torch._remote.launcher.remote_rank import RemoteRank
from shardplan_torch._remote.launcher.rendezvous import Rendezvous
from shardplan_torch._remote.launcher.resolving import dial_names
from shardplan_torch._remote.tls import Credentials
from shardplan_torch._replica.follower import Follower
from shardplan_torch._replica.replica import Replica, bookmark_of
from shardplan_torch._serving.dense import Checksums, DenseLayers
from shardplan_torch._serving.options import Options
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._sources.step_state import load_steps
from shardplan_torch._steps.collision import SortedRemap
from shardplan_torch._steps.steps import Steps
from shardplan_torch._store.bookmark import Bookmark
from shardplan_torch._transfer import HOST

# Maps that a plan does not count are worth a warning from this size on.
_UNCOUNTED_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True, eq=False)
class Snapshot:
    """All that a call uses. The owner replaces it between calls, after everything that can fail.

    Only the replica changes in place: its rows, and with them its version.
    """

    plan: Plan
    options: Options
    engines: Mapping[str, Engine]  # by module path
    replica: Replica
    follower: Follower | None  # None for weights that are in no folder
    links: Links | None
    rendezvous: Rendezvous | None
    recent_ids: RecentIds
    dense: Checksums  # of its version

    @property
    def bookmark(self) -> Bookmark | None:
        return self.replica.here.bookmark

    @property
    def follows_bucket(self) -> bool:
        return self.options.follows and isinstance(self.follower and self.follower.path, BucketPath)

    def close(self, reason: str, but: "Snapshot | None" = None) -> None:
        """Ends the links and the lease that it does not share with another."""
        if self.rendezvous and not (but and but.rendezvous is self.rendezvous):
            self.rendezvous.close()
        if self.links and not (but and but.links is self.links):
            self.links.close(reason)
        if self.follower and not (but and but.follower is self.follower):
            self.follower.release()


def load_snapshot(
    host: Host,
    plan: Plan,
    source: WeightSource,
    options: Options,
    forms: Mapping[str, ModuleForm],
    layers: DenseLayers,
    earlier: Snapshot | None = None,
    same_rows: bool = False,
) -> Snapshot:
    """Loads the local ranks while the workers join, and returns when all have joined.

    `earlier` goes on serving meanwhile. With `same_rows`, `source` has the rows that it serves, so
    the two share what they can. After an error, nothing new is left open.
    """
    modules, kept = plan.request.model.modules, earlier if same_rows else None
    local, remote = _layouts(plan)
    devices_of(plan, local, options.emulate)  # what cannot run is said before any weights are read
    steps = {
        m.path: kept.engines[m.path].steps if kept else _steps(m, forms[m.path], source)
        for m in modules
    }
    orders = {
        m.path: kept.engines[m.path].rows.orders
        if kept and not options.mmap
        else source.orders(m, options.mmap)
        for m in modules
    }
    _warn_of_maps(modules, orders)
    cpu_threads = min(plan.request.topology.launcher_cores, torch.get_num_threads())
    threads = options.threads or max(1, cpu_threads)
    with ExitStack() as on_error:
        links, rendezvous = None, earlier.rendezvous if earlier and not options.connect else None
        if kept and kept.links and options == kept.options and kept.links.are_for(remote):
            links = kept.links
        elif remote:
            links = _links(plan, remote, source, options, host.tally.rank_errors)
            on_error.callback(links.close, "it could not be loaded")
            if options.connect:
                dial_names(links, options.connect)
            elif rendezvous is None or rendezvous.is_closed:
                bind = None if options.bind is None else own_address(options.bind, "bind")
                rendezvous = Rendezvous(
                    parse_address(options.rendezvous, "rendezvous"), bind, links
                )
                on_error.callback(rendezvous.close)
            else:
                rendezvous.add(links)
        shared = kept.replica.ranks if kept else ()
        loaded = load_ranks(
            plan, local, source, options.emulate, threads, options.mmap, shared, orders
        )
        dense = (
            kept.dense if kept else layers.checksums_in(source.dense() if layers.tensors() else {})
        )
        bookmark = bookmark_of(source) or (kept.bookmark if kept else None)
        replica = Replica(loaded.values(), host.gate, bookmark)
        follower = Follower(replica, has_workers=bool(remote)) if bookmark else None
        ranks: dict[RankId, Rank] = dict(loaded)
        if links:
            ranks |= {x.place: RemoteRank(x, links, threads) for x in remote}
            if not (kept and links is kept.links):
                links.wait(options.connect_timeout_s)
        recent_ids = RecentIds()
        engines = {
            spec.path: Engine(
                plan.id,
                Outputs(spec, forms[spec.path].table_order),
                ranks,
                orders[spec.path],
                output_device(plan, spec, options.emulate),
                steps[spec.path],
                host.gate,
                host.tally,
                recent_ids,
                sharded=options.sharded,
                need_indices=forms[spec.path].need_indices,
                on_bad_id=options.on_bad_id,
                threads=threads,
            )
            for spec in modules
        }
        on_error.pop_all()
    return Snapshot(
        plan=plan,
        options=options,
        engines=engines,
        replica=replica,
        follower=follower,
        links=links,
        rendezvous=rendezvous if remote else None,
        recent_ids=recent_ids,
        dense=dense,
    )


def _steps(spec: Module, form: ModuleForm, source: WeightSource) -> Steps:
    """Loads a module's steps. Raises if the module would not answer as its source does with these
    weights."""
    if form.takes_rows:
        return Steps((), {})
    source.check(spec)
    check_padding(spec, form.padding_rows, source)
    rows = {table.name: table.num_embeddings for table in spec.tables}
    resized = [
        step.model_copy(update={"rows": rows[step.table]})
        if isinstance(step, SortedRemap)
        else step
        for step in form.steps
    ]
    return load_steps(spec.path, resized, source)


def _links(
    plan: Plan,
    layouts: Sequence[RankLayout],
    source: WeightSource,
    options: Options,
    errors: dict[RankId, int],
) -> Links:
    if not (options.connect or options.rendezvous):
        problem = (
            f"is needed, since {layouts[0].place} is remote: pass rendezvous='host:port' as "
            "given to `shardplan worker`, or connect=[...] for workers that listen"
        )
        raise InvalidRequestError.at("rendezvous", problem)
    if not source.is_shared:
        problem = (
            f"is needed, since {layouts[0].place} must be loaded anew, and no folder has the "
            "rows that the model serves. save_weights(model, folder) writes one"
        )
        raise InvalidRequestError.at("weights", problem)
    absence = f"no worker for it has answered at {', '.join(map(str, options.connect))}"
    if not options.connect:
        absence = (
            f"no worker has come to {options.rendezvous} with our credentials and an open port"
        )
    is_listed = bool(options.connect) and all(is_numeric(name.host) for name in options.connect)
    bookmark = bookmark_of(source)
    credentials = Credentials(options.tls, bookmark.path if bookmark else None)
    settings = LinkSettings(
        credentials, options.follows, options.timeout_s, errors, absence, is_listed
    )
    return Links(plan.id, layouts, bookmark, settings)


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
    """The layouts of the ranks that hold shards: those in this process, and those in workers."""
    remote = {group.name for group in plan.request.topology.device_groups if group.remote}
    used = [layout for layout in lay_out(plan).values() if layout.kernels]
    return (
        [layout for layout in used if layout.place.device_group not in remote],
        [layout for layout in used if layout.place.device_group in remote],
    )
