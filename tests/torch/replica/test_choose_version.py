"""`choose_version`, over every fleet of up to two ranks of up to two replicas."""

from itertools import combinations, product

from shardplan_torch._replica.choose_version import choose_version
from shardplan_torch._store.catalog import Version

OWN = [Version(number, 7) for number in (1, 2, 3)]
# A replica may lag, have skipped a version, or have the same number from a restored backup.
KNOWN = [*OWN, Version(3, 8)]
REPLICAS = [set(held) for count in range(5) for held in combinations(KNOWN, count)]
RANKS = [list(rank) for count in range(3) for rank in combinations(REPLICAS, count)]


def test_it_gives_the_last_version_that_every_rank_can_answer_at():
    for count in range(3):
        for ranks in product(RANKS, repeat=count):
            servable = set(OWN).intersection(*(set().union(*rank) for rank in ranks))
            assert choose_version(OWN, ranks) == max(servable, default=None)
