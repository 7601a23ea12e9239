"""Small requests as one integer program, for a proved optimum or a proof that nothing fits."""

from typing import NamedTuple

import numpy as np

from shardplan._search.packing import Packing
from shardplan._search.recut import recut
from shardplan._sharding import Shardings
from shardplan._space.milp import SCALE, Formulation


class Size(NamedTuple):
    """The largest program that is tried: (unit, rank) pairs, variables, and nodes searched."""

    pairs: int
    variables: int
    nodes: int


# The program that is tried for a proof of the optimum.
_TO_PROVE = Size(64, 300, 200)
# A larger program is worth its time where the gap is over this.
_WIDE_GAP, _TO_NARROW = 0.2, Size(64, 600, 50)
# What the solver's tolerances may add to its bound, as a part of it.
_SLACK = 1e-7
OPTIONS = {
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-7,
    "mip_feasibility_tolerance": 1e-8,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_allow_restart": False,
    "mip_pscost_minreliable": 0,
}


class Exact(NamedTuple):
    """The integer program's result: a placement, if it found one, and a lower bound."""

    packing: Packing | None
    #: Infinite if nothing fits.
    bound_us: float


def optimise(known: Packing, least_gather_us: float, bound_us: float) -> Exact:
    """The better of `known` and the program's solution, and a bound."""
    makespan_us = (known.latency_us - least_gather_us) * (1 + 1e-9)
    wide = known.latency_us > bound_us * (1 + _WIDE_GAP)
    program = _formulate(known.shardings, makespan_us, _TO_NARROW if wide else _TO_PROVE)
    if program is None:
        return Exact(known, 0.0)
    size = _TO_PROVE if len(program.costs) <= _TO_PROVE.variables else _TO_NARROW
    unit_us = known.latency_us / SCALE
    for variable, cost in program.close(unit_us).items():
        program.costs[variable] = cost
    cutoff = SCALE * (1 + 10 * _SLACK)
    values, bound = program.solve(mip_max_nodes=size.nodes, objective_bound=cutoff, **OPTIONS)
    found = _packing(known.shardings, program, values)
    best = found if found and found.latency_us < known.latency_us * (1 - 1e-9) else known
    if bound > cutoff:  # `known` is a solution, so the solver is wrong.
        return Exact(best, 0.0)
    bound_us = bound * unit_us
    proved = bound_us >= best.latency_us * (1 - _SLACK / 10)
    return Exact(best, best.latency_us if proved else bound_us * (1 - _SLACK))


def satisfy(shardings: Shardings, size: Size) -> Exact:
    """Any placement that fits."""
    program = _formulate(shardings, np.inf, size)
    if program is None:
        return Exact(None, 0.0)
    program.close(None)
    values, bound = program.solve(mip_max_nodes=size.nodes, **OPTIONS)
    return Exact(_packing(shardings, program, values), np.inf if bound == np.inf else 0.0)


def _formulate(shardings: Shardings, makespan_us: float, size: Size) -> Formulation | None:
    space = shardings.space
    if space.group_reach.sum() > size.pairs:
        return None
    program = Formulation(space, makespan_us)
    program.variable()  # HiGHS takes no program without one.
    for unit in range(len(space.members)):
        for sharding in shardings.all:
            sharding.formulate(program, unit)
        if len(program.costs) > size.variables:
            return None
    return program


def _packing(
    shardings: Shardings, program: Formulation, values: np.ndarray | None
) -> Packing | None:
    options = None if values is None else program.read(values)
    if options is None:
        return None
    packing = Packing(shardings, options)
    recut(packing)
    return packing if packing.fits else None
