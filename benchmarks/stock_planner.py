"""TorchRec's planner, run on a request's tables in each setting that a user would try."""

import logging
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import shardplan_torch  # noqa: F401  It must load FBGEMM before TorchRec does.
from shardplan import Request
from shardplan._schema import Model

# isort: split
import torchrec
from torchrec.distributed import planner
from torchrec.distributed.planner import enumerators, partitioners, shard_estimators, types
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.inference.modules import DEFAULT_SHARDERS, quantize_inference_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias


class Setting(NamedTuple):
    """One way to configure TorchRec's planner."""

    sharding_types: list[str]
    #: Whether it is told the batch size and the pooling factors, and sorts tables by their time.
    tuned: bool = True


#: What `shard_quant_model` does.
DEFAULT = Setting(["table_wise"], tuned=False)
TABLE_WISE = Setting(["table_wise"])
ALL_TYPES = Setting(["table_wise", "row_wise", "column_wise"])


class Outcome(NamedTuple):
    """The result of one run of TorchRec's planner, and its time."""

    #: TorchRec's ShardingPlan, or None where it found none.
    plan: Any
    cpu_seconds: float


def quiet() -> None:
    """TorchRec's planner reports at length."""
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)


def meta_model(model: Model) -> torch.nn.Module:
    """TorchRec's quantized collections at the model's paths, without weights."""
    root = torch.nn.Module()
    for module in model.modules:
        config = torchrec.EmbeddingBagConfig if module.pooled else torchrec.EmbeddingConfig
        kind = torchrec.EmbeddingBagCollection if module.pooled else torchrec.EmbeddingCollection
        tables = [
            config(t.num_embeddings, t.embedding_dim, t.name, feature_names=list(t.feature_names))
            for t in module.tables
        ]
        *outer, last = module.path.split(".")
        parent = root
        for name in outer:
            parent.add_module(name, getattr(parent, name, torch.nn.Module()))
            parent = getattr(parent, name)
        parent.add_module(last, kind(tables, device=torch.device("meta")))
        # Otherwise TorchRec takes a row's scale, bias and padding for columns.
        quant_prep_enable_quant_state_dict_split_scale_bias(getattr(parent, last))
    dtypes = {"INT8": torch.int8, "INT4": torch.quint4x2, "FP16": torch.float16}
    weights = {table.name: dtypes[table.data_type] for _, table in model.tables()}
    return quantize_inference_model(root, per_table_weight_dtype=weights)


def stock_plan(
    request: Request,
    setting: Setting,
    capacities: Sequence[int] | None = None,
    meta: torch.nn.Module | None = None,
) -> Outcome:
    """Plan for the request's first device group. Building the meta model is not timed."""
    group = request.topology.device_groups[0]
    meta = meta or meta_model(request.model)
    start = time.process_time()
    memory = "hbm_cap" if group.compute_device == "cuda" else "ddr_cap"
    topology = planner.Topology(
        group.world_size,
        group.compute_device,
        local_world_size=group.local_world_size or group.world_size,
        custom_topology_data=types.CustomTopologyData(
            {memory: list(capacities or group.capacities())}, group.world_size
        ),
    )
    constraints = _constraints(request.model, setting)
    estimators = [
        shard_estimators.EmbeddingPerfEstimator(topology, constraints, is_inference=True),
        shard_estimators.EmbeddingStorageEstimator(topology, constraints),
    ]
    batch_size = request.batch_size if setting.tuned else 1
    order = partitioners.SortBy.PERF if setting.tuned else partitioners.SortBy.STORAGE
    try:
        plan = planner.EmbeddingShardingPlanner(
            topology=topology,
            batch_size=batch_size,
            constraints=constraints,
            enumerator=enumerators.EmbeddingEnumerator(
                topology, batch_size, constraints, estimators
            ),
            partitioner=partitioners.GreedyPerfPartitioner(sort_by=order),
            storage_reservation=FixedPercentageStorageReservation(0.0),
        ).plan(meta, DEFAULT_SHARDERS)
    except types.PlannerError:
        plan = None
    return Outcome(plan, time.process_time() - start)


def _constraints(model: Model, setting: Setting) -> dict[str, Any]:
    return {
        table.name: planner.ParameterConstraints(
            sharding_types=setting.sharding_types,
            compute_kernels=["quant"],
            pooling_factors=np.broadcast_to(
                table.pooling_factors if setting.tuned else 1.0, len(table.feature_names)
            ).tolist(),
        )
        for _, table in model.tables()
    }
