"""Fleet requests, written out or drawn from a seed, and their cheapest price by trying all."""

import itertools
import math
import random
from unittest import mock

from shardplan import FleetRequest, NoPlanError, size_fleet
from shardplan._fleet.counts import Counts
from shardplan._fleet.designs import SHAPES
from shardplan._fleet.search import Search
from tests.support.requests import table


def short_runs():
    """A context in which the queues' simulation is quick, and its p99 is rough."""
    return mock.patch("shardplan._fleet.queues.REQUESTS", 2**12)


def machine(name, price=1, cores=1, memory="8GiB", **more):
    return {"name": name, "price": price, "cores": cores, "memory": memory, **more}


def of_gib(name, gib, **more):
    """A table whose rows are 128 bytes."""
    return table(name, int(gib * 2**23), 124, **more)


def fleet_data(tables, machines, per_s=200, p99_ms=30, dense_ms=4, **more):
    return {
        "model": {"modules": [{"path": "sparse", "kind": "embedding_bag", "tables": tables}]},
        "batch_size": 16,
        "traffic": {"requests_per_s": per_s, "p99_ms": p99_ms, "dense_ms": dense_ms},
        "machines": machines,
        **more,
    }


def sized(*arguments, **more):
    return size_fleet(FleetRequest.parse(fleet_data(*arguments, **more)))


def price_of(data):
    try:
        return size_fleet(FleetRequest.parse(data)).price
    except NoPlanError:
        return math.inf


def random_data(seed, machines=2, most_cores=1):
    """A model of some GiB, on machines that may have room for half of it or for all."""
    rng = random.Random(seed)
    tables = [
        of_gib(f"t{n}", rng.uniform(0.5, 4), pooling_factors=rng.choice([1, 5, 40]))
        for n in range(rng.randint(1, 3))
    ]
    tables[0]["access_cdf"] = [[100_000, rng.choice([0.5, 0.95])]]
    kinds = []
    for n in range(machines):
        gib, cores = rng.choice([4, 8, 16, 32]), rng.randint(1, most_cores)
        more = rng.choice([{}, {}, {"disk": "100GiB"}, {"gpus": {"memory": "8GiB", "dense_ms": 1}}])
        price = round((cores + gib / 6 + 2 * len(more)) * rng.uniform(0.7, 1.3), 2)
        kinds.append(machine(f"m{n}", price, cores, f"{gib}GiB", **more))
    traffic = rng.choice([50, 300, 900]), rng.choice([9, 14, 40]), rng.choice([1, 3, 5])
    return fleet_data(tables, kinds, *traffic, spare=rng.randint(0, 2))


def planned_designs(search, more_ranks):
    for first in itertools.chain.from_iterable(map(search.designs.of, SHAPES)):
        for more in range(0 if isinstance(first, str) else 1 + more_ranks * bool(first.worker)):
            design = first._replace(ranks=first.ranks + more)
            if not isinstance(planned := search.planned(design), str):
                yield planned.scaling


def price_by_trying_all(request, most_price, more_ranks=3):
    """Every design with no bound, and all its counts up to a price, from the cheapest on."""
    traffic, fewest, fleets = request.traffic, request.spare + 1, []
    for scaling in planned_designs(Search(request), more_ranks):
        price = scaling.design.price
        for replicas in itertools.count(fewest) if scaling.design.worker else [fewest]:
            if price(fewest, replicas) > most_price:
                break
            for launchers in range(fewest, scaling.most.launchers + 1):
                if price(launchers, replicas) > most_price:
                    break
                fleets.append((price(launchers, replicas), scaling, Counts(launchers, replicas)))
    for price, scaling, counts in sorted(fleets, key=lambda fleet: fleet[0]):
        if scaling.time_ms(counts, traffic.requests_per_s) <= traffic.p99_ms:
            return price
    return math.inf
