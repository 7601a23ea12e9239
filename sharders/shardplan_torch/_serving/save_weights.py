"""`save_weights`: a whole model as a checkpoint."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn, strided

from shardplan_torch._arguments import OnBadId, check_model, check_on_bad_id
from shardplan_torch._modules.ties import outside, ties_of, with_tables
from shardplan_torch._serving.served_model import in_turn, served_models
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.order.ranking import Ranking
from shardplan_torch._sources.source import Ties, WeightSource
from shardplan_torch._sources.step_state import find_state, steps_from
from shardplan_torch._store.as_stored import model_in, with_stored_types
from shardplan_torch._store.catalog import Published
from shardplan_torch._store.folder import Folder, path_of
from shardplan_torch._store.opening import Weights, open_weights, present_model
from shardplan_torch._store.save import Origin, SaveOptions, check_source, save_checkpoint
from shardplan_torch._torchrec.collections import outermost
from shardplan_torch._torchrec.describe import tables_of
from shardplan_torch._torchrec.plain import PLAIN
from shardplan_torch._torchrec.samples import measure
from shardplan_torch._torchrec.steps import steps_of


def save_weights(
    model: nn.Module,
    folder: Folder,
    weights: Weights | None = None,
    samples: object = None,
    *,
    data_type: str | Mapping[str, str] | None = None,
    paths: Iterable[str] | None = None,
    on_bad_id: OnBadId = "raise",
    step: int | None = None,
    published: Published | None = None,
    stage: bool = False,
) -> int:
    """Adds the model to `folder` as a checkpoint that fits any plan, and gives its version.

    It has the tables with their modules' state, and the dense layers. The model may be float,
    quantized or sharded. `weights` is as in `shard`: it is read in place of the model's own, which
    may then be on the meta device. The checkpoint becomes current in one step, or with `stage=True`
    when it is promoted. `step` is the trainer's.

    If rows were published to the folder that the source lacks, `published` must say what becomes of
    them: "keep" carries them over, and "drop" does not. If the source is the folder itself, or a
    model that follows it, they are carried over unasked.

    With `samples`, each table that gains by it has its hottest rows stored first. Without them, the
    rows stay in the source's order. `samples`, `data_type`, `paths` and `on_bad_id` are as in
    `describe`, but a float table that is given no type takes the one that it has in `folder`.
    """
    check_on_bad_id(on_bad_id)
    options, path = SaveOptions(step, published, stage).checked(), path_of(folder)
    check_model(model)
    model, hosts = with_tables(model), served_models(model) if weights is None else []

    def save() -> int:
        spec, modules, settled = tables_of(model, data_type, paths)
        ties, origin = ties_of(model, modules), None
        source: WeightSource
        if weights is None:
            source = ModuleWeights(modules, _dense_of(model, modules, ties))
            own = [x for x in hosts if modules.keys() & x.modules.keys() or len(hosts) == 1]
            if len(own) == 1 and (served := own[0].snapshot).bookmark:
                origin = Origin(served.bookmark, served.options.follows, own[0].has_own_layers())
        else:
            source = open_weights(weights, spec.modules)
        spec = with_stored_types(spec, settled, model_in(source))
        spec = with_stored_types(spec, settled, present_model(path))
        check_source(source, spec, folder)
        for module_path, module in modules.items():
            find_state(module_path, steps_of(module_path, module), source)
        orders = None
        if samples is not None:
            ranking = Ranking([table.num_embeddings for _, table in spec.tables()])
            steps = {} if weights is None else steps_from(source, modules)
            measure(spec, modules, steps, samples, on_bad_id, ranking.add)
            names = [(module.path, table.name) for module, table in spec.tables()]
            orders = dict(zip(names, ranking.orders(), strict=True))
            del ranking, steps
        return save_checkpoint(folder, spec, source, options, ties, orders, origin)

    return in_turn(hosts, "save_weights", save)


def _dense_of(model: nn.Module, modules: Mapping[str, nn.Module], ties: Ties) -> dict[str, Tensor]:
    """A collection that is left out is no dense layer, and neither is a table's own tensor."""
    collections = (module for module in outermost(model).values() if not isinstance(module, PLAIN))
    tied = {key for tie in ties if tie[0][0] is not None for module, key in tie if module is None}
    return {
        key: value
        for key, value in outside(model, [*modules.values(), *collections]).items()
        if isinstance(value, Tensor) and key not in tied and not nn.parameter.is_lazy(value)
        if value.layout == strided and not value.is_quantized
    }
