"""Decide where each embedding table lives, over named CPU and CUDA device groups."""

from shardplan._client import Client
from shardplan._errors import (
    BatchError,
    DeviceError,
    InvalidRequestError,
    ModelError,
    NoPlanError,
    RankDownError,
    ServiceError,
    SetupError,
    ShardingError,
    ShardplanError,
    WeightsError,
)
from shardplan._fleet import size_fleet
from shardplan._pictures import show
from shardplan._planner import evaluate, make_plan
from shardplan._schema import Fleet, FleetRequest, Plan, Request, Topology, diff
from shardplan._xla import tile_slices

__all__ = [
    "BatchError",
    "Client",
    "DeviceError",
    "Fleet",
    "FleetRequest",
    "InvalidRequestError",
    "ModelError",
    "NoPlanError",
    "Plan",
    "RankDownError",
    "Request",
    "ServiceError",
    "SetupError",
    "ShardingError",
    "ShardplanError",
    "Topology",
    "WeightsError",
    "diff",
    "evaluate",
    "make_plan",
    "show",
    "size_fleet",
    "tile_slices",
]
