"""From the trainer to a served model: train a DLRM on two ranks, save, convert, plan and serve it.
Then the trainer goes on, and publishes each step to the server.

Only the trainer's ranks ever hold float tables. docs/weights.md explains the checkpoints.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from multiprocessing.synchronize import Barrier

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from demo import service

from shardplan import Client, Request, show
from shardplan_torch import Publisher, counters, describe, load_dense, shard

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

ROWS = {"user": 20_000, "item": 5_000, "hour": 24}
COLUMNS, DENSE_FEATURES, BATCH_SIZE, RANKS = 32, 4, 256, 2
SAVED_STEP, LAST_STEP = 100, 110
TEST_SEED = 0  # a batch that no rank trains on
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


def train(rank: int, turn: Barrier) -> None:
    """One rank of an ordinary TorchRec trainer. `turn` only lets the server check each step."""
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

    def learn(step: int) -> None:
        dense, sparse, clicks = batch_of(step * RANKS + rank)
        loss = torch.nn.BCEWithLogitsLoss()(model.train()(dense, sparse).squeeze(1), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def be_checked(version: int) -> None:
        with torch.no_grad():
            logits = model.eval()(*batch_of(TEST_SEED)[:2])
        if rank == 0:
            torch.save((version, logits), "expected.pt")
        turn.wait()
        turn.wait()

    for step in range(1, SAVED_STEP + 1):
        learn(step)
    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id="trained")
    be_checked(0)

    publisher = Publisher("weights", model)
    for step in range(SAVED_STEP + 1, LAST_STEP + 1):
        learn(step)
        version = publisher.publish(step=step)
        be_checked(version)
    dist.destroy_process_group()


def check(model: DLRM, step: int) -> None:
    """Holds the served predictions against the trainer's, on a batch that it never learns from."""
    version, expected = torch.load("expected.pt")
    while counters(model)["version"] < version:
        time.sleep(0.01)
    dense, sparse, clicks = batch_of(TEST_SEED)
    with torch.inference_mode():
        logits = model(dense, sparse)
    error = float((logits - expected).norm() / expected.norm())
    right = float(((logits.squeeze(1) > 0) == clicks).float().mean())
    print(f"Step {step}: {right:.0%} of clicks are right, and logits differ by {error:.2%}.")
    if not error <= INT8_ERROR:
        sys.exit(f"INT8 moves a row by about {INT8_ERROR:.2%}, and does not explain that.")


def main() -> None:
    print(f"1. Train on {RANKS} ranks, and save with torch.distributed.checkpoint", flush=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    turn = torch.multiprocessing.get_context("fork").Barrier(RANKS + 1, timeout=300)
    trainer = torch.multiprocessing.start_processes(
        train, (turn,), RANKS, join=False, daemon=True, start_method="fork"
    )
    turn.wait()

    command = ["convert", "trained", "weights", "--data-type", "INT8", "--step", str(SAVED_STEP)]
    print(f"\n2. shardplan {' '.join(command)}\n", flush=True)
    subprocess.run([sys.executable, "-m", "shardplan_api", *command], check=True)

    print("\n3. Plan over HTTP\n")
    _, sparse, _ = batch_of(TEST_SEED)
    with service() as url:
        model = build().eval()
        spec = describe(model, samples=[sparse], data_type="INT8")
        host = {"name": "host", "compute_device": "cpu", "world_size": 2, "memory": "768KiB"}
        request = Request(model=spec, topology={"device_groups": [host]}, batch_size=BATCH_SIZE)
        plan = Client(url).plan(request)
    show(plan)

    print("\n4. Serve from the meta device, and compare with the trainer\n")
    model = shard(model, plan, weights="weights", follow=True)
    load_dense(model, "weights")
    check(model, SAVED_STEP)
    turn.wait()

    print("\n5. Go on training, and publish each step\n")
    for step in range(SAVED_STEP + 1, LAST_STEP + 1):
        turn.wait()
        check(model, step)
        turn.wait()
    while not trainer.join():
        pass


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
