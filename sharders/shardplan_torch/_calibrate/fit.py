"""Finds the hardware figures with which the planner's own cost model gives the measured times.

The model is linear in each duration and in the inverse of each rate. So pricing a probe on
hardware that has one figure at 1 and all others free of cost gives that figure's multiplier, and
no formula of the cost model is repeated here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardplan import Request
from shardplan._cost import CostModel, Floats, Split, Totals, add_up, cache_levels
from shardplan._schema import Link, presets

_KERNEL = (
    "launch_us",
    "feature_us",
    "bag_ns",
    "id_ns",
    "element_ns",
    "unpack_ns",
    "write_gb_per_s",
)
_MISS = ("miss_ns", "read_gb_per_s")
_GATHER = ("route_ns", "piece_us", "merge_gb_per_s")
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
    rank_us: list[float]
    outside_kernels_us: float


class Fit(NamedTuple):
    """Hardware figures by name, and how well they reproduce the samples."""

    figures: dict[str, float]
    #: Of predicted rank times, on the samples that were fitted.
    median_error: float


def fit(samples: Sequence[Sample]) -> Fit:
    figures, error = _fit_ranks(samples)
    figures |= _fit_gather([sample for sample in samples if len(sample.rank_us) > 1])
    return Fit({name: figures[name] for name in presets()["cpu"] if name in figures}, error)


def _fit_ranks(samples: Sequence[Sample]) -> tuple[dict[str, float], float]:
    def multipliers(names: Sequence[str], cache_bytes: int) -> Floats:
        columns = [[_price(s, name, cache_bytes).time_us for s in samples] for name in names]
        return np.stack([np.concatenate(column) for column in columns], axis=1)

    measured = np.concatenate([sample.rank_us for sample in samples])
    kernel = multipliers(_KERNEL, 0)
    misses = {size: multipliers(_MISS, size) for size in _CACHE_SIZES}
    fits = []
    for size in _CACHE_SIZES:
        for reach in (reach for reach in _REACHES if size * reach in misses):
            missed = np.mean([misses[round(level)] for level in cache_levels(size, reach)], axis=0)
            matrix = np.hstack([kernel, missed])
            costs = _solve(matrix, measured, _preset_costs(_KERNEL + _MISS))
            figures = _figures(_KERNEL + _MISS, costs) | {"cache_bytes": size, "cache_reach": reach}
            fits.append((figures, matrix @ costs / measured))
    figures, ratios = min(fits, key=lambda found: np.abs(np.log(found[1])).mean())
    return figures, float(np.median(np.abs(ratios - 1)))


def _fit_gather(samples: Sequence[Sample]) -> dict[str, float]:
    """A call also spends a fixed time, and some on each id, under every plan alike. The model
    leaves those out, so they are fitted and dropped."""
    priced = [[_price(sample, name, 0).gather_us for name in _GATHER] for sample in samples]
    shared = [[1.0, CostModel(sample.request).ids.sum()] for sample in samples]
    measured = np.array([sample.outside_kernels_us for sample in samples])
    start = np.r_[_preset_costs(_GATHER), measured.min(), 0.003]
    return _figures(_GATHER, _solve(np.hstack([priced, shared]), measured, start)[: len(_GATHER)])


def _price(sample: Sample, name: str, cache_bytes: int) -> Totals:
    (group,) = sample.request.topology.device_groups
    free = {n: _INSTANT_GB_PER_S if _is_rate(n) else 0.0 for n in _KERNEL + _MISS + _GATHER}
    link = Link(latency_us=0.0, gb_per_s=_INSTANT_GB_PER_S)
    hardware = group.hardware.model_copy(
        update={**free, name: 1.0, "cache_bytes": cache_bytes, "cache_reach": 1, "peer_link": link}
    )
    groups = (group.model_copy(update={"hardware": hardware}),)
    topology = sample.request.topology.model_copy(update={"device_groups": groups})
    return add_up(
        CostModel(sample.request.model_copy(update={"topology": topology})), sample.splits
    )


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
