"""The service under load, on loopback: `python -m benchmarks.service [--seconds N] [--store URL]`.

One `shardplan serve` has a worker for each core and a queue of 16. First, while it is idle, it
plans a large request (nvidia_colossal over 64 GPUs and 16 CPU ranks, the median of three), one
of 20,000 tables over 1,024 ranks, and refuses one request past each limit.

Then 64 clients ask without a pause, but for Retry-After after a 503. A quarter send large
requests that were never seen, which keeps every worker searching; the rest send new small
requests, repeat one, fetch a plan, or send bad input. Any other answer than the expected one or
`503 busy` is a failure. A separate process asks /healthz 50 times a second. The clients share the
service's cores. Memory is resident memory, sampled twice a second; it counts as flat if its peak
in the last third of the run is within 10% of its peak in the middle third.
"""

import argparse
import http.client
import itertools
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import yaml

from tests.support.processes import as_program
from tests.support.server import Server

CLIENTS = {"new, large": 16, "new, small": 16, "repeated": 16, "fetch": 12, "bad input": 4}
MODELS = Path(__file__).parents[1] / "configs" / "models"


def request(model, gpus, cpus):
    groups = [
        {"name": "gpu", "compute_device": "cuda", "world_size": gpus, "memory": "80GiB"},
        {"name": "host", "compute_device": "cpu", "world_size": cpus, "memory": "2TiB"},
    ]
    return {"model": model, "topology": {"device_groups": groups}}


def public_model(name):
    return yaml.safe_load((MODELS / f"{name}.yaml").read_text())["model"]


def many_tables(count, rows=100_000):
    tables = [
        {"name": f"t{i}", "num_embeddings": rows * (1 + i % 97), "embedding_dim": 32 << i % 3}
        for i in range(count)
    ]
    return {"modules": [{"kind": "embedding_bag", "tables": tables}]}


def never_seen(data):
    """A function that gives this request anew each time, with no change to its difficulty."""
    text, numbers = json.dumps(data), itertools.count()
    return lambda: text.replace('"host"', f'"host{next(numbers)}"').encode()


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=180)


def ask(connection, path, body=None):
    """The reply, its content and its time. http.client takes far less of the cores than httpx."""
    started = time.perf_counter()
    connection.request("GET" if body is None else "POST", path, body, {"Accept-Encoding": "gzip"})
    reply = connection.getresponse()
    return reply, reply.read(), time.perf_counter() - started


def search_seconds(server, body):
    before = server.metric("shardplan_search_seconds_sum")
    server.http.post("/v1/plans", content=body).raise_for_status()
    return server.metric("shardplan_search_seconds_sum") - before


def past_limits():
    aliases = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    too_many = request(many_tables(50_001), 8, 1)
    return {
        "body size": " " * (33 << 20),
        "nesting": "[" * 1_000_000,
        "YAML aliases": "\n".join(["a0: &a0 [1]", *aliases]),
        "tables, as JSON": json.dumps(too_many),
        "tables, as YAML": yaml.dump(too_many, Dumper=getattr(yaml, "CSafeDumper", yaml.Dumper)),
        "ranks": json.dumps(request(many_tables(1), 10**9, 1)),
        "rows": json.dumps(request(many_tables(1, rows=10**30), 8, 1)),
    }


def time_limits(port):
    print("| Request | Status | Seconds |\n|---|---|---|")
    largest = json.dumps(request(many_tables(20_000), 1008, 16)).encode()
    reply, _, seconds = ask(connect(port), "/v1/plans", largest)
    print(f"| 20,000 tables over 1,024 ranks | {reply.status} | {seconds:.2f} |")
    verdicts, prompt = {"20,000 tables over 1,024 ranks get a plan": reply.status == 200}, []
    for name, body in past_limits().items():
        reply, _, seconds = ask(connect(port), "/v1/plans", body.encode())
        print(f"| past the limit on {name} | {reply.status} | {seconds:.3f} |")
        prompt.append(reply.status in (413, 422) and seconds < 1)
    return {**verdicts, "Past a limit, the refusal comes within a second": all(prompt)}


def client(port, seconds, path, body, expected):
    """Each reply's outcome and time."""
    results, connection, end = [], connect(port), time.monotonic() + seconds
    while time.monotonic() < end:
        try:
            reply, content, took = ask(connection, path, body())
        except (OSError, http.client.HTTPException):
            results.append(("failed", 0.0))
            connection.close()
            continue
        busy = reply.status == 503 and json.loads(content)["code"] == "busy"
        results.append(("busy" if busy else "done" if reply.status == expected else "failed", took))
        if busy:
            connection.close()
            time.sleep(int(reply.headers["Retry-After"]))
    return results


