"""Remote ranks on loopback: `python -m benchmarks.remote [latency] [stopped] [flood] [memory]`.

Latency. One rank holds all tables (INT8, 20,000 rows), once in this process and once each in a
worker with TLS and with `--insecure`. The peer is a bare unary gRPC call with mutual TLS and the
bytes of the lookup's request and answer, to a process that does nothing else. It is made in both
of gRPC's ways, blocking and as a future, and the quicker counts. Short runs of all are interleaved.
Every process has one torch thread, and glibc's default allocator.

Stopped. Four threads call a rank of two replicas, while a publisher writes 50 changes a second. One
replica after the other is stopped for 3 s, or for longer than the timeout, and goes on.

Flood. A process opens 10,000 connections to a worker, three times, while a launcher calls it. They
send rubbish, or nothing, or show a certificate of another folder. The silent ones stay open.

Memory. Four workers, each the installed command in a process of its own, serve one model to a
launcher that has only a meta model. A peak is the kernel's high-water mark of resident memory over
loading and 200 batches. It is taken for two sizes of model, to show that the overhead is fixed.
"""

import argparse
import gc
import logging
import os
import resource
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from unittest import mock

import grpc
import psutil
import torch

from benchmarks.parts import parse_with_parts
from benchmarks.runtime import verdict
from shardplan import RankDownError
from shardplan_torch import Publisher, counters, save_weights, shard
from shardplan_torch._remote import wire
from tests.support.builders import (
    Table,
    collection,
    make_batch,
    plan_for,
    random_batch,
    row_wise,
    table_wise,
)
from tests.support.cluster import WORKER_ENVIRONMENT, Cluster, farm, replicas, topology
from tests.support.network import channel_to, host_and_port
from tests.support.remote_models import busy, cluster_of

# isort: split
import torchrec

LATENCY_TARGET = 1.3
SLOWEST_TARGET_S = 0.25
STRANGERS, FLAT = 10_000, 1.02
FIXED_OVERHEAD_MIB = 16
MIB = 2**20
# The kind, the tables, their width, and the most ids in a bag.
SHAPES = [
    ("bags", 26, 128, 20),
    ("bags", 26, 128, 1),
    ("bags", 8, 64, 4),
    ("bags", 2, 32, 4),
    ("sequences", 26, 32, 4),
]
SMALL = [Table(f"t{i}", 20_000, 64) for i in range(8)]


def echo(address, folder):
    """Answers with as many bytes as the request's first eight say."""
    pem, zeros = (folder / "credentials.pem").read_bytes(), cache(bytes)
    handler = grpc.unary_unary_rpc_method_handler(lambda x, _: zeros(int.from_bytes(x[:8])))
    server = grpc.server(
        ThreadPoolExecutor(4),
        [grpc.method_handlers_generic_handler("bare", {"call": handler})],
        options=[("grpc.max_receive_message_length", -1)],
    )
    server.add_secure_port(address, grpc.ssl_server_credentials([(pem, pem)], pem, True))
    server.start()
    server.wait_for_termination()


def median_us(contenders, batches, seconds):
    times = [[] for _ in contenders]
    stop = time.monotonic() + seconds
    while time.monotonic() < stop:
        for call, its in zip(contenders, times, strict=True):
            call(batches[-1])
            for batch in batches:
                start = time.perf_counter()
                call(batch)
                its.append(time.perf_counter() - start)
    return [statistics.median(its) * 1e6 for its in times]


def wire_bytes(model, batches):
    """The mean of the requests that the model sends, and of their answers."""
    with mock.patch.object(wire, "pack", wraps=wire.pack) as pack:
        for batch in batches:
            model(batch)
    sizes = [(len(wire.pack(*x.args)), x.args[0].answer_bytes) for x in pack.call_args_list]
    return [round(statistics.mean(each)) for each in zip(*sizes, strict=True)]


def batch_of(tables, size, seed, longest):
    if longest > 1:
        return random_batch(tables, size, seed, longest=longest)
    return make_batch({x.name: torch.randint(x.rows, (size, 1)).tolist() for x in tables})


def bare_calls(channel, out, back):
    call, request = channel.unary_unary("/bare/call"), back.to_bytes(8).ljust(out)
    call(request, 60, wait_for_ready=True)
    return lambda _: call(request, 10), lambda _: call.future(request, 10).result()


