"""Trains managed collision and position weights on two gloo ranks, and saves them the usual way.

It also saves what rank 0 then answers in eval mode.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.support.builders import Table, float_collection, make_batch
from tests.support.step_models import RAW_IDS

# isort: split
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        bags, policy = float_collection([Table("user", 200)]), mc_modules.LFU_EvictionPolicy()
        remap = mc_modules.MCHManagedCollisionModule(200, torch.get_default_device(), policy, 1)
        remaps = mc_modules.ManagedCollisionCollection(
            {"user": remap}, bags.embedding_bag_configs()
        )
        self.users = ManagedCollisionEmbeddingBagCollection(bags, remaps)
        self.history = FeatureProcessedEmbeddingBagCollection(
            float_collection([Table("item")], weighted=True),
            PositionWeightedModuleCollection({"item": 3}),
        )

    def forward(self, users, items):
        return torch.cat([self.users(users)[0].values(), self.history(items).values()], 1)


SEEN = [raw * 2 for raw in RAW_IDS]
# On both sides of the border between the ranks, at the end of the hash size, and negative.
UNSEEN = [777_777, 2**63 - 2, 2**63 - 1, -1, -2, -(2**63), *range(2**62 - 42, 2**62 + 42)]


def batch(raw_ids=SEEN):
    items = make_batch({"item": [[n, n + 1, n + 2] for n in range(90)]}, [1.0] * 270)
    return make_batch({"user": [[raw] for raw in raw_ids]}), items


def train(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, plans = Model(), {}
    apply_optimizer_in_backward(torch.optim.SGD, model.users.parameters(), {"lr": 0.1})
    sharders = {
        "users": ManagedCollisionEmbeddingBagCollectionSharder(),
        "history": FeatureProcessedEmbeddingBagCollectionSharder(),
    }
    placements = {"user": sharding_plan.row_wise()}, {"item": sharding_plan.table_wise(0)}
    for (path, sharder), placement in zip(sharders.items(), placements, strict=True):
        plans[path] = sharding_plan.construct_module_sharding_plan(
            model.get_submodule(path), placement, sharder, 2, 2, "cpu"
        )
    trained = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan(plans), sharders=[*sharders.values()]
    )
    optimizer = torch.optim.SGD(trained.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        trained(*batch()).square().mean().backward()
        optimizer.step()
    dcp.save({"model": trained.state_dict()}, checkpoint_id=folder / "dcp")
    answers = [trained.eval()(*each).detach() for each in (batch(), batch(UNSEEN))]
    if rank == 0:
        torch.save(answers, folder / "answers.pt")
    dist.destroy_process_group()
