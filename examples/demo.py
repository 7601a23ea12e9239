"""The whole job: a request over HTTP, a plan, and a sharded model with the same predictions."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardplan import Client, Request, Topology, show
from shardplan_torch import describe, shard

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

CONFIGS = Path(__file__).parents[1] / "configs"
BATCH_SIZE, DENSE_FEATURES, SHRINK = 256, 13, 1000


@contextmanager
def service() -> Iterator[str]:
    """`shardplan serve` on a free port, with a store of its own. Gives its URL."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        command = [sys.executable, "-m", "shardplan_api", "serve", "--port", "0"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SHARDPLAN_")}
        process = subprocess.Popen(command, cwd=folder, env=environment, stderr=log)
        try:
            while process.poll() is None:
                for line in Path(log.name).read_text().split("\n")[:-1]:
                    if '"url":' in line:
                        yield json.loads(line)["url"]
                        return
                time.sleep(0.05)
            sys.exit(f"The service did not start:\n{Path(log.name).read_text()}")
        finally:
            process.terminate()
            process.wait()


def small_dlrm(full_size: Request) -> torch.nn.Module:
    """A quantized TorchRec DLRM with the request's tables, each with a thousandth of its rows."""
    configs = [
        EmbeddingBagConfig(
            name=table.name,
            num_embeddings=max(table.num_embeddings // SHRINK, 3),
            embedding_dim=table.embedding_dim,
            feature_names=list(table.feature_names),
        )
        for _, table in full_size.model.tables()
    ]
    bags = EmbeddingBagCollection(tables=configs)
    model = DLRM(bags, DENSE_FEATURES, [256, configs[0].embedding_dim], [256, 1])
    quantized: torch.nn.Module = quantize_inference_model(model.eval())
    return quantized


def random_batch(full_size: Request) -> KeyedJaggedTensor:
    tables = [table for _, table in full_size.model.tables()]
    lengths = [torch.randint(0, int(2 * table.mean_ids) + 1, (BATCH_SIZE,)) for table in tables]
    ids = [
        torch.randint(0, max(table.num_embeddings // SHRINK, 3), (int(counts.sum()),))
        for table, counts in zip(tables, lengths, strict=True)
    ]
    keys = [table.name for table in tables]
    return KeyedJaggedTensor(keys=keys, values=torch.cat(ids), lengths=torch.cat(lengths))


@torch.inference_mode()
def predict(model: torch.nn.Module, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> torch.Tensor:
    return torch.sigmoid(model(dense, sparse))


def main() -> None:
    torch.manual_seed(0)
    full_size = Request.load(
        CONFIGS / "models" / "mlperf_dlrm_dcnv2.yaml", CONFIGS / "topologies" / "one_gpu.yaml"
    )
    with service() as url:
        client = Client(url)
        print(f"1. MLPerf DLRM-DCNv2 at full size, on one L4 GPU and its host ({url})\n")
        show(client.plan(full_size))

        print(f"\n2. A TorchRec DLRM with 1/{SHRINK} of the rows, on two 16 MiB GPUs and a host\n")
        model = small_dlrm(full_size)
        dense, sparse = torch.rand(BATCH_SIZE, DENSE_FEATURES), random_batch(full_size)
        expected = predict(model, dense, sparse)
        topology = Topology(
            device_groups=[
                {"name": "gpu", "compute_device": "cuda", "world_size": 2, "memory": "16MiB"},
                {"name": "host", "compute_device": "cpu", "world_size": 2, "memory": "1GiB"},
            ]
        )
        plan = client.plan(
            Request(model=describe(model, [sparse]), topology=topology, batch_size=BATCH_SIZE)
        )
        show(plan)

    # The dense layers of this model are on the CPU, so its GPUs are emulated there too.
    predicted = predict(shard(model, plan, emulate=True), dense, sparse)
    torch.testing.assert_close(predicted, expected, rtol=0, atol=1e-6)
    difference = (predicted - expected).abs().max().item()
    print(
        f"\n3. Sharded by that plan, with the GPUs emulated, the model's {BATCH_SIZE} predictions "
        f"equal\n   the unsharded model's. The largest difference is {difference:.1e}."
    )


if __name__ == "__main__":
    main()
