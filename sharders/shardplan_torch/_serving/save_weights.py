"""`save_weights`: a whole model as a checkpoint."""

from collections.abc import Iterable, Mapping
from functools import partial

from torch import nn

from shardplan_torch._arguments import OnBadId, check_on_bad_id
from shardplan_torch._modules.ties import dense_of, ties_of, with_tables
from shardplan_torch._rows.quantize import Quantizer
from shardplan_torch._serving.served_model import ServedModel, in_turn, served_models
from shardplan_torch._sources.from_modules import ModuleWeights
from shardplan_torch._sources.order.ranking import Ranking
from shardplan_torch._sources.source import Key, WeightSource
from shardplan_torch._sources.step_state import find_state, steps_from
from shardplan_torch._sources.trainer.trainer import Trainer, is_spread
from shardplan_torch._sources.training.keys import is_under, unwrapped
from shardplan_torch._sources.training.source import TrainingWeights
from shardplan_torch._sources.training.tensors import SavedState
from shardplan_torch._steps.collision import OPAQUE, Remap
from shardplan_torch._store.as_stored import model_in, with_stored_types
from shardplan_torch._store.catalog import Published
from shardplan_torch._store.folder import Folder, path_of
from shardplan_torch._store.opening import Weights, open_weights, present_model
from shardplan_torch._store.save import Origin, SaveOptions, check_source, save_checkpoint
from shardplan_torch._torchrec.describe import tables_of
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
    quantizer: Quantizer | None = None,
) -> int:
    """Adds the model to `folder` as a checkpoint that fits any plan, and gives its version.

    It has the tables with their modules' state, and the dense layers. The model may be float,
    quantized, served, or a trainer's sharded one, for which every rank makes this call. `weights`
    is as in `shard`: it is read in place of the model's own, which may then be on the meta device.
    The checkpoint becomes current in one step, or with `stage=True`
    when it is promoted. `step` is the trainer's.

    If rows were published to the folder that the source lacks, `published` must say what becomes of
    them: "keep" carries them over, and "drop" does not. If the source is the folder itself, or a
    model that follows it, they are carried over unasked.

    With `samples`, each table that gains by it has its hottest rows stored first. Without them, the
    rows stay in the source's order. `samples`, `data_type`, `paths` and `on_bad_id` are as in
    `describe`, but a float table that is given no type takes the one that it has in `folder`.

    `quantizer` is "minmax", which gives TorchRec's bytes, or "refit", which fits each row's scale
    and bias to its values. The folder remembers it, for published rows and for later saves.
    """
    check_on_bad_id(on_bad_id)
    quantizer = quantizer or getattr(data_type, "quantizer", None)  # from `choose_data_types`
    options, path = SaveOptions(step, published, stage, quantizer).checked(), path_of(folder)

    def save(model: nn.Module, hosts: list[ServedModel], state: SavedState | None = None) -> int:
        spec, modules, settled = tables_of(model, data_type, paths)
        ties, origin = ties_of(model, modules), None
        source: WeightSource
        if state and weights is None:
            source = TrainingWeights(_only(state, modules, dense_of(model, modules)), spec.modules)
        elif weights is None:
            source = ModuleWeights(modules, dense_of(model, modules))
            own = [x for x in hosts if modules.keys() & x.modules.keys() or len(hosts) == 1]
            if len(own) == 1 and (served := own[0].snapshot).bookmark:
                origin = Origin(served.bookmark, served.options.follows, own[0].has_own_layers())
        else:
            source = open_weights(weights, spec.modules)
        spec = with_stored_types(spec, settled, model_in(source))
        spec = with_stored_types(spec, settled, present_model(path))
        check_source(source, spec, folder)
        flags: list[Key] = []
        for at, module in modules.items():
            find_state(at, own_steps := steps_of(at, module), source)
            remaps = (each for each in own_steps if isinstance(each, Remap))
            flags += [(at, f"{each.table}.{OPAQUE}") for each in remaps if each.is_opaque]
        orders = None
        if samples is not None:
            ranking = Ranking([table.num_embeddings for _, table in spec.tables()])
            steps = {} if isinstance(source, ModuleWeights) else steps_from(source, modules)
            measure(spec, modules, steps, samples, on_bad_id, ranking.add)
            names = [(module.path, table.name) for module, table in spec.tables()]
            orders = dict(zip(names, ranking.orders(), strict=True))
            del ranking, steps
        return save_checkpoint(folder, spec, source, options, ties, orders, origin, flags)

    if is_spread(model):
        trainer = Trainer(model)
        with trainer.state() as state:
            return trainer.peers.first(partial(save, trainer.twin, [], state.saved))
    hosts = served_models(model) if weights is None else []
    return in_turn(hosts, "save_weights", partial(save, with_tables(model), hosts))


def _only(state: SavedState, modules: Iterable[str], dense: Iterable[str]) -> SavedState:
    """A state with only these modules and dense tensors. All else in a trainer's state would pass
    for dense too."""
    own = {unwrapped(name) for name in (*modules, *dense)}
    return state._replace(tensors={k: x for k, x in state.tensors.items() if is_under(k, own)})
