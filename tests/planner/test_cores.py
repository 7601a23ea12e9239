"""A container's CPU quota, from files laid out as each version of cgroups has them."""

import os

import pytest

from shardplan import _cores
from shardplan_api._settings import Settings

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "300000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 6),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 6),
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/abc\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 6),
        (None, {}, 6),
    ],
)
def test_the_cores_heed_the_quota(tmp_path, monkeypatch, groups, files, expected):
    for name, text in (files | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    monkeypatch.setattr(_cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_cores, "_HIERARCHY", tmp_path)
    monkeypatch.setattr(_cores, "_quota", _cores._quota.__wrapped__)
    assert (_cores.cores(), Settings().workers) == (expected, expected)