def latency(folder, options):
    print(
        "| Module | Batch | Out / back, KiB | Local µs | Remote µs | Bare µs | Remote ÷ bare "
        "| (Remote - local) ÷ bare | TLS ÷ `--insecure` |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    ratios = []
    for kind, count, dim, longest in SHAPES:
        tables = [Table(f"t{i}", 20_000, dim) for i in range(count)]
        build = partial(collection, tables, kind == "bags")
        source = build()
        here, there = (
            plan_for(source, {table.name: table_wise(place) for table in tables}, topology())
            for place in (0, *farm(0))
        )
        with Cluster(tempfile.mkdtemp(dir=folder), build, there) as cluster:
            secure = cluster.connect([cluster.listen(0)])
            plain = cluster.connect([cluster.listen(0, "--insecure")], tls=False)
            cluster.run(echo, address := cluster.free_address(), cluster.weights)
            models, channel = (
                (shard(source, here), secure, plain),
                channel_to(address, cluster.weights),
            )
            for size in (64, 1024):
                batches = [batch_of(tables, size, seed, longest) for seed in range(6)]
                out, back = wire_bytes(secure, batches)
                contenders = [*models, *bare_calls(channel, out, back)]
                local, remote, insecure, *bare = median_us(contenders, batches, options.seconds)
                ratios.append(remote / min(bare))
                ids = "1 id" if longest == 1 else f"0 to {longest} ids"
                print(
                    f"| {kind} of {ids}, {count} x {dim} | {size} | {out >> 10:,} / {back >> 10:,} "
                    f"| {local:,.0f} | {remote:,.0f} | {min(bare):,.0f} | {ratios[-1]:.2f} "
                    f"| {(remote - local) / min(bare):.2f} | {remote / insecure:.2f} |",
                    flush=True,
                )
            channel.close()
    met = sum(ratio <= LATENCY_TARGET for ratio in ratios)
    print(f"\nAt most {LATENCY_TARGET:g} bare calls: ", end="")
    print(f"{verdict(met == len(ratios))} ({met} of {len(ratios)} cases hold).\n")


class Calls:
    """Each `step` is one call of the model, timed."""

    def __init__(self, model):
        self.model, self.batch, self.times, self.failed = model, random_batch(SMALL, 64), [], 0

    def step(self):
        start = time.perf_counter()
        try:
            self.model(self.batch)
        except RankDownError:
            self.failed += 1
        self.times.append(time.perf_counter() - start)


def one_rank(folder):
    placements = {table.name: table_wise(*farm(0)) for table in SMALL}
    return cluster_of(tempfile.mkdtemp(dir=folder), SMALL, placements)


def publish(folder, seconds):
    publisher, stop = Publisher(folder), time.monotonic() + seconds
    while time.monotonic() < stop:
        publisher.publish({"t0": (torch.randperm(20_000)[:100], torch.rand(100, 64))})
        time.sleep(0.02)


def stopped(folder, _):
    pauses = [3, 3, 12, 3, 3, 12]
    with one_rank(folder) as cluster:
        pair = [cluster.listen(0) for _ in range(2)]
        calls = Calls(cluster.connect(pair, timeout=10))
        replicas(calls.model, 2)
        cluster.run(publish, cluster.weights, 2 * sum(pauses))
        gc.collect()
        gc.freeze()  # a full collection of torch's objects takes 0.2 s, with workers or without
        with busy(calls.step, threads=4):
            for turn, seconds in enumerate(pauses):
                time.sleep(2)
                pair[turn % 2].hang()
                time.sleep(seconds)
                pair[turn % 2].resume()
        version = counters(calls.model)["version"]
    times = sorted(calls.times)
    print(
        "| Calls | Failed | Median ms | p99 | Slowest | Changes served |\n|--:|--:|--:|--:|--:|--:|"
    )
    each = [f"{1e3 * times[int(part * (len(times) - 1))]:.1f}" for part in (0.5, 0.99, 1)]
    print(f"| {len(times):,} | {calls.failed} | {' | '.join(each)} | {version:,} |\n")
    is_met = not calls.failed and times[-1] < SLOWEST_TARGET_S
    print(f"No failed call, and the slowest under {SLOWEST_TARGET_S} s: {verdict(is_met)}.\n")


def strangers(address, other_folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    context.load_cert_chain(other_folder / "credentials.pem")
    silent = []
    for number in range(STRANGERS):
        connection = socket.create_connection(host_and_port(address), 10)
        if number % 3 == 0:
            silent.append(connection)
            continue
        with suppress(OSError), connection:
            if number % 3 == 1:
                connection.sendall(os.urandom(2000))
            else:
                with context.wrap_socket(connection) as secured:
                    secured.recv(1)
        time.sleep(0.001)  # or the silent ones would keep nearly all others from the handshake
    time.sleep(6)


def flood(folder, _):
    with one_rank(folder) as cluster:
        save_weights(cluster.build(), other := cluster.folder / "other")
        calls = Calls(cluster.connect([worker := cluster.listen(0)], timeout=10))
        with busy(calls.step):
            time.sleep(2)
            sizes = resident_mib([worker.pid])
            for _ in range(3):
                assert cluster.run(strangers, worker.address, other).exit_status() == 0
                sizes += [psutil.Process(worker.pid).memory_info().rss / MIB]
        is_alive, lines = worker.is_alive(), len(worker.log().splitlines())
        cluster.connect([worker])(calls.batch)
    print("| Calls | Failed | Lines of log | Worker MiB, before and after each 10,000 |")
    memory = ", ".join(f"{size:.0f}" for size in sizes)
    print(f"|--:|--:|--:|--:|\n| {len(calls.times):,} | {calls.failed} | {lines} | {memory} |\n")
    is_met = is_alive and not calls.failed and lines < 50 and sizes[-1] <= FLAT * sizes[1]
    print(f"No crash, no failed call, flat memory and a short log: {verdict(is_met)}.\n")


def resident_mib(pids):
    gc.collect()
    return [psutil.Process(pid).memory_info().rss / MIB for pid in pids]


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def serve_with_four_workers(folder, rows):
    """Each worker's share and peak, and what the launcher grew by."""
    tables = [Table(f"t{i}", rows, 128, "FP32") for i in range(8)]
    configs = [table.config(pooled=True) for table in tables]
    save_weights(torchrec.EmbeddingBagCollection(configs), folder / "weights")
    meta = partial(torchrec.EmbeddingBagCollection, configs, device=torch.device("meta"))
    placements = {table.name: table_wise(*farm(i % 4)) for i, table in enumerate(tables[:4])}
    placements |= {table.name: row_wise(*farm(0, 1, 2, 3)) for table in tables[4:]}
    plan = plan_for(meta(), placements, topology(4), data_type="FP32")
    batch = random_batch(tables, 256)
    with Cluster(folder, meta, plan) as cluster, ExitStack() as started:
        pids = []
        for rank in range(4):
            command = [sys.executable, "-m", "shardplan_api", *cluster.arguments(rank=rank)]
            process = started.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            started.callback(process.terminate)
            pids.append(process.pid)
        (before,) = resident_mib([os.getpid()])
        model = cluster.shard()
        for _ in range(200):
            model(batch)
        shares = [rank.weight_bytes / MIB for rank in plan.ranks if rank.device_group == "farm"]
        return shares, [peak_mib(pid) for pid in pids], resident_mib([os.getpid()])[0] - before


def memory(folder, options):
    print("| Model MiB | A worker's share | Its peak, worst of 4 | Overhead | Launcher's growth |")
    print("|--:|--:|--:|--:|--:|")
    overheads = []
    for model_mib in (options.model_mib // 16, options.model_mib):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            shares, peaks, growth = serve_with_four_workers(Path(own), model_mib * MIB // 4096)
        overheads.append(max(peak - share for peak, share in zip(peaks, shares, strict=True)))
        print(
            f"| {sum(shares):,.0f} | {max(shares):,.0f} | {max(peaks):,.0f} "
            f"| {overheads[-1]:,.0f} | {growth:,.0f} |",
            flush=True,
        )
    fixed = overheads[1] <= overheads[0] + FIXED_OVERHEAD_MIB
    print(f"\nThe same overhead, within {FIXED_OVERHEAD_MIB} MiB: {verdict(fixed)}.\n")


def main():
    parts = {part.__name__: part for part in (latency, stopped, flood, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3, help="for each case of latency")
    parser.add_argument("--model-mib", type=int, default=2048, help="the larger model")
    options = parse_with_parts(parser, parts)
    os.environ.update(WORKER_ENVIRONMENT)
    torch.set_num_threads(1)
    logging.getLogger("shardplan.remote").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
