"""A model server whose processes share their tables and workers, and follow a checkpoint's folder.

    python examples/model_server.py     # writes plan.json, weights/ and trained to try it with
    shardplan worker plan.json --weights weights --rank 0 --listen 127.0.0.1:29700 &
    WORKERS=127.0.0.1:29700 uvicorn --app-dir examples model_server:app --workers 3

With VERSION set, it is a canary that stays at that version. docs/serving.md takes it through a
nightly checkpoint, a canary, a rollback and a stream of updates.
"""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Annotated

import torch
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
)

# isort: split
# TorchRec comes after shardplan_torch, which makes sure that FBGEMM loads its fast kernels.
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

ROWS = {"user": 200_000, "item": 20_000}
COLUMNS = 32
WEIGHTS = "weights"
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
    app.state.model = shard(
        Ranker("meta").eval(),
        Plan.load("plan.json"),
        weights=WEIGHTS,
        mmap=True,
        follow="checkpoints",
        version=int(os.environ["VERSION"]) if "VERSION" in os.environ else None,
        connect=os.environ["WORKERS"].split(","),
        timeout=TIMEOUT_S,
    )
    load_dense(app.state.model, WEIGHTS)
    yield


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


class OfThisProcess(Collector):
    """A scrape reaches any one of the processes, so each labels its own series."""

    def collect(self) -> Iterator[Metric]:
        for family in metrics(app.state.model).collect():
            for sample in family.samples:
                sample.labels["process"] = str(os.getpid())
            yield family


@app.get("/metrics")
def scrape() -> Response:
    return Response(generate_latest(OfThisProcess()), media_type=CONTENT_TYPE_LATEST)


if __name__ == "__main__":
    model = Ranker("cpu")
    groups = [
        {"name": "host", "compute_device": "cpu", "memory": "2MiB"},
        {"name": "farm", "compute_device": "cpu", "memory": "1GiB", "remote": True},
    ]
    request = Request(model=describe(model, data_type="INT8"), topology={"device_groups": groups})
    make_plan(request).save("plan.json")
    save_weights(model, WEIGHTS, data_type="INT8")
    torch.save(Ranker("cpu").state_dict(), "trained")  # stands for the next night's training
    print(f"Wrote plan.json, {WEIGHTS}/ and trained.")
