"""`shardplan worker`. The runtime is imported only when it runs."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from shardplan import InvalidRequestError, Plan
from shardplan._documents.messages import did_you_mean, shown
from shardplan._schema import RankId
from shardplan_api._cli.output import report


def worker(
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN", help="The launcher's plan.")],
    weights: Annotated[str, typer.Option(metavar="DIR", help="The launcher's folder.")],
    rendezvous: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where its one launcher listens.")
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve any number of launchers at this address."),
    ] = None,
    device_group: Annotated[
        str | None,
        typer.Option(metavar="NAME", show_default="the only one", help="A remote device group."),
    ] = None,
    rank: Annotated[
        int | None,
        typer.Option(envvar=["RANK", "SLURM_PROCID"], help="The rank in that group."),
    ] = None,
    bind: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            show_default="the one that leads to the launcher",
            help="With --rendezvous: the address at which this worker listens.",
        ),
    ] = None,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run a cuda group's rank on the CPU.")
    ] = False,
    mmap: Annotated[
        bool, typer.Option("--mmap", help="Read CPU shards in place from the checkpoint.")
    ] = False,
    metrics_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=1, max=65535, help="Serve /metrics and /healthz."),
    ] = None,
    tls: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            show_default="the credentials in --weights",
            help="A folder with ca.crt, tls.crt and tls.key.",
        ),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Speak plain text, behind a service mesh.")
    ] = False,
) -> None:
    """Serve one rank of a remote device group, until SIGTERM or Ctrl-C.

    It needs --listen or --rendezvous. Only a launcher with the same credentials gets in.
    """
    _on_signals(_stop)
    if (listen is None) == (rendezvous is None):
        raise InvalidRequestError.at("--listen", "or --rendezvous is needed, and only one of them")
    if tls and insecure:
        raise InvalidRequestError.at("--insecure", "turns off what --tls asks for: pass only one")
    plan = Plan.load(plan_file)
    rank_id = _checked_rank(plan, device_group, rank)
    logger = logging.getLogger("shardplan")
    logger.setLevel(logging.INFO)
    logger.addHandler(_RankLog(rank_id))
    logger.propagate = False

    from shardplan_torch._remote.worker.grpc_log import take_over_grpc_log
    from shardplan_torch._remote.worker.run import RunningWorker, WorkerOptions
    from shardplan_torch._store.folder import path_of

    take_over_grpc_log()
    options = WorkerOptions(
        rendezvous, listen, bind, emulate, mmap, metrics_port, False if insecure else tls
    )
    running = RunningWorker(plan, path_of(weights), rank_id, options)
    signals: list[int] = []

    def drain(number: int, _: object) -> None:
        signals.append(number)
        _on_signals(_stop)  # a second one does not wait

    _on_signals(drain)
    running.wait(lambda: bool(signals))
    _stop()


def _on_signals(handler: Callable[[int, Any], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _checked_rank(plan: Plan, name: str | None, rank: int | None) -> RankId:
    sizes = {g.name: g.world_size for g in plan.request.topology.device_groups if g.remote}
    if not sizes:
        raise InvalidRequestError.at("PLAN", "has no device group with `remote: true`")
    if name is None and len(sizes) == 1:
        (name,) = sizes
    if name is None:
        raise InvalidRequestError.at("--device-group", f"is needed: one of {list(sizes)}")
    if name not in sizes:
        problem = f"{shown(name)} is not among the plan's remote groups, {list(sizes)}"
        raise InvalidRequestError.at("--device-group", problem + did_you_mean(name, sizes))
    if rank is None:
        raise InvalidRequestError.at("--rank", "is needed, unless RANK or SLURM_PROCID is set")
    if not 0 <= rank < sizes[name]:
        problem = f"device group {name!r} has ranks 0 to {sizes[name] - 1}, not {rank}"
        raise InvalidRequestError.at("--rank", problem)
    return RankId(name, rank)


def _stop(*_: object) -> NoReturn:
    """Exit at once. There is nothing to save, and Python cannot stop threads that are in a load."""
    try:
        os.write(sys.stderr.fileno(), b"the worker has stopped\n")
    finally:
        os._exit(0)


class _RankLog(logging.Handler):
    """A log handler that writes each message to standard error, after the time and the rank."""

    def __init__(self, rank_id: RankId) -> None:
        super().__init__()
        self._label = f"{rank_id.device_group}/{rank_id.rank}"

    def emit(self, record: logging.LogRecord) -> None:
        report(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self._label}: {record.getMessage()}")
