"""A plan that is being served on this machine, with its workers on loopback, and its timing."""

import logging
import multiprocessing
import os
import resource
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from shardplan import Plan, RankDownError, Request, ShardplanError
from shardplan._schema import RankId
from shardplan_torch._bench.dense_work import dense_work
from shardplan_torch._bench.made_up import MadeUpWeights
from shardplan_torch._bench.traffic import draw_batches
from shardplan_torch._fused.row_order import Orders
from shardplan_torch._layout import remote_ranks
from shardplan_torch._remote.tls import FILES
from shardplan_torch._remote.worker.run import RunningWorker, WorkerOptions
from shardplan_torch._serving.shard import shard
from shardplan_torch._serving.workers import workers
from shardplan_torch._sources.source import WeightSource
from shardplan_torch._store.credentials import new_identity
from shardplan_torch._store.folder import Folder, path_of
from shardplan_torch._store.opening import open_folder
from shardplan_torch._torchrec.stand_ins import stand_ins

#: One call's batches: one for each module.
Call = Sequence[KeyedJaggedTensor]

_FORKS = multiprocessing.get_context("forkserver")
_FEWEST_CALLS, _MOST_CALLS = 7, 2000
_MOST_WANTED, _MOST_IDS = 100_000, 50_000_000
_CALL_TIMEOUT_S = 120


class Served:
    """A plan's sharded modules. Any request with the plan's tables gives traffic for them."""

    def __init__(self, plan: Plan, model: torch.nn.Module, worker_pids: Sequence[int] = ()) -> None:
        self.worker_pids = worker_pids
        self.modules: list[Any] = [model.get_submodule(m.path) for m in plan.request.model.modules]
        self.orders = {module.spec.path: module.engine.rows.orders for module in self.modules}
        self.busy_share = 1.0  # of the last timed calls, in which this process was at work
        ranks = [rank for module in self.modules for rank in module.engine.ranks.values()]
        devices = {*(rank.device for rank in ranks), *(module.device for module in self.modules)}
        self.gpus = sorted((device for device in devices if device.type == "cuda"), key=str)

    def __call__(self, call: Call) -> list[Any]:
        """The modules' outputs, once they are on their devices."""
        outputs = [module(batch) for module, batch in zip(self.modules, call, strict=True)]
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        return outputs

    def each_us(
        self, calls: Iterable[Call], seconds: float = float("inf"), in_a_model: bool = False
    ) -> list[float]:
        """The time of each call, until there are no more or so many seconds have passed. With
        `in_a_model`, dense layers run before each."""
        times, busy_s = list[float](), 0.0
        with torch.inference_mode():
            deadline = time.perf_counter() + seconds
            for call in calls:
                if in_a_model:
                    dense_work()
                used, start = time.process_time(), time.perf_counter()
                outputs = self(call)
                times.append(1e6 * ((end := time.perf_counter()) - start))
                busy_s += time.process_time() - used
                del outputs
                if end > deadline and len(times) >= _FEWEST_CALLS:
                    break
        self.busy_share = 1e6 * busy_s / max(sum(times), 1)
        return times

    def latencies_us(self, calls: Sequence[Call], seconds: float) -> list[float]:
        """The time of each call as a model sees it, as they are made in turn for so many
        seconds."""
        self.each_us(calls[-1:])
        return self.each_us(cycle(calls), seconds, in_a_model=True)

    def calls_per_s(
        self, calls: Sequence[Call], seconds: float, callers: int, once: bool = False
    ) -> float:
        """With so many threads calling at once. With `once`, no call is made a second time."""
        turns = [
            calls[n::callers] if once else islice(cycle(calls), n, None) for n in range(callers)
        ]
        start = time.perf_counter()
        with ThreadPoolExecutor(callers) as threads:
            done = sum(map(len, threads.map(self.each_us, turns, [seconds] * callers)))
        return done / (time.perf_counter() - start)


def draw_calls(
    request: Request,
    ids: int,
    rng: np.random.Generator,
    orders: Mapping[str, Orders] | None = None,
    wanted: int = 0,
) -> list[Call]:
    """Calls with about so many ids in all, so that few of their rows are still in a cache. There
    are more if more are `wanted`, as far as memory allows."""
    each = request.batch_size * sum(max(table.mean_ids, 1) for _, table in request.model.tables())
    count = min(max(int(ids / each), _FEWEST_CALLS + 1), _MOST_CALLS)
    count = max(count, min(wanted, int(_MOST_IDS / each), _MOST_WANTED))
    batches = (
        draw_batches(m, request.batch_size, count, rng, (orders or {}).get(m.path))
        for m in request.model.modules
    )
    return list(zip(*batches, strict=True))


def bytes_read() -> int:
    """What this process has read from disks. The system counts it in blocks of 512 bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def source_of(weights: Folder | None) -> WeightSource:
    return MadeUpWeights() if weights is None else open_folder(weights, "bench")


@contextmanager
def served(
    plan: Plan, weights: Folder | None = None, emulate: bool = False, threads: int | None = None
) -> Iterator[Served]:
    """With no `weights`, the rows are made up. The workers end with it."""
    modules = plan.request.model.modules
    options: dict[str, Any] = {"emulate": emulate, "threads": threads, "timeout": _CALL_TIMEOUT_S}
    options["output"] = "sharded" if all(m.output == "sharded" for m in modules) else "gathered"
    options["weights"] = source_of(weights)
    processes = []
    with ExitStack() as stack:
        if places := remote_ranks(plan):
            options["rendezvous"] = _free_address()
            options["tls"] = tls = Path(stack.enter_context(TemporaryDirectory()))
            for name, content in zip(FILES, new_identity()[:3], strict=True):
                (tls / name).write_bytes(content)
            own = WorkerOptions(rendezvous=options["rendezvous"], emulate=emulate, tls=tls)
            arguments = [(plan, weights, place, own) for place in places]
            processes = [stack.enter_context(_worker(*each)) for each in arguments]
            for place, (process, loaded) in zip(places, processes, strict=True):
                try:
                    if error := loaded.recv():
                        raise error
                except EOFError:
                    process.join()
                    raise RankDownError(
                        *place, f"its worker ended with {process.exitcode}"
                    ) from None
        model = shard(stand_ins(modules), plan, **options)
        if places:
            stack.callback(workers(model).close)
        serving = Served(plan, model, [process.pid or 0 for process, _ in processes])
        del model
        try:
            yield serving
        finally:
            serving.modules.clear()


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "{}:{}".format(*listener.getsockname())


@contextmanager
def _worker(*arguments: Any) -> Iterator[tuple[BaseProcess, Any]]:
    """A worker process, and a pipe on which it sends None once it has loaded, or its error."""
    _FORKS.set_forkserver_preload([__name__])
    loaded, report = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_work, args=(report, *arguments), daemon=True)
    process.start()
    report.close()
    try:
        yield process, loaded
    finally:
        process.kill()
        process.join()


def _work(
    report: Any, plan: Plan, weights: Folder | None, place: RankId, options: WorkerOptions
) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    logging.getLogger("shardplan.remote").setLevel(logging.ERROR)  # its link is meant to end
    try:
        worker = RunningWorker(
            plan, path_of(weights) if weights else MadeUpWeights(), place, options
        )
    except ShardplanError as error:
        report.send(error)
    else:
        report.send(None)
        worker.wait(lambda: False)
