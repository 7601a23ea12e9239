"""Saves a model under DistributedModelParallel on two gloo ranks, in each way that trainers do.

The weights are those of `whole_model()`.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torchsnapshot import Snapshot, StateDict

from tests.support.builders import Table, float_collection

# isort: split
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

TABLES = [
    Table("whole", 11),
    Table("rows", 13),
    Table("columns", 15, 32),
    Table("copies", 7),
    Table("one_row", 1),
]


def whole_model():
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    return nn.ModuleDict({"sparse": float_collection(TABLES), "dense": dense})


def save_all(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, values = whole_model(), whole_model().state_dict()
    apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse.parameters(), {"lr": 0.1})
    placements = {
        "whole": sharding_plan.table_wise(1),
        "rows": sharding_plan.row_wise(),
        "columns": sharding_plan.column_wise([1, 0]),
        "copies": sharding_plan.data_parallel(),
        "one_row": sharding_plan.row_wise(),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, placements, local_size=2, world_size=2, device_type="cpu"
    )
    trained = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan})
    )
    trained.load_state_dict(dict(values))
    weights = trained.state_dict()
    state = {"app": {"model": weights, "optim": trained.fused_optimizer.state_dict()}, "step": 3}
    dcp.save(state, checkpoint_id=folder / "dcp")
    dcp.save(state, checkpoint_id=folder / "uncoordinated", use_collectives=False)
    for name, writer in {
        "threads": dcp.FileSystemWriter(folder / "threads", False, thread_count=2),
        "as safetensors": dcp.FileSystemWriter(
            folder / "as safetensors", serialization_format=SerializationFormat.SAFETENSORS
        ),
        "hugging face": dcp.HuggingFaceStorageWriter(
            str(folder / "hugging face"), save_distributed=True
        ),
    }.items():
        dcp.save(state if name == "threads" else weights, storage_writer=writer)
    by_key = {key: 1 + place % 3 for place, key in enumerate(weights)}
    writer = dcp.HuggingFaceStorageWriter(
        str(folder / "hugging face by key"), fqn_to_index_mapping=by_key, save_distributed=True
    )
    dcp.save(weights, storage_writer=writer)
    torch.save(state, folder / f"rank{rank}.pt")
    # torchsnapshot cannot save a shard that has no rows.
    whole = {key: value for key, value in values.items() if "one_row" in key}
    Snapshot.take(
        str(folder / "snapshot"), {"model": StateDict(weights | whole), "at": StateDict(step=3)}
    )

    mesh = dist.init_device_mesh("cpu", (2,))
    cut = {
        k: distribute_tensor(v, mesh, [Shard(-1) if v.dim() else Replicate()])
        for k, v in values.items()
    }
    dcp.save(cut, checkpoint_id=folder / "dtensors")
    for name, own in {"each rank": state, "each rank's dtensors": cut}.items():
        (folder / name).mkdir(exist_ok=True)
        torch.save(own, folder / name / f"model_{rank}.pt")
    copied = {key: distribute_tensor(value, mesh, [Replicate()]) for key, value in values.items()}
    if rank == 0:
        torch.save(cut, folder / "cut dtensors.pt")
        torch.save(copied, folder / "dtensors.pt")
    dist.destroy_process_group()
