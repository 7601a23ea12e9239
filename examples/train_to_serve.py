"""From the trainer to a served model: train a DLRM on two ranks, save, convert, plan and serve it.

Only the trainer's ranks ever hold float tables. docs/training-checkpoints.md explains each step.
"""

import logging
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from demo import service

from shardplan import Client, Request, show
from shardplan_torch import describe, load_dense, shard

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

ROWS = {"user": 20_000, "item": 5_000, "hour": 24}
COLUMNS, DENSE_FEATURES, BATCH_SIZE, STEPS, RANKS = 32, 4, 256, 100, 2
TEST_SEED = STEPS * RANKS  # a batch that no rank trains on
# INT8 cuts a row's range into 255 steps. For evenly spread values, this is the relative error.
INT8_ERROR = 1 / 255


def build() -> DLRM:
    """The model, with no memory behind it."""
    tables = [
        EmbeddingBagConfig(rows, COLUMNS, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    meta = torch.device("meta")
    bags = EmbeddingBagCollection(tables, device=meta)
    return DLRM(bags, DENSE_FEATURES, [16, COLUMNS], [16, 1], dense_device=meta)


def batch_of(seed: int) -> tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor]:
    """Dense features, ids and clicks. People click in the evening, on items with an even id."""
    random = torch.Generator().manual_seed(seed)
    skewed = torch.rand(len(ROWS), BATCH_SIZE, generator=random) ** torch.tensor([[4], [8], [1]])
    _, item, hour = ids = (skewed * torch.tensor([*ROWS.values()])[:, None]).long()
    sparse = KeyedJaggedTensor([*ROWS], ids.flatten(), lengths=torch.ones(ids.numel()).int())
    clicks = ((hour >= 12) & (item % 2 == 0)).float()
    return torch.rand(BATCH_SIZE, DENSE_FEATURES, generator=random), sparse, clicks


def train(rank: int) -> None:
    """One rank of an ordinary TorchRec trainer, which knows nothing of shardplan."""
    warnings.simplefilter("ignore")  # TorchRec's, about its own internals
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", store=dist.FileStore("ranks"), rank=rank, world_size=RANKS)
    model = build()
    apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse_arch.parameters(), {"lr": 0.1})
    model = DistributedModelParallel(model, device=torch.device("cpu"))
    layers = [weight for name, weight in model.named_parameters() if "sparse_arch" not in name]
    optimizer = torch.optim.Adam(layers, lr=0.01)
    for step in range(STEPS):
        dense, sparse, clicks = batch_of(step * RANKS + rank)
        loss = torch.nn.BCEWithLogitsLoss()(model(dense, sparse).squeeze(1), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id="trained")

    with torch.no_grad():
        logits = model.eval()(*batch_of(TEST_SEED)[:2])
    if rank == 0:
        torch.save(logits, "logits.pt")
        print(f"After {STEPS} steps the loss is {loss:.3f}.", flush=True)
    dist.destroy_process_group()


def main() -> None:
    print(f"1. Train on {RANKS} ranks, and save with torch.distributed.checkpoint\n", flush=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(train, nprocs=RANKS, start_method="fork")

    command = ["convert", "trained", "weights", "--data-type", "INT8"]
    print(f"\n2. shardplan {' '.join(command)}\n", flush=True)
    subprocess.run([sys.executable, "-m", "shardplan_api", *command], check=True)

    print("\n3. Plan over HTTP\n")
    dense, sparse, clicks = batch_of(TEST_SEED)
    with service() as url:
        model = build().eval()
        spec = describe(model, samples=[sparse], data_type="INT8")
        host = {"name": "host", "compute_device": "cpu", "world_size": 2, "memory": "768KiB"}
        request = Request(model=spec, topology={"device_groups": [host]}, batch_size=BATCH_SIZE)
        plan = Client(url).plan(request)
    show(plan)

    model = shard(model, plan, weights="weights")
    load_dense(model, "weights")
    with torch.inference_mode():
        logits = model(dense, sparse)

    expected = torch.load("logits.pt")
    error = float((logits - expected).norm() / expected.norm())
    right = float(((logits.squeeze(1) > 0) == clicks).float().mean())
    print(
        f"\n4. Served from the meta device, it predicts {right:.0%} of clicks. Its logits differ "
        f"from the\n   trainer's by {error:.2%}, and INT8 moves a row by about {INT8_ERROR:.2%}."
    )
    if not error <= INT8_ERROR:
        sys.exit("That is more than quantization explains.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
