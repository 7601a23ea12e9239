"""Sizing: from a model, a traffic target and a price list to the cheapest fleet."""

from shardplan._fleet.processes import predict_ms, threads_for
from shardplan._fleet.sizing import size_fleet

__all__ = ["predict_ms", "size_fleet", "threads_for"]
