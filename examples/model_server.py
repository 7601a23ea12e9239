"""A model server whose processes share their tables and workers, and follow a checkpoint's folder.

    python examples/model_server.py     # writes plan.json and weights/ to try it with
    shardplan worker plan.json --weights weights --rank 0 --listen 127.0.0.1:29700 &
    WORKERS=127.0.0.1:29700 uvicorn --app-dir examples model_server:app --workers 3

docs/serving.md takes it through a stream of updates, a rolling restart and a nightly checkpoint.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Annotated

import torch
from fastapi import Body, FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from pydantic import Field

from shardplan import BatchError, Plan, RankDownError, Request, ShardplanError, make_plan
from shardplan_torch import counters, describe, metrics, reload, save_weights, shard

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
    """Scores items for a user, by the dot products of their rows."""

    def __init__(self, device: str) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(rows, COLUMNS, name) for name, rows in ROWS.items()]
        self.tables = EmbeddingBagCollection(tables, device=torch.device(device))

    def forward(self, user: int, items: list[int]) -> torch.Tensor:
        ids = torch.tensor([user] * len(items) + items)
        rows = self.tables(KeyedJaggedTensor([*ROWS], ids, lengths=torch.ones_like(ids)))
        return (rows["user"] * rows["item"]).sum(1)


async def take_new_checkpoints(model: Ranker) -> None:
    while True:
        await asyncio.sleep(1)
        if counters(model)["replaced"]:
            try:
                await asyncio.to_thread(reload, model, weights=WEIGHTS)
            except ShardplanError as error:
                logging.warning("still serving the old checkpoint: %s", error)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each process, after the server has forked or spawned it."""
    torch.set_num_threads(1)
    app.state.model = shard(
        Ranker("meta").eval(),
        Plan.load("plan.json"),
        weights=WEIGHTS,
        mmap=True,
        connect=os.environ["WORKERS"].split(","),
        timeout=TIMEOUT_S,
    )
    reloading = asyncio.create_task(take_new_checkpoints(app.state.model))
    yield
    reloading.cancel()


app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)


@app.post("/score")
def score(
    user: Annotated[Id, Body()], items: Annotated[list[Id], Body(min_length=1, max_length=10_000)]
) -> dict[str, object]:
    try:
        with torch.inference_mode():
            return {"scores": app.state.model(user, items).tolist(), "process": os.getpid()}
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
    print(f"Wrote plan.json and {WEIGHTS}/.")
