"""Trains on two gloo ranks and publishes, while the first rank also serves from the folder.

Each rank saves a report of what it saw.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardplan import Request, ShardplanError, make_plan
from shardplan_torch import Publisher, counters, describe, load_dense, save_weights, shard
from tests.support.builders import Table, float_collection, make_batch, random_batch
from tests.support.publishing import reaches
from tests.support.step_models import mpzch

# isort: split
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

BAGS = {
    "whole": sharding_plan.table_wise(1),
    "rows": sharding_plan.row_wise(),
    "columns": sharding_plan.column_wise([1, 0]),
    "copies": sharding_plan.data_parallel(),
    "host_rows": sharding_plan.table_row_wise(0),
    "grid": sharding_plan.grid_shard([0]),
}
TABLES = [Table(name, 301, 32) for name in BAGS]
SEQUENCES, HISTORY, USERS = [Table("token", 50)], [Table("item")], [Table("user", 400)]
CPU = torch.device("cpu")
HOST = {
    "device_groups": [{"name": "h", "compute_device": "cpu", "world_size": 2, "memory": "1GiB"}]
}


def managed(remap):
    bags = float_collection(USERS)
    remaps = mc_modules.ManagedCollisionCollection({"user": remap}, bags.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(bags, remaps)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bags, self.tokens = float_collection(TABLES), float_collection(SEQUENCES, False)
        policy = mc_modules.LRU_EvictionPolicy()
        self.users = managed(mc_modules.MCHManagedCollisionModule(400, CPU, policy, 1))
        self.history = FeatureProcessedEmbeddingBagCollection(
            float_collection(HISTORY, weighted=True), PositionWeightedModuleCollection({"item": 9})
        )
        self.top = nn.Sequential(nn.Linear(32 * len(BAGS) + 48, 4), nn.BatchNorm1d(4))

    def forward(self, bags, tokens, users, items):
        parts = [self.bags(bags)[name] for name in BAGS]
        parts += [self.tokens(tokens)["token"].values(), self.users(users)[0].values()]
        joined = torch.cat([*parts, self.history(items).values()], 1)
        return torch.cat([joined, self.top(joined)], 1)


def batch(seed, users):
    size, bags = len(users), random_batch(TABLES, len(users), seed)
    return (
        KeyedJaggedTensor(bags.keys(), bags.values(), lengths=bags.lengths()),
        make_batch({"token": [[(seed + n) % 50] for n in range(size)]}),
        make_batch({"user": [[raw] for raw in users]}),
        make_batch({"item": [[n % 100, seed % 100] for n in range(size)]}, [1.0] * 2 * size),
    )


def raw_ids(numbers):
    """Spread over both ranks."""
    return [n * 0x9E3779B97F4A7C15 % (2**63 - 1) for n in numbers]


def wrapped(model, placements):
    sharders = {
        "bags": EmbeddingBagCollectionSharder(),
        "tokens": EmbeddingCollectionSharder(),
        "users": ManagedCollisionEmbeddingBagCollectionSharder(),
        "history": FeatureProcessedEmbeddingBagCollectionSharder(),
    }
    plans = {
        path: sharding_plan.construct_module_sharding_plan(
            model.get_submodule(path), placement, sharders[path], 2, 2, "cpu"
        )
        for path, placement in placements.items()
    }
    used = [sharders[path] for path in plans]
    return DistributedModelParallel(model, device=CPU, plan=ShardingPlan(plans), sharders=used)


def trainer():
    """Fused Adagrad for the sharded tables, and AdamW for the copied one and all else."""
    model = Model()
    fused = [
        x for name, x in model.named_parameters() if "embedding" in name and "copies" not in name
    ]
    apply_optimizer_in_backward(torch.optim.Adagrad, fused, {"lr": 0.05})
    placements = {
        "bags": BAGS,
        "tokens": {"token": sharding_plan.column_wise([0, 1])},
        "users": {"user": sharding_plan.row_wise()},
        "history": {"item": sharding_plan.table_wise(1)},
    }
    model = wrapped(model, placements)
    rest = [
        x for name, x in model.named_parameters() if "embedding" not in name or "copies" in name
    ]
    return model, torch.optim.AdamW(rest, lr=0.01, weight_decay=0.1)


def served(build, folder):
    plan = make_plan(Request(model=describe(build(), weights=folder), topology=HOST, batch_size=8))
    model = shard(build(), plan, weights=folder, follow=True)
    load_dense(model, folder)
    return model.eval()


def train(model, optimizer, step):
    """A step has 60 new users on each rank, so the 400 rows soon run out."""
    first = 120 * step + 60 * dist.get_rank()
    optimizer.zero_grad()
    model.train()(*batch(first, raw_ids(range(first, first + 60)))).square().mean().backward()
    optimizer.step()


def raised(call):
    try:
        call()
    except ShardplanError as error:
        return f"{type(error).__name__}: {error}"
    return None


def every_sharding_type(folder, report):
    (model, optimizer), probe = trainer(), batch(7, raw_ids(range(0, 1000, 3)))
    report["first versions"] = [
        save_weights(model, folder / kind, data_type=kind, step=0) for kind in ("FP32", "INT8")
    ]
    publishers = {kind: Publisher(folder / kind, model) for kind in ("FP32", "INT8")}
    servers = {} if dist.get_rank() else {x: served(Model, folder / x) for x in publishers}

    def publish(step):
        versions = {kind: each.publish(step=step) for kind, each in publishers.items()}
        with torch.no_grad():
            answers = {"trainer": model.eval()(*probe), "version": versions["FP32"]}
            for kind, server in servers.items():
                reaches(server, versions[kind])
                answers[kind] = server(*probe)
                answers[f"{kind}, loaded anew"] = served(Model, folder / kind)(*probe)
        return answers

    report["steps"] = [publish(0)]
    for step in range(1, 8):
        train(model, optimizer, step)
        if step == 3:
            dcp.save(model.state_dict(), checkpoint_id=folder / "trained")
        report["steps"].append(publish(step))

    model, optimizer = trainer()
    dcp.load(state := model.state_dict(), checkpoint_id=folder / "trained")
    model.load_state_dict(state)
    publishers = {kind: Publisher(folder / kind, model) for kind in publishers}
    report["restarted"] = publish(3)

    train(model, optimizer, 4)
    (own,) = model.state_dict()["bags.embedding_bags.rows.weight"].local_shards()
    kept = own.tensor[3, 3].item()
    own.tensor.data[3, 3] = torch.nan if dist.get_rank() else kept
    report["NaN"] = raised(publishers["INT8"].publish)
    report["after NaN"] = counters(servers["INT8"]) if servers else None
    own.tensor.data[3, 3] = kept
    report["mended"] = publish(4)

    save_weights(model, folder / "whole", data_type="INT8")
    save_weights(model, folder / "part", paths=["tokens"])
    save_weights(model, folder / "ordered", samples={"bags": [probe[0]]}, paths=["bags"])
    report["unchanged"] = [Publisher(folder / x, model).publish() for x in ("part", "ordered")]
    own_folder = folder / ("whole", "part")[dist.get_rank()]
    report["two folders"] = raised(lambda: Publisher(own_folder, model))


def zero_collision(folder, report):
    """Only a GPU trains MPZCH, so each rank admits an id by hand."""
    model = wrapped(
        nn.ModuleDict({"users": managed(mpzch(0, 400))}), {"users": {"user": BAGS["rows"]}}
    )
    save_weights(model, folder / "mpzch")
    publisher = Publisher(folder / "mpzch", model)
    (key,) = (key for key in model.state_dict() if key.endswith("_hash_zch_identities"))
    model.state_dict()[key].local_shards()[0].tensor.data[5] = 1000 + dist.get_rank()
    report["mpzch"] = publisher.publish()


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(99, 16), nn.Linear(16, 3))


def fully_sharded(folder, report):
    model, ids = plain_model(), torch.arange(99)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.no_grad():
        model(ids)  # which leaves it unsharded
    save_weights(model, folder / "fsdp")
    publisher = Publisher(folder / "fsdp", model)
    model(ids[:5]).square().mean().backward()
    optimizer.step()
    publisher.publish()
    with torch.no_grad():
        report["fsdp"] = model(ids), served(plain_model, folder / "fsdp")(ids)


def replicated(folder, report):
    """TorchRec shards nothing of this model. Its two publishers run at once."""
    model = DistributedModelParallel(plain_model(), device=CPU)
    saved = [save_weights(model, folder / name) for name in ("one", "two")]
    publishers = [Publisher(folder / name, model) for name in ("one", "two")]
    model.module[0].weight.data += 1
    with ThreadPoolExecutor(2) as threads:
        report["replicated"] = [*saved, *threads.map(Publisher.publish, publishers)]


def large(folder, report):
    """Every row of a table of 256 MiB changes. Its columns are cut, so all rows must be joined."""
    configs = [Table("columns", 1 << 20, 64, "FP32").config(pooled=True)]
    model = nn.ModuleDict({"bags": EmbeddingBagCollection(configs, device=torch.device("meta"))})
    model = wrapped(model, {"bags": {"columns": BAGS["columns"]}})
    (own,) = model.state_dict()["bags.embedding_bags.columns.weight"].local_shards()
    own.tensor.data.uniform_()
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")
    save_weights(model, folder / "large")
    own.tensor.data.fill_(dist.get_rank())
    Publisher(folder / "large", model).publish()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    report["growth"] = 1024 * int(status["VmHWM"].split()[0]) - before


def run(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    report = {}
    for part in (every_sharding_type, zero_collision, fully_sharded, replicated, large):
        part(folder, report)
    torch.save(report, folder / f"report{rank}.pt")
    dist.destroy_process_group()
