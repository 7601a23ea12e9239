"""How workers and launchers find each other, and whom they refuse."""

import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardplan import ShardplanError
from shardplan_torch import save_weights, shard, workers
from shardplan_torch._store.opening import open_weights
from tests.support.builders import collection, plan_for, random_batch, table_wise
from tests.support.cluster import farm, states, topology
from tests.support.processes import COMMANDS, FORKS, Child, as_script, wait_for
from tests.support.remote_models import MIXED, TABLES, check, cluster_of


def listening(pid):
    connections = psutil.Process(pid).net_connections()
    return {
        c.laddr.ip.removeprefix("::ffff:") for c in connections if c.status == psutil.CONN_LISTEN
    }


def other_plan(cluster):
    plan = plan_for(cluster.build(), MIXED | {"whole": table_wise(*farm(1))}, topology())
    plan.save(cluster.folder / "other.json")
    return plan


def other_weights(cluster):
    save_weights(collection(TABLES, seed=1), cluster.folder / "other")
    shutil.copy(cluster.weights / "credentials.pem", cluster.folder / "other")
    return cluster.folder / "other"


def test_the_launcher_may_start_before_some_workers_and_after_others(cluster):
    cluster.start(0).says("waiting for a launcher")
    with ThreadPoolExecutor(1) as thread:
        launch = thread.submit(cluster.shard)
        cluster.workers[0].says("serving the launcher")
        cluster.start(1)
        assert not launch.done()
        cluster.start(2)
        check(launch.result(), cluster.oracle)


