"""No test here judges a time. benchmarks/predictions.py holds predictions against the clock."""

import os
from functools import cache
from itertools import islice

import numpy as np
import pytest
import yaml

from shardplan import Request, Topology, evaluate
from shardplan_api._cli import calibrate, main
from shardplan_torch._calibrate.fit import Sample, fit
from shardplan_torch._calibrate.probes import probes

MACHINE = {
    "call_us": 80.0,
    "output_us": 1.0,
    "feature_us": 0.9,
    "bag_ns": 11.0,
    "id_ns": 3.0,
    "element_ns": 0.04,
    "unpack_ns": 0.15,
    "cache_bytes": 4 << 20,
    "cache_reach": 16,
    "miss_ns": 70.0,
    "read_gb_per_s": 4.0,
    "write_gb_per_s": 6.0,
    "route_ns": 14.0,
    "message_us": 500.0,
    "worker_us": 120.0,
}
LOOPBACK = {"network_link": {"latency_us": 0, "gb_per_s": 1e9}}
TOPOLOGY = """
device_groups:
  - {name: gpu, compute_device: cuda, memory: 16GiB, hardware: {preset: t4, launch_us: 7}}
  - name: host
    compute_device: cpu
    world_size: 2
    memory: 64GiB
    hardware: {network_link: {latency_us: 3, gb_per_s: 4}}
  - {name: nvme, compute_device: cpu, memory: 4TiB, storage: disk, page_cache: 8GiB}
"""
QUICK = ["calibrate", "--seconds", "0", "--memory-mib", "2"]


@pytest.fixture(scope="module", autouse=True)
def _one_measurement():
    """The first test that times this machine's lookups does so for all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "_measure", cache(calibrate._measure))
        yield


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code


def on_machine(probe, request, figures=MACHINE):
    data = request.model_dump()
    data["topology"]["device_groups"][0]["hardware"] = figures | LOOPBACK
    return probe._replace(requests=[Request.parse(data)]).plan()


def test_the_fit_recovers_a_known_machine_despite_busy_moments():
    samples = []
    for index, probe in enumerate(islice(probes(1 << 30, seed=0), 32)):
        for request in probe.requests:
            plan, slowdown = on_machine(probe, request), 3 if index % 15 == 7 else 1
            remote = request.topology.device_groups[0].remote
            times = slowdown * plan.latency_us, slowdown * plan.gather_us if remote else None
            samples.append(Sample(request, probe.splits, *times))
    figures, error = fit(samples)
    assert error < 0.05

    def errors(hardware):
        unseen = [(p, p.requests[0]) for p in islice(probes(1 << 30, seed=1), 24)]
        return [
            abs(on_machine(*u, hardware).latency_us / on_machine(*u).latency_us - 1) for u in unseen
        ]

    assert np.quantile(errors(figures), 0.9) < 0.15 < np.median(errors({}))


def test_the_figures_go_into_a_topology_and_price_a_plan(capsys):
    assert run(*QUICK) == 0
    figures = yaml.safe_load(capsys.readouterr().out)
    assert figures.keys() > MACHINE.keys()
    group = {"name": "g", "compute_device": "cpu", "memory": "1GiB", "hardware": figures}
    table = {"name": "t", "num_embeddings": 10, "embedding_dim": 8}
    request = Request(
        model={"modules": [{"kind": "embedding_bag", "tables": [table]}]},
        topology={"device_groups": [group]},
    )
    shard = {"table": "t", "rank": 0, "offsets": [0, 0], "sizes": [10, 8]}
    plan = evaluate(
        request, [{"sharding_type": "table_wise", "device_group": "g", "shards": [shard]}]
    )
    assert plan.request.topology.group("g").hardware.id_ns == figures["id_ns"]
    assert plan.latency_us > figures["call_us"] > 0
    assert plan.figures == "measured"


def test_a_topology_gets_the_figures_in_its_cpu_groups_and_keeps_the_rest(tmp_path):
    (source := tmp_path / "in.yaml").write_text(TOPOLOGY)
    assert run(*QUICK, "--topology", source, "-o", tmp_path / "out.json") == 0
    before, after = Topology.load(source), Topology.load(tmp_path / "out.json")
    assert after.group("gpu") == before.group("gpu")
    old, new = before.group("host"), after.group("host")
    assert new.hardware != old.hardware
    assert new.hardware.network_link == old.hardware.network_link
    assert 1 <= new.cores <= os.cpu_count()
    assert new.model_copy(update={"hardware": old.hardware, "cores": None}) == old
    old, new = before.group("nvme"), after.group("nvme")
    assert (new.hardware.disk, new.hardware.measured) == (old.hardware.disk, False)
    assert new.model_copy(update={"hardware": old.hardware}) == old


def test_a_folder_gives_a_disk_group_its_figures_and_is_left_empty(tmp_path, capsys):
    (source := tmp_path / "in.yaml").write_text(TOPOLOGY)
    (folder := tmp_path / "disk").mkdir()
    status = run(*QUICK, "--topology", source, "--folder", folder, "-o", tmp_path / "out.yaml")
    assert not list(folder.iterdir())
    if status == 2 and "is it in memory" in capsys.readouterr().err:
        pytest.skip("the temporary folder is not on a disk")
    before, after = (Topology.load(x).group("nvme") for x in (source, tmp_path / "out.yaml"))
    assert after.hardware.measured
    assert after.hardware.disk != before.hardware.disk
    assert after.hardware.disk.page_us > 0


def test_bad_arguments_are_refused_before_the_minute_is_spent(tmp_path, capsys):
    (gpus := tmp_path / "gpus.yaml").write_text(TOPOLOGY.split("  - name: host")[0])
    assert run("calibrate", "-o", tmp_path / "no" / "file.yaml") == 2
    assert run("calibrate", "--topology", gpus) == 2
    assert run("calibrate", "--memory-mib", 2**40) == 2
    assert run("calibrate", "--folder", gpus) == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("cannot write", "no cpu group", "--memory-mib"))
    assert "is not a folder" in errors
