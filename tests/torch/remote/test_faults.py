"""Killed, hung and restarted workers and launchers."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shardplan import ShardplanError
from shardplan_torch import counters, update_rows, workers
from tests.support.builders import Table, data_parallel, make_batch, random_batch, table_wise
from tests.support.cluster import farm, states, wait_until
from tests.support.processes import wait_for
from tests.support.remote_models import TABLES, check, cluster_of, look_up

SERVING = "serving the launcher"
NEVER = 3600  # a timeout that a test would not live to see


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
    tables = [Table("wide", dim=1024, data_type="FP32")]
    with cluster_of(tmp_path, tables, {"wide": table_wise(*farm(0))}, pooled=False) as cluster:
        model = cluster.start_all().shard(timeout=NEVER)
        batch, launcher = make_batch({"wide": [[0] * 50_000]}), psutil.Process()
        before = launcher.memory_info().rss
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(lambda: [model(batch) and None for _ in range(1000)])
            # The answer's 200 MB become resident as they arrive.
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
    monkeypatch.setattr("shardplan_torch._remote.launcher.link.HEARTBEAT_S", NEVER)
    model = running.shard()
    processes = [psutil.Process(worker.pid) for worker in running.workers.values()]
    for worker in running.workers.values():
        worker.hang()
    batch = make_batch({table.name: [list(range(100))] * 8 for table in TABLES})
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(model, batch)
        # A stopped process reads nothing, so its 400 ids or more wait in its socket.
        wait_for(lambda: all(_unread_bytes(process) >= 400 * 4 for process in processes))
        assert not call.done()
        for worker in running.workers.values():
            worker.resume()
        running.oracle.check(call.result(), batch)


def _unread_bytes(process):
    ends = {(c.laddr.port, c.raddr.port) for c in process.net_connections() if c.raddr}
    with open("/proc/net/tcp6") as table:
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


def test_a_hung_copy_is_done_without_and_rejoins(running):
    model = running.shard(timeout=3)
    running.workers[2].hang()
    check(model, running.oracle)
    running.workers[2].resume()
    wait_until(model, "up", "up", "up")
    check(model, running.oracle)


def test_a_worker_takes_no_update_and_no_other_rank_is_changed(running):
    model = running.shard()
    with pytest.raises(ShardplanError, match=r"'rows' has a shard in a worker.*publish_rows"):
        update_rows(model, "rows", list(range(100)), torch.ones(100, 16))
    check(model, running.oracle, size=400)


def test_a_second_worker_at_a_rendezvous_is_a_replica(running):
    model, first = running.shard(), running.workers[0]
    running.start(0).says(SERVING)
    wait_for(lambda: counters(model)["replicas_up"] == 4)
    first.kill()
    check(model, running.oracle)


def test_a_restarted_launcher_finds_the_workers(running):
    launcher, batch = running.launcher(), random_batch(TABLES, 8)
    running.oracle.check(launcher.call(look_up, batch), batch)
    launcher.kill()
    check(running.shard(), running.oracle)


def test_idle_workers_outlast_the_timeout_and_end_cleanly(running):
    model = running.shard(timeout=2)
    time.sleep(6)  # beyond that of a TLS handshake too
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
