"""A worker's `/healthz` and `/metrics`, and whether it is ready."""

from collections.abc import Iterator
from http.server import ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardplan_torch._counters import lookup_metrics, version_metrics
from shardplan_torch._remote.address import Address, bound
from shardplan_torch._remote.worker.inventory import Loaded
from shardplan_torch._remote.worker.worker import RankWorker


def serve_health(worker: RankWorker, address: Address) -> None:
    """Serves `/healthz` and `/metrics` in threads of their own, for as long as the process
    lives."""
    own = CollectorRegistry()
    ProcessCollector(registry=own)
    own.register(_WorkerCollector(worker))

    class Handler(MetricsHandler):
        registry, timeout = own, 10

        def do_GET(self) -> None:
            path, fault = urlsplit(self.path).path, why_not_ready(worker)
            if path == "/metrics":
                super().do_GET()
            elif path == "/healthz":
                ready = ", but ".join(filter(None, ["ready", _why_behind(worker)]))
                self._say(503 if fault else 200, fault or ready)
            else:
                self._say(404, "there are /healthz and /metrics")

        def _say(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode(errors="replace"))

    server = ThreadingHTTPServer(address, Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = bound(address, "--metrics-port")
    server.server_activate()
    Thread(target=server.serve_forever, name="shardplan: health", daemon=True).start()


def why_not_ready(worker: RankWorker) -> str | None:
    """Why the worker is not ready, if it is not. One that cannot get to the folder's current
    version is ready while it answers rightly."""
    inventory, sessions = worker.inventory, worker.inventory.attached()
    if worker.draining.is_set():
        return "draining"
    if not (worker.is_started and inventory.loaded):
        return "loading"
    answers = any(inventory.find(x.version) for x in sessions) if sessions else True
    is_whole = not all(loaded.damage for loaded in inventory.loaded)
    return None if answers and is_whole else _why_behind(worker)


def _why_behind(worker: RankWorker) -> str | None:
    for loaded in worker.inventory.loaded:
        if loaded.fault and not loaded.is_renewed:
            version, lag = _standing(loaded)
            return f"behind at version {version}, with a lag of {lag}: {loaded.fault}"
    return None


def _standing(loaded: Loaded) -> tuple[int, int]:
    version = max(loaded.replica.newest.version.number, 0)
    return version, max(loaded.follower.published - version, 0) if loaded.follower else 0


class _WorkerCollector(Collector):
    def __init__(self, worker: RankWorker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        yield from lookup_metrics(worker.tally)
        yield GaugeMetricFamily(
            "shardplan_links", "Launchers served.", len(worker.inventory.attached())
        )
        yield GaugeMetricFamily("shardplan_ready", "As /healthz.", why_not_ready(worker) is None)
        if standings := [_standing(loaded) for loaded in worker.inventory.loaded]:
            yield from version_metrics(*min(standings, key=lambda x: (x[1], x[0])))
