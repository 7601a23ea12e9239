"""The hash map of orders and of MCH: its two searches against a dict."""

import numpy as np
import pytest

from shardplan_torch._fused.id_map import FACTORS, IdMap
from shardplan_torch._fused.map_loops import compiled_find


def with_hashes(hashes):
    """The 64-bit ids that have these hashes."""
    mixed = (hashed * pow(FACTORS[1], -1, 2**64) % 2**64 for hashed in hashes)
    ids = [(x ^ x >> 32) * pow(FACTORS[0], -1, 2**64) % 2**64 for x in mixed]
    return np.array(ids, np.uint64).view(np.int64)


KEYS = {
    "none": np.arange(0),
    "one": np.array([0]),
    "in a row": np.arange(5000),
    "strided": np.arange(5000) << 40,
    "extremes": np.array([-(2**63), -1, 0, 2**63 - 1]),
    "any": np.random.default_rng(0).integers(-(2**63), 2**63, 5000),
    "all with the first home": with_hashes(range(0, 200, 2)),
    "all with the last home": with_hashes(range(2**64 - 1, 2**64 - 200, -2)),
}


@pytest.mark.parametrize("ids", KEYS.values(), ids=KEYS)
def test_both_searches_find_what_a_dict_does(ids):
    rows = np.random.default_rng(1).permutation(len(ids))
    expected, found = dict(zip(ids.tolist(), rows.tolist(), strict=True)), IdMap.of(ids, rows, "u8")
    near = with_hashes([*range(200), *range(2**64 - 200, 2**64)])
    asked = np.r_[ids, ids ^ 1, KEYS["extremes"], near]
    answers = [expected.get(id_, 77) for id_ in asked.tolist()]
    assert found.find(asked, 77).tolist() == compiled_find(found, 77)(asked).tolist() == answers
    assert dict(zip(*(part.tolist() for part in found.items()), strict=True)) == expected


def test_a_map_that_a_checkpoint_holds_is_still_read():
    none = 2**32 - 1
    entries = np.array(
        [[1003661191, 1], [1003661191, 1], [1121702541, 2], [2243405082, 0]] + [[none, none]] * 5,
        np.uint32,
    )
    assert IdMap(entries, 5).find(np.array([1, 2, 2**32 - 2, 3]), -1).tolist() == [2, 0, 1, -1]
