"""Workers of a disk group."""

from functools import partial

import psutil

from tests.support.builders import collection, plan_for
from tests.support.cluster import Cluster, topology
from tests.support.oracle import Oracle
from tests.support.processes import wait_for
from tests.support.publishing import compact, publish, reaches
from tests.support.remote_models import MIXED, TABLES, check


def test_they_serve_from_the_file_and_follow_it_or_say_which_table_lacks_it(tmp_path):
    def mapped(worker):
        maps = psutil.Process(worker.pid).memory_maps()
        return [x.anonymous for x in maps if x.path.startswith(str(cluster.weights))]

    build, groups = partial(collection, TABLES), topology()
    groups["device_groups"][-1]["storage"] = "disk"
    with Cluster(tmp_path, build, plan_for(build(), MIXED, groups)) as cluster:
        lost = cluster.listen(0, weights=tmp_path / "nowhere")
        fleet, oracle = [cluster.listen(rank) for rank in range(3)], Oracle(build())
        model = cluster.connect(fleet)
        assert "on disk" in fleet[0].log()
        assert mapped(fleet[0]) == [0]
        reaches(model, publish(cluster.weights, oracle, "whole", [3, 99]))
        check(model, oracle)
        assert sum(mapped(fleet[0])) > 0
        compact(cluster.weights)
        wait_for(lambda: mapped(fleet[0]) == [0])
        check(model, oracle)
        assert lost.exit_status() != 0
        assert "table 'whole' of module '', and 2 more, cannot be served from disk" in lost.log()
