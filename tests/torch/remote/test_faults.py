"""Killed, hung and restarted workers and launchers."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardplan import ShardplanError
from shardplan_torch import update_rows, workers
from tests.support.builders import Table, data_parallel, make_batch, random_batch, table_wise
from tests.support.cluster import farm, states, wait_until
from tests.support.oracle import Oracle
from tests.support.remote_models import TABLES, check, cluster_of, look_up, update
from tests.support.server import wait_for

SERVING = "serving the launcher"
NEVER = 3600  # a timeout that a test would not live to see


def missed(model):
    return {table: ids.tolist() for table, ids in workers(model).missed_rows().items()}


def test_a_killed_worker_is_named_without_a_timeout_and_its_replacement_joins(running):
    model = running.shard(timeout=NEVER)
    check(model, running.oracle)
    running.workers[1].kill()
    for _ in range(3):
        with pytest.raises(ShardplanError, match="rank 1 of device group 'farm' is down") as caught:
            check(model, running.oracle)
        assert (caught.value.device_group, caught.value.rank) == ("farm", 1)
    assert states(model) == ["up", "down", "up"]
    running.start(1)
    workers(model).wait()
    for seed in range(5):
        check(model, running.oracle, seed)
    assert [running.workers[rank].log().count(SERVING) for rank in (0, 2)] == [1, 1]


def test_a_worker_killed_in_the_middle_of_its_answer_is_named_without_a_timeout(tmp_path):
    tables = [Table("wide", dim=1024)]
    with cluster_of(tmp_path, tables, {"wide": table_wise(*farm(0))}, pooled=False) as cluster:
        model = cluster.start_all().shard(timeout=NEVER)
        batch, launcher = make_batch({"wide": [[0] * 100_000]}), psutil.Process()
        before = launcher.memory_info().rss
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(lambda: [model(batch) and None for _ in range(1000)])
            # The answer's 400 MB become resident as they arrive.
            while launcher.memory_info().rss < before + 20e6 and not call.done():
                time.sleep(0.001)
            cluster.workers[0].kill()
            with pytest.raises(ShardplanError, match="connection was lost"):
                call.result()


def test_a_hung_worker_times_out_and_its_late_answer_reaches_nobody(running):
    model = running.shard(timeout=3)
    running.workers[0].hang()
    with ThreadPoolExecutor(3) as threads:
        for call in [threads.submit(check, model, running.oracle, seed) for seed in range(3)]:
            with pytest.raises(ShardplanError, match=r"rank 0 .* did not answer within 3 s"):
                call.result()
    assert states(model) == ["down", "up", "up"]
    running.workers[0].resume()
    workers(model).wait()
    for seed in range(3, 9):
        check(model, running.oracle, seed)


def test_all_ranks_are_asked_before_any_has_answered(running, monkeypatch):
    monkeypatch.setattr("shardplan_torch._remote.launcher.links._HEARTBEAT_S", NEVER)
    model = running.shard()
    processes = [psutil.Process(worker.pid) for worker in running.workers.values()]
    for worker in running.workers.values():
        worker.hang()
    batch = make_batch({table.name: [list(range(100))] * 8 for table in TABLES})
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(model, batch)
        # A stopped process reads nothing, so what gloo sends waits in its socket:
        # at least 48 bytes each for the request, an answer and the receipt.
        wait_for(lambda: all(_unread_bytes(process) >= 3 * 48 for process in processes))
        assert not call.done()
        for worker in running.workers.values():
            worker.resume()
        running.oracle.check(call.result(), batch)


def _unread_bytes(process):
    ends = {(c.laddr.port, c.raddr.port) for c in process.net_connections() if c.raddr}
    with open("/proc/net/tcp") as table:
        rows = [line.replace(":", " ").split() for line in table][1:]
    return sum(int(row[7], 16) for row in rows if (int(row[2], 16), int(row[4], 16)) in ends)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_copied_table_is_served_until_its_last_copy_is_gone(tmp_path, pooled):
    tables = TABLES[-1:]
    placements = {"copies": data_parallel(*farm(0, 1, 2))}
    with cluster_of(tmp_path, tables, placements, pooled=pooled) as cluster:
        model = cluster.start_all().shard(output="gathered" if pooled else "sharded")
        for rank in (1, 0):
            cluster.workers[rank].kill()
            check(model, cluster.oracle, rank, tables=tables)
        cluster.workers[2].kill()
        with pytest.raises(ShardplanError, match="device group 'farm' is down"):
            check(model, cluster.oracle, tables=tables)
        cluster.start(1)
        wait_until(model, "down", "up", "down")
        check(model, cluster.oracle, tables=tables)


def test_a_hung_copy_is_done_without_and_not_used_while_it_lacks_an_update(running):
    model = running.shard(timeout=3)
    running.workers[2].hang()
    check(model, running.oracle)
    update(model, running.oracle, "copies", list(range(100)))
    running.workers[2].resume()
    wait_until(model, "up", "up", "behind")
    check(model, running.oracle)
    update(model, running.oracle, "copies", list(range(100)), seed=1)
    assert states(model) == ["up"] * 3
    check(model, running.oracle)


def test_a_restarted_worker_is_refused_until_its_updates_are_replayed(running):
    model = running.shard()
    update(model, running.oracle, "rows", [5, 25, 26, 70])
    update(model, running.oracle, "columns", [9])
    running.restart(1)
    wait_until(model, "up", "behind", "up")
    assert missed(model) == {":rows": [25, 26], ":columns": [9]}
    for table, ids, left in [("rows", [25], 3), ("columns", [9], 2), ("rows", [26, 27], 1)]:
        with pytest.raises(ShardplanError, match=rf"rank 1 .* missed updates of {left} row"):
            check(model, running.oracle)
        update(model, running.oracle, table, ids, seed=left)
    assert missed(model) == {}
    check(model, running.oracle, size=400)


def test_accepting_a_loss_sets_those_rows_back_on_every_rank(running):
    model, expected = running.shard(), Oracle(running.build())
    for table, ids in [("rows", [25]), ("columns", [9]), ("copies", list(range(50)))]:
        update(model, running.oracle, table, ids)
    update(model, expected, "rows", [5, 70])
    update(model, expected, "whole", [1])
    running.restart(1)
    wait_until(model, "up", "behind", "up")
    assert set(workers(model).accept_loss()) == {":rows", ":columns", ":copies"}
    check(model, expected, size=400)
    running.restart(1).says(SERVING)
    wait_until(model, "up", "up", "up")
    check(model, expected, size=400)


def test_a_worker_that_only_lost_its_link_keeps_its_updates(running):
    model = running.shard(timeout=3)
    update(model, running.oracle, "whole", list(range(100)))
    running.workers[0].hang()
    wait_for(lambda: states(model)[0] == "down")
    running.workers[0].resume()
    wait_until(model, "up", "up", "up")
    check(model, running.oracle)


def test_an_update_for_a_rank_that_is_down_changes_nothing(running):
    model = running.shard()
    running.workers[1].kill()
    with pytest.raises(ShardplanError, match="rank 1 of device group 'farm' is down"):
        update_rows(model, "rows", list(range(100)), torch.ones(100, 16))
    running.start(1)
    wait_until(model, "up", "up", "up")
    check(model, running.oracle)


def test_an_update_that_a_rank_dies_in_is_reported_and_owed(running):
    model = running.shard()
    running.workers[2].hang()
    with ThreadPoolExecutor(2) as threads:
        # The lookup waits for the hung copy, and the update, past its checks, for the lookup.
        lookup = threads.submit(model, random_batch(TABLES, 8))
        wait_for(
            lambda: any("owner=0" not in repr(lock) for lock in model.engine.host.gate._readers)
        )
        writing = threads.submit(update, model, running.oracle, "columns", [4, 5])
        wait_for(lambda: "owner=0" not in repr(model.engine.host.gate._entrance))
        running.workers[0].kill()
        running.workers[2].resume()
        with pytest.raises(ShardplanError, match=r"rank 0 .* missed this update"):
            writing.result()
        lookup.exception()
    running.start(0)
    wait_until(model, "behind", "up", "up")
    assert missed(model) == {":columns": [4, 5]}


def test_a_second_worker_stands_by_and_the_first_cannot_return_with_old_rows(running):
    model, first = running.shard(timeout=3), running.workers[0]
    update(model, running.oracle, "whole", [1])
    second = running.start(0)
    second.says("loaded")
    first.hang()
    wait_until(model, "behind", "up", "up")
    update(model, running.oracle, "whole", [1], seed=1)
    first.resume()
    second.kill()
    first.says(SERVING, times=2)
    wait_until(model, "behind", "up", "up")
    assert missed(model) == {":whole": [1]}


def test_a_restarted_launcher_finds_the_workers_and_starts_from_the_checkpoint(running):
    launcher = running.launcher()
    for table in TABLES:
        launcher.call(update, running.oracle, table.name, list(range(100)))
    batch = random_batch(TABLES, 8)
    updated = launcher.call(look_up, batch)
    assert not torch.equal(updated["whole"], running.oracle(batch)["whole"])
    launcher.kill()
    check(running.shard(), running.oracle)
    assert all("back to the checkpoint's" in worker.log() for worker in running.workers.values())


def test_idle_workers_outlast_the_timeout_and_end_cleanly(running):
    model = running.shard(timeout=2)
    time.sleep(6)  # beyond the handshake's timeout too, which is the process group's own
    workers(model).wait()
    check(model, running.oracle)
    running.workers[0].signal(signal.SIGTERM)
    workers(model).close()
    running.workers[1].says("the link to the launcher ended")
    running.workers[1].signal(signal.SIGTERM)
    running.workers[2].signal(signal.SIGINT)
    for worker in running.workers.values():
        assert worker.exit_status() == 0
        assert worker.log().endswith("the worker has stopped\n")
