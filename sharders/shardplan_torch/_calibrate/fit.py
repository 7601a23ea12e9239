"""Finds the hardware figures with which the planner's own cost model gives the measured times.

The model is linear in each duration and in the inverse of each rate. So pricing a probe on
hardware that has one figure at 1 and all others free of cost gives that figure's multiplier, and
no formula of the cost model is repeated here.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from shardplan import Request
from shardplan._cost import CostModel, Floats, Split, add_up, cache_levels
from shardplan._schema import Link, presets

_Model = TypeVar("_Model", bound=BaseModel)
_MISS = ("miss_ns", "read_gb_per_s")
_OTHERS = (
    *("feature_us", "bag_ns", "id_ns", "element_ns", "unpack_ns", "write_gb_per_s"),
    *("call_us", "output_us", "check_ns", "send_ns", "route_ns", "piece_us", "merge_gb_per_s"),
    *("launch_us", "start_us", "message_us", "worker_us", "message_gb_per_s"),
)
_INSTANT_GB_PER_S = 1e9
_CACHE_SIZES = [1 << bits for bits in range(18, 31, 2)]
_REACHES = (1, 16, 256)
# Errors beyond this, as logarithms, count by their size and not its square: a busy moment on the
# machine must not pull the fit.
_OUTLIER = 0.1
# A figure that the probes cannot tell from another stays near the preset's, and not at zero.
_PRESET_WEIGHT = 1.0


class Sample(NamedTuple):
    """One placement under one load, and the times that were measured for it."""

    request: Request
    splits: dict[int, Split]
    call_us: float
    #: With a worker: the part of the call in which the launcher was busy.
    launcher_us: float | None


class FittedFigures(NamedTuple):
    """Hardware figures by name, and how well they reproduce the samples."""

    figures: dict[str, float]
    #: Of predicted times, on the samples that were fitted.
    median_error: float


def fit(samples: Sequence[Sample]) -> FittedFigures:
    def multipliers(names: Sequence[str], cache_bytes: int) -> Floats:
        columns = [[us for s in samples for us in _price(s, name, cache_bytes)] for name in names]
        return np.array(columns).T

    measured = np.array(
        [us for s in samples for us in (s.call_us, s.launcher_us) if us is not None]
    )
    others, names = multipliers(_OTHERS, 0), _OTHERS + _MISS
    misses = {size: multipliers(_MISS, size) for size in _CACHE_SIZES}
    fits = []
    for size in _CACHE_SIZES:
        for reach in (reach for reach in _REACHES if size * reach in misses):
            missed = np.mean([misses[round(level)] for level in cache_levels(size, reach)], axis=0)
            matrix = np.hstack([others, missed])
            costs = _solve(matrix, measured, _preset_costs(names))
            figures = _figures(names, costs) | {"cache_bytes": size, "cache_reach": reach}
            fits.append((figures, matrix @ costs / measured))
    figures, ratios = min(fits, key=lambda found: np.abs(np.log(found[1])).mean())
    ordered = {name: figures[name] for name in presets()["cpu"] if name in figures}
    return FittedFigures(ordered, float(np.median(np.abs(ratios - 1))))


def _price(sample: Sample, name: str, cache_bytes: int) -> list[float]:
    """The sample's times, on hardware where only this figure costs anything."""
    (group,) = sample.request.topology.device_groups
    free = {n: _INSTANT_GB_PER_S if _is_rate(n) else 0.0 for n in _OTHERS + _MISS}
    links = dict.fromkeys(
        ("peer_link", "network_link"), Link(latency_us=0, gb_per_s=_INSTANT_GB_PER_S)
    )
    figures = {**free, **links, name: 1.0, "cache_bytes": cache_bytes, "cache_reach": 1}
    groups = (_with(group, hardware=_with(group.hardware, **figures)),)
    request = _with(sample.request, topology=_with(sample.request.topology, device_groups=groups))
    totals = add_up(CostModel(request), sample.splits)
    return [totals.latency_us] + ([] if sample.launcher_us is None else [totals.gather_us])


def _with(value: _Model, **fields: object) -> _Model:
    """A copy that is not checked again, since a fit makes thousands."""
    return BaseModel.model_copy(value, update=fields)


def _solve(matrix: Floats, measured: Floats, start: Floats) -> Floats:
    """Positive costs with small relative errors: Gauss-Newton on their logarithms."""
    moved = np.zeros(len(start))
    for _ in range(60):
        parts = matrix * (start * np.exp(moved))
        predicted = parts.sum(axis=1)
        errors = np.log(measured / predicted)
        slopes = parts / predicted[:, None]
        weighted = slopes.T / np.maximum(np.abs(errors), _OUTLIER)
        curvature = weighted @ slopes + _PRESET_WEIGHT * np.eye(len(start))
        step = np.linalg.solve(curvature, weighted @ errors - _PRESET_WEIGHT * moved)
        moved += np.clip(step, -0.5, 0.5)
    return np.asarray(start * np.exp(moved))


def _preset_costs(names: Sequence[str]) -> Floats:
    preset = presets()["cpu"]
    return np.array([1 / preset[name] if _is_rate(name) else preset[name] for name in names])


def _figures(names: Sequence[str], costs: Floats) -> dict[str, float]:
    return {
        name: float(f"{1 / cost if _is_rate(name) else cost:.3g}")
        for name, cost in zip(names, costs, strict=True)
    }


def _is_rate(name: str) -> bool:
    return name.endswith("_gb_per_s")
