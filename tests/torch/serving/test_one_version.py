"""A forward call sees one version, in all its collections and dense layers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from torch import nn

from shardplan import BatchError, ModelError
from shardplan_torch import (
    Publisher,
    counters,
    load_exported,
    one_version,
    reload,
    save_weights,
    shard,
)
from shardplan_torch._ranks.local import LocalRank
from tests.support.builders import plan_for, table_wise
from tests.support.processes import wait_for
from tests.support.publishing import reaches
from tests.support.remote_models import busy
from tests.support.whole_models import (
    Towers,
    dense,
    ids_of,
    publish_all,
    rows,
    save,
    serve,
    shown,
    towers_plan,
)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "weights", 0)
    return tmp_path / "weights"


def dawdle(model):
    """Gives the owner time to get in between the two collections."""
    host = model.host
    host.look_up = lambda *work, look_up=host.look_up: (look_up(*work), time.sleep(0.002))[0]


def started(way, folder, **options):
    model = serve(folder, **options)
    if way == "exported":
        torch.export.save(
            torch.export.export(model, (ids_of(0),)), path := folder.with_name("m.pt2")
        )
        model = load_exported(path, towers_plan(), folder, **options)
    dawdle(model.tables.users if way == "exported" else model.users)
    torch._dynamo.reset()
    if way == "compiled in place":
        model.compile(fullgraph=True, backend="aot_eager")
    if way == "compiled":
        return model, torch.compile(model, fullgraph=True, backend="aot_eager")
    if way == "in a compiled function":
        return model, torch.compile(lambda batch: model(batch) * 1, backend="aot_eager")
    return model, model


WAYS = ["eager", "compiled", "compiled in place", "in a compiled function", "exported"]


@pytest.mark.parametrize("way", WAYS)
def test_no_call_mixes_two_folders_across_reloads(folder, tmp_path, way):
    save(other := tmp_path / "other", 1)
    (model, call), seen = started(way, folder), []
    shown(call)
    with busy(lambda: seen.append(tuple(shown(call))), threads=2):
        for value in (1, 0) * 5:
            reload(model, weights=other if value else folder)
            wait_for(lambda value=value: seen and seen[-1][0] == value)
    assert set(seen) == {(0,) * 4, (1,) * 4}


@pytest.mark.parametrize("way", WAYS)
def test_no_call_sees_a_part_of_a_change(folder, way):
    (model, call), seen, publisher = started(way, folder, follow=True), [], Publisher(folder)
    shown(call)
    with busy(lambda: seen.append(shown(call)), threads=2):
        for value in range(1, 11):
            reaches(model, publisher.publish(rows(value), dense(value)))
    assert all(len(set(each)) == 1 for each in seen)
    assert shown(call) == [10] * 4


def test_a_compiled_sequential_holds_the_gate_too(tmp_path):
    def build(value):
        model = nn.Sequential(nn.Embedding(2, 16), nn.Linear(16, 1))
        return model.apply(lambda m: [nn.init.constant_(x, value) for x in m.parameters()])

    for value in (1, 2):
        save_weights(build(value), tmp_path / str(value))
    plan = plan_for(build(1), {"0": table_wise(0)})
    dawdle((model := shard(build(1), plan, weights=tmp_path / "1"))[0])
    torch._dynamo.reset()
    call, seen = torch.compile(model, fullgraph=True, backend="eager"), set()
    call(torch.tensor([0]))
    with busy(lambda: seen.add(call(torch.tensor([0])).item())):
        for value in (2, 1) * 5:
            reload(model, weights=tmp_path / str(value))
            time.sleep(0.005)
    assert seen == {17, 66}


def test_another_entry_point_takes_one_line(folder):
    model, values = serve(folder, follow=True), count(1)

    @one_version(model)
    def predict():
        first = model.users(ids_of(0)).values()[0, 0]
        time.sleep(0.02)
        return {first.item(), *model.forward(ids_of(0))[0].tolist()}

    with busy(lambda: publish_all(folder, next(values))):
        answers = [predict() for _ in range(15)]
    assert {len(answer) for answer in answers} == {1}
    assert len(set().union(*answers)) > 1


def test_an_error_in_a_call_releases_the_gate(folder):
    model = serve(folder, follow=True)
    with pytest.raises(BatchError):
        model(ids_of(99))
    reaches(model, publish_all(folder, 1))


def test_a_reload_from_inside_a_call_is_refused(folder):
    model = serve(folder)
    with one_version(model), pytest.raises(ModelError, match="would wait for ever"):
        reload(model)


def test_a_call_may_hand_its_lookups_to_other_threads(folder):
    class Parallel(Towers):
        def forward(self, batch):
            time.sleep(0.01)
            return pool.submit(super().forward, batch).result()

    model = shard(Parallel(), towers_plan(), weights=folder, follow=True)
    with ThreadPoolExecutor(2) as pool, busy(lambda: shown(model), threads=2):
        for value in (1, 2, 3):
            reaches(model, publish_all(folder, value))


def test_a_long_call_delays_a_change_and_not_the_other_calls(folder):
    model, answered = serve(folder, follow=True), threading.Semaphore(0)
    with busy(lambda: (shown(model), answered.release(), time.sleep(0.01))):
        with one_version(model):
            publish_all(folder, 1)
            assert all(answered.acquire(timeout=30) for _ in range(60))
            assert shown(model) == [0] * 4
        reaches(model, 1)


def test_after_an_error_in_writing_rows_it_stays_where_it_was(folder, monkeypatch, caplog):
    def write_rows(*arguments, write_rows=LocalRank.write_rows):
        if next(writes) % 4 == 1:  # each second table, and never the undoing
            raise RuntimeError("out of memory")
        write_rows(*arguments)

    model, writes = serve(folder, follow=True), count()
    with monkeypatch.context() as patch:
        patch.setattr(LocalRank, "write_rows", write_rows)
        publish_all(folder, 1)
        wait_for(lambda: "out of memory" in caplog.text)
        assert (shown(model), counters(model)["version"], counters(model)["lag"]) == ([0] * 4, 0, 1)
    reaches(model, 1)
    assert shown(model) == [1] * 4
