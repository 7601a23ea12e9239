"""A launcher and workers on hosts of their own: network namespaces, with no way out."""

import subprocess
import uuid
from contextlib import ExitStack

import pytest

from shardplan import ShardplanError
from tests.support.cluster import states, wait_until
from tests.support.remote_models import check, cluster_of

# From the range kept for benchmarking networks (RFC 2544).
LAUNCHER = "198.18.0.1"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """The launcher's host has a bridge, with the port `cableN` to the host of worker N."""
    names = [f"shardplan-{uuid.uuid4().hex[:8]}" for _ in range(4)]
    hub, *spokes = names
    with ExitStack() as made:
        try:
            for name in names:
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
                ip("-n", name, "link", "set", "lo", "up")
            ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
            ip("-n", hub, "address", "add", f"{LAUNCHER}/24", "dev", "switch")
            for rank, name in enumerate(spokes):
                peer = "peer", "name", "eth0", "netns", name
                ip("-n", hub, "link", "add", f"cable{rank}", "up", "type", "veth", *peer)
                ip("-n", hub, "link", "set", f"cable{rank}", "master", "switch")
                ip("-n", name, "address", "add", f"198.18.0.{10 + rank}/24", "dev", "eth0")
                ip("-n", name, "link", "set", "eth0", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield names


def listening(host):
    lines = ip("netns", "exec", host, "ss", "--no-header", "--listening", "--tcp", "--numeric")
    hosts = (line.split()[3].rpartition(":")[0] for line in lines.splitlines())
    return {host.strip("[]").removeprefix("::ffff:") for host in hosts}


def test_a_link_that_is_cut_and_restored(hosts, tmp_path):
    hub, *spokes = hosts
    with cluster_of(tmp_path, rendezvous=f"{LAUNCHER}:29600") as cluster:
        for rank, host in enumerate(spokes):
            cluster.start(rank, namespace=host)
        launcher = cluster.launcher(hub, timeout=3)
        launcher.call(check, cluster.oracle)
        assert [listening(host) for host in hosts] == [{f"198.18.0.{n}"} for n in (1, 10, 11, 12)]

        # Off the bridge, packets vanish, and neither end is told.
        ip("-n", hub, "link", "set", "cable1", "nomaster")
        for seed in range(2):
            with pytest.raises(ShardplanError, match=r"rank 1 .* did not answer within 3 s"):
                launcher.call(check, cluster.oracle, seed)
        assert launcher.call(states) == ["up", "down", "up"]

        ip("-n", hub, "link", "set", "cable1", "master", "switch")
        launcher.call(wait_until, "up", "up", "up")
        for seed in range(2, 8):
            launcher.call(check, cluster.oracle, seed)


def test_an_address_of_another_host_is_refused_by_name(hosts, tmp_path):
    with cluster_of(tmp_path, rendezvous=f"{LAUNCHER}:29600") as cluster:
        worker = cluster.start(0, namespace=hosts[1], bind="198.18.0.11")
        assert worker.exit_status() == 2
        assert "--bind: 198.18.0.11 is not an address of this machine" in worker.log()
        cluster.launcher(hosts[1]).says(f"rendezvous: {LAUNCHER} is not an address of this machine")
