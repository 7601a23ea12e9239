"""Textbook waiting times, in mean service times, and the same from the sizing's simulation."""

import math
from decimal import Decimal, localcontext

import numpy as np

from shardplan._fleet.queues import draws, starts


def mmc(servers, load):
    """The mean and the p99 of the wait, from Erlang's C formula."""
    offered = servers * load
    last = offered**servers / math.factorial(servers) / (1 - load)
    waits = last / (sum(offered**k / math.factorial(k) for k in range(servers)) + last)
    return waits / (servers - offered), max(math.log(waits / 0.01), 0) / (servers - offered)


def md1(load):
    """The mean by Pollaczek and Khinchine, and the p99 from Erlang's alternating sum."""

    def within(time):
        with localcontext(prec=80):
            terms = ((k, Decimal(load) * (k - Decimal(time))) for k in range(int(time) + 1))
            total = sum((-x).exp() * (x**k if k else 1) / math.factorial(k) for k, x in terms)
        return (1 - load) * float(total)

    low, high = 0, 64
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < 0.99 else (low, middle)
    return load / (2 * (1 - load)), high


def simulated(servers, load, is_exponential, requests):
    own = draws.__wrapped__(0, requests)
    arrivals = own.arrivals / (servers * load)
    times = -np.log1p(-own.uniform) if is_exponential else np.ones(requests)
    waits = starts(arrivals, times / times.mean(), servers) - arrivals
    return waits.mean(), np.percentile(waits, 99)