def probe_health(port, seconds):
    times, connection, end = [], connect(port), time.monotonic() + seconds
    while time.monotonic() < end:
        reply, _, took = ask(connection, "/healthz")
        assert reply.status == 200
        times.append(took)
        time.sleep(0.02)
    return times


def watch(server, seconds):
    """Rows of: MiB in the HTTP process, MiB in its workers, and searches running."""
    samples, process, end = [], psutil.Process(server.process.pid), time.monotonic() + seconds
    while time.monotonic() < end:
        workers = sum(child.memory_info().rss for child in process.children())
        running = server.metric("shardplan_jobs", task="search", state="running")
        samples.append((process.memory_info().rss / 2**20, workers / 2**20, running))
        time.sleep(0.5)
    return np.array(samples)


def run_load(server, seconds, large):
    small = never_seen(request(public_model("mlperf_dlrm_dcnv2"), 8, 1))
    repeated, port = small(), server.http.base_url.port
    stored = server.http.post("/v1/plans", content=repeated).json()["id"]
    asks = {
        "new, large": ("/v1/plans", large, 200),
        "new, small": ("/v1/plans", small, 200),
        "repeated": ("/v1/plans", lambda: repeated, 200),
        "fetch": (f"/v1/plans/{stored}", lambda: None, 200),
        "bad input": ("/v1/plans", never_seen(request({"modules": []}, 8, 1)), 422),
    }
    with ProcessPoolExecutor(1, get_context("spawn")) as prober, ThreadPoolExecutor(64) as threads:
        prober.submit(probe_health, port, 0).result()
        health = prober.submit(probe_health, port, seconds)
        start = partial(threads.submit, client, port, seconds)
        running = {kind: [start(*asks[kind]) for _ in range(n)] for kind, n in CLIENTS.items()}
        samples = watch(server, seconds)
    results = {kind: [r for one in many for r in one.result()] for kind, many in running.items()}
    return results, health.result(), samples


def report_clients(results, health):
    print("\n| Clients | Count | Answered | 503 busy | Failed | p50 ms | p99 ms |")
    print("|---|---|---|---|---|---|---|")
    for kind, replies in {**results, "/healthz": [("done", took) for took in health]}.items():
        counts = Counter(outcome for outcome, _ in replies)
        times = [took * 1000 for outcome, took in replies if outcome == "done"] or [np.nan]
        p50, p99 = np.percentile(times, [50, 99])
        print(
            f"| {kind} | {CLIENTS.get(kind, 1)} | {counts['done']} | {counts['busy']} | "
            f"{counts['failed']} | {p50:.1f} | {p99:.1f} |"
        )
    return all(outcome != "failed" for replies in results.values() for outcome, _ in replies)


def report_memory(samples):
    peaks = np.array([third.max(axis=0) for third in np.array_split(samples[:, :2], 3)])
    print("\n| Peak MiB | First third | Middle third | Last third |\n|---|---|---|---|")
    for name, row in zip(("HTTP process", "Workers"), peaks.T, strict=True):
        print(f"| {name} | {' | '.join(f'{peak:.0f}' for peak in row)} |")
    return bool((peaks[2] <= 1.1 * peaks[1]).all())


def main():
    parser = argparse.ArgumentParser(description="The service under load, on loopback.")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--store", default="plans.db", help="an empty store; by default SQLite")
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    large = never_seen(request(public_model("nvidia_colossal"), 64, 16))
    serve = ["--store", options.store, "--workers", cores, "--queue", 16]
    with tempfile.TemporaryDirectory() as folder:
        # A service of its own, since memory left over from 20,000 tables would hide a leak.
        with Server(Path(folder), start=as_program) as server:
            verdicts = time_limits(server.http.base_url.port)
        with Server(Path(folder), *serve, start=as_program) as server:
            search_s = statistics.median(search_seconds(server, large()) for _ in range(3))
            results, health, samples = run_load(server, options.seconds, large)
    verdicts["No failure other than a deliberate 503"] = report_clients(results, health)
    verdicts["Flat memory"] = report_memory(samples)
    ratio, loaded = np.percentile(health, 99) / search_s, (samples[:, 2] == cores).mean()
    print(
        f"\nOne large search takes {search_s:.2f} s on the idle service, and the p99 of /healthz "
        f"is {ratio:.3f} of that. All {cores} workers were searching in {loaded:.0%} of samples."
    )
    target = "/healthz p99 under a tenth of a large search, with every core searching"
    verdicts[target] = ratio < 0.1 and loaded >= 0.9
    print("\n| Target | Verdict |\n|---|---|")
    for target, met in verdicts.items():
        print(f"| {target} | {'met' if met else 'MISSED'} |")


if __name__ == "__main__":
    main()