def test_the_installed_command_under_torchrun_takes_its_rank_from_the_environment(tmp_path):
    placements = {"whole": table_wise(*farm(0)), "rows": table_wise(*farm(1))}
    with cluster_of(tmp_path, TABLES[:2], placements) as cluster:
        # torchrun's own store listens on every interface, so it meets itself through a file.
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path / 'torchrun'}"]
        options = [*rendezvous, "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        command = [COMMANDS / "torchrun", "--nproc-per-node=2", *options, "--no-python"]
        command += [COMMANDS / "shardplan", *cluster.arguments()]
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        torchrun = Child(tmp_path / "log", as_script, command, environment=environment)
        try:
            check(cluster.shard(), cluster.oracle, tables=TABLES[:2])
        finally:
            torchrun.terminate()
            torchrun.exit_status()
        log = torchrun.log()
        assert "farm/1: serving the launcher" in log
        assert log.count("the worker has stopped") == 2


@pytest.mark.parametrize("differs", ["plan", "weights"])
def test_a_worker_of_another_plan_or_other_weights_is_refused_with_both_named(cluster, differs):
    if differs == "plan":
        names = cluster.plan.id, other_plan(cluster).id
        worker = cluster.start(1, plan_file=cluster.folder / "other.json")
    else:
        names = [f"of {open_weights(x).version}" for x in (cluster.weights, other_weights(cluster))]
        worker = cluster.start(1, weights=cluster.folder / "other")
    message = f"the worker has {differs} {names[1]} and the launcher has {differs} {names[0]}"
    with pytest.raises(
        ShardplanError, match=f"rank 1 of device group 'farm'.*{re.escape(message)}"
    ):
        cluster.shard()
    assert worker.exit_status() == 1
    assert message in worker.log()


def test_running_workers_outlast_a_wrong_launcher_and_it_a_wrong_worker(running):
    workers(running.shard()).close()
    with pytest.raises(ShardplanError, match="refused at the handshake"):
        running.shard(plan=other_plan(running))
    model = running.shard()
    running.workers[0].kill()
    assert running.start(0, weights=other_weights(running)).exit_status() == 1
    wait_for(lambda: "the worker has weights" in (workers(model).status()[0].reason or ""))
    with pytest.raises(ShardplanError, match=r"rank 0 .* refused at the handshake"):
        check(model, running.oracle)
    running.start(0).says("serving the launcher")
    workers(model).wait()
    check(model, running.oracle)


def test_absent_workers_are_named_and_the_model_and_the_port_are_left_as_they_were(cluster):
    source = cluster.build()
    with pytest.raises(ShardplanError, match=r"rank 0 .* no worker has come to 127.* 3 ranks"):
        cluster.shard(source, connect_timeout=0.2)
    check(cluster.start_all().shard(source), cluster.oracle)


def test_a_rendezvous_has_one_launcher_until_that_is_closed_or_dropped(running):
    model = shard(running.build(), running.plan, **running.options())
    with pytest.raises(ShardplanError, match=f"{running.rendezvous} is in use"):
        running.shard()
    check(model, running.oracle)
    del model
    model = running.shard()
    workers(model).close()
    assert states(model) == ["down"] * 3
    with pytest.raises(ShardplanError, match=r"close\(\) was called"):
        check(model, running.oracle)
    check(running.shard(), running.oracle)


def test_only_the_addresses_given_are_listened_on(cluster):
    cluster.start(0)
    cluster.start(1, bind="127.0.0.2")
    cluster.start(2, rendezvous=cluster.rendezvous.replace("127.0.0.1", "localhost"))
    for options in [{}, {"bind": "127.0.0.3"}]:
        launcher = cluster.launcher(**options)
        launcher.call(check, cluster.oracle)
        assert listening(launcher.pid) == {"127.0.0.1"}
        for rank, address in enumerate(["127.0.0.1", "127.0.0.2", "127.0.0.1"]):
            assert listening(cluster.workers[rank].pid) == {address}
        assert launcher.finish() == 0


def outlive_the_main_thread(model):
    threading._shutdown()  # as Python does when the main thread returns


def test_a_rendezvous_goes_on_after_the_launchers_main_thread_has_returned(one_rank):
    launcher = one_rank.start_all().launcher()
    launcher.call(outlive_the_main_thread)
    one_rank.restart(0).says("serving the launcher")


def look_up_in_a_fork(model):
    ours, theirs = FORKS.Pipe()
    if not (pid := os.fork()):
        try:
            model(random_batch(TABLES, 2))
        except ShardplanError as error:
            workers(model).close()
            theirs.send(str(error))
        finally:
            os._exit(0)
    theirs.close()
    os.waitpid(pid, 0)
    return ours.recv()


def test_a_fork_of_the_launcher_is_refused_and_does_it_no_harm(running):
    launcher = running.launcher()
    for _ in range(5):
        assert "of which this is a fork" in launcher.call(look_up_in_a_fork)
        launcher.call(check, running.oracle)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rendezvous": None}, "rendezvous: is needed, since rank 0 of device group 'farm'"),
        ({"weights": None}, "weights: is needed"),
        *[
            ({"rendezvous": text}, "rendezvous: is HOST:PORT")
            for text in ("localhost", "localhost:0", "localhost:65536", "::1:80", "a:²", 29600)
        ],
        ({"rendezvous": "a..b:29600"}, "'a..b' is not a host"),
        ({"rendezvous": "0.0.0.0:29600"}, "would listen on every network"),
        ({"rendezvous": "[::]:29600"}, "would listen on every network"),
        ({"bind": "0"}, "bind: 0 would listen on every network"),
        ({"tls": True}, "tls: is a folder with ca.crt, tls.crt and tls.key, or False, not"),
        ({"tls": "nowhere"}, "tls: cannot read .*nowhere/tls.key: No such file"),
        ({"timeout": 0}, "timeout: is a number of seconds above 0"),
        ({"connect_timeout": float("nan")}, "connect_timeout: is a number"),
    ],
)
def test_bad_arguments_of_shard(idle, options, message):
    with pytest.raises(ShardplanError, match=message):
        idle.shard(**options)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"rank": 3}, 2, "--rank: device group 'farm' has ranks 0 to 2, not 3"),
        ({"rank": 0, "device-group": "frm"}, 2, "did you mean 'farm'?"),
        ({"rank": 0, "device-group": "host"}, 2, "not among the plan's remote groups"),
        ({"rank": 0, "rendezvous": "29600"}, 2, "--rendezvous: is HOST:PORT"),
        ({"rank": 0, "bind": "0.0.0.0"}, 2, "--bind: 0.0.0.0 would listen on every network"),
        ({"rank": 0, "tls": "nowhere"}, 2, "cannot read nowhere/tls.key"),
        ({"rank": 0, "weights": "nowhere"}, 1, "cannot open the checkpoint"),
    ],
)
def test_bad_arguments_of_the_worker(idle, options, status, message):
    worker = idle.start(**options)
    assert worker.exit_status() == status
    assert message in worker.log()
    assert "Traceback" not in worker.log()


def test_a_model_without_remote_ranks_has_no_workers(idle):
    plan = plan_for(idle.build(), {table.name: table_wise(0) for table in TABLES}, topology())
    with pytest.raises(ShardplanError, match="has no workers"):
        workers(shard(idle.build(), plan))
