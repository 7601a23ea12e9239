"""A short run of the log's simulation. `python -m benchmarks.log` is the long one."""

import pytest

from shardplan_torch._store.log import TOMBSTONE, Log
from tests.support.log_simulation import simulate


def test_no_history_breaks_a_promise_of_the_log():
    counts, violations = simulate(range(200))
    assert violations == {}
    assert all(counts[x] for x in ("crashes", "lost replies", "stale listings", "strays"))


def test_a_history_follows_from_its_seed():
    alone, after_others = [], []
    simulate([3], alone.append)
    simulate(range(4), after_others.append)
    assert after_others[-len(alone) :] == alone


def without_the_proof_that_a_name_was_never_freed(monkeypatch):
    monkeypatch.setattr(Log, "_check_never_freed", lambda *_: None)


def without_tombstones(monkeypatch):
    exists = Log.exists

    def sweep(log, head, sweep=Log.sweep):
        blind = Log(log.storage)
        blind.exists = lambda name: name.endswith(TOMBSTONE) or exists(log, name)
        sweep(blind, head)

    monkeypatch.setattr(Log, "sweep", sweep)


def without_the_check_for_doomed_files(monkeypatch):
    monkeypatch.setattr(Log, "check_not_doomed", lambda *_: None)


def without_reading_back_after_a_lost_reply(monkeypatch):
    is_committed = Log._is_committed

    def believed(log, entry, is_made, *rest):
        return is_made and is_committed(log, entry, is_made, *rest)

    monkeypatch.setattr(Log, "_is_committed", believed)


@pytest.mark.parametrize(
    ("remove", "violation"),
    [
        (without_the_proof_that_a_name_was_never_freed, "lost commit"),
        (without_tombstones, "lost commit"),
        (without_the_check_for_doomed_files, "no recovery"),
        (without_reading_back_after_a_lost_reply, "published twice"),
    ],
)
def test_the_simulation_notices_a_missing_safeguard(monkeypatch, remove, violation):
    remove(monkeypatch)
    assert any(simulate([seed])[1].get(seed, "").startswith(violation) for seed in range(500))
