"""A model server whose processes share their tables and workers, and follow a checkpoint's folder.

    python examples/model_server.py     # writes plan.json, weights/ and trained to try it with
    shardplan worker plan.json --weights weights --rank 0 --listen 127.0.0.1:29700 &
    WORKERS=127.0.0.1:29700 uvicorn --app-dir examples model_server:app --workers 3

With VERSION set, it is a canary that stays at that version. docs/serving.md takes it through a
nightly checkpoint, a canary, a rollback and a stream of updates. It is also a launcher for
`shardplan manifests`, whose pods have the SHARDPLAN_ variables of docs/kubernetes.md.
"""

import math
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Annotated

import torch
from anyio.to_thread import current_default_thread_limiter
from fastapi import Body, FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from pydantic import Field

from shardplan import BatchError, Plan, RankDownError, Request, make_plan
from shardplan_torch import (
    counters,
    describe,
    load_dense,
    metrics,
    one_version,
    save_weights,
    shard,
    workers,
)

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

ROWS = {"user": 200_000, "item": 20_000}
COLUMNS = 32
PLAN = os.getenv("SHARDPLAN_PLAN", "plan.json")
WEIGHTS = os.getenv("SHARDPLAN_WEIGHTS", "weights")
WORKERS = os.getenv("SHARDPLAN_WORKERS", os.getenv("WORKERS", ""))
THREADS = int(os.getenv("SHARDPLAN_THREADS", "40"))
CORES = int(os.getenv("SHARDPLAN_CORES", "1"))
IN_POD = "SHARDPLAN_CORES" in os.environ
# A call that a hung replica holds up goes to another after this many seconds.
TIMEOUT_S = 1.0

Id = Annotated[int, Field(ge=0, lt=2**63)]


class Ranker(torch.nn.Module):
    """Scores items for a user, by two dense layers over the products of their rows."""

    def __init__(self, device: str) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, COLUMNS, name) for name, rows in ROWS.items()]
        self.tables = EmbeddingBagCollection(tables, device=torch.device(device))
        self.top = torch.nn.Sequential(
            torch.nn.Linear(COLUMNS, 16, device=device),
            torch.nn.ReLU(),
            torch.nn.Linear(16, 1, device=device),
        )

    def forward(self, user: int, items: list[int]) -> torch.Tensor:
        ids = torch.tensor([user] * len(items) + items)
        rows = self.tables(KeyedJaggedTensor([*ROWS], ids, lengths=torch.ones_like(ids)))
        return self.top(rows["user"] * rows["item"]).squeeze(1)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each process, after the server has forked or spawned it."""
    torch.set_num_threads(1)
    # Each request runs in one of these threads. Probes run outside them, so they never queue.
    current_default_thread_limiter().total_tokens = THREADS
    app.state.model = shard(
        Ranker("meta").eval(),
        Plan.load(PLAN),
        weights=WEIGHTS,
        threads=CORES,
        mmap=not IN_POD,  # a pod has its machine to itself, and was sized for a copy in memory
        follow="checkpoints",
        version=int(os.environ["VERSION"]) if "VERSION" in os.environ else None,
        connect=WORKERS.split(",") if WORKERS else None,
        connect_timeout=math.inf if IN_POD else 600,  # a pod's startup probe sets the limit
        timeout=TIMEOUT_S,
    )
    load_dense(app.state.model, WEIGHTS)
    yield
    # On SIGTERM, uvicorn gets here once it has answered the requests under way.
    if WORKERS:
        workers(app.state.model).close()


app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)


@app.post("/score")
def score(
    user: Annotated[Id, Body()], items: Annotated[list[Id], Body(min_length=1, max_length=10_000)]
) -> dict[str, object]:
    try:
        with torch.inference_mode(), one_version(model := app.state.model):
            scores, version = model(user, items).tolist(), counters(model)["version"]
        return {"scores": scores, "version": version, "process": os.getpid()}
    except BatchError as error:
        raise HTTPException(422, str(error)) from None
    except RankDownError as error:
        raise HTTPException(503, str(error)) from None


@app.get("/healthz")
async def ready() -> str:
    """uvicorn listens only once the model has loaded. After that, each rank needs a worker."""
    for rank in workers(app.state.model).status() if WORKERS else ():
        if rank.state == "down":
            raise HTTPException(503, f"rank {rank.rank} is down: {rank.reason}")
    return "ready"


class OfThisProcess(Collector):
    """A scrape reaches any one of the processes, so each labels its own series."""

    def collect(self) -> Iterator[Metric]:
        for family in metrics(app.state.model).collect():
            for sample in family.samples:
                sample.labels["process"] = str(os.getpid())
            yield family


@app.get("/metrics")
async def scrape() -> Response:
    return Response(generate_latest(OfThisProcess()), media_type=CONTENT_TYPE_LATEST)


if __name__ == "__main__":
    model = Ranker("cpu")
    groups = [
        {"name": "host", "compute_device": "cpu", "memory": "2MiB"},
        {"name": "farm", "compute_device": "cpu", "memory": "1GiB", "remote": True},
    ]
    request = Request(model=describe(model, data_type="INT8"), topology={"device_groups": groups})
    make_plan(request).save(PLAN)
    save_weights(model, WEIGHTS, data_type="INT8")
    torch.save(Ranker("cpu").state_dict(), "trained")  # stands for the next night's training
    print(f"Wrote {PLAN}, {WEIGHTS}/ and trained.")
