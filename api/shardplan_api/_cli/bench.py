"""`shardplan bench`. The runtime is imported only when it runs."""

import json
from math import inf
from pathlib import Path
from typing import Annotated

import typer

from shardplan import InvalidRequestError, Plan
from shardplan._cores import cores
from shardplan._documents.limits import check_limit
from shardplan._documents.scalars import read_real
from shardplan._fleet import predict_ms
from shardplan._pictures.words import counted, duration
from shardplan._schema import format_bytes
from shardplan_api._cli.output import report

_FEW_REQUESTS, _MOST_REQUESTS = 1_000, 50_000_000


def bench(
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan to run.")],
    weights: Annotated[
        str | None,
        typer.Option(metavar="DIR", show_default="random rows", help="A checkpoint to read."),
    ] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run cuda groups on the CPU.")] = False,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 10,
    rate: Annotated[
        str | None, typer.Option(metavar="N", help="Requests a second, which arrive at random.")
    ] = None,
    dense_ms: Annotated[
        str | None, typer.Option(metavar="T", help="With --rate: each request's other CPU work.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Run a plan on this machine, check its answers, and print predicted beside measured figures.

    Remote groups get workers on loopback. Exits with 1 if an answer is wrong.
    """
    if rate is None and dense_ms is not None:
        raise InvalidRequestError.at("--dense-ms", "goes only with --rate")
    per_s = None if rate is None else _number("--rate", rate, 0.001, 10**6)
    work_ms = _number("--dense-ms", dense_ms or "0", 0, 60_000)
    check_limit(round((per_s or 0) * seconds), _MOST_REQUESTS, "requests in all", "--rate")
    plan = Plan.load(plan_file)

    from shardplan_torch._bench.bench import as_benched, bench
    from shardplan_torch._bench.open_loop import cores_of

    found, loaded = bench(plan, weights, emulate, seconds, per_s, work_ms)
    priced = as_benched(plan, weights)
    group = plan.request.topology.group
    held = {g.name for g in plan.request.topology.device_groups if not (g.remote or g.on_disk)}
    local_bytes = sum(rank.weight_bytes for rank in plan.ranks if rank.device_group in held)
    predicted = {"latency_us": priced.latency_us, "samples_per_s": priced.samples_per_s}
    predicted["memory_bytes"], measured = local_bytes, found._asdict()
    promised = "-" if priced.samples_per_s is None else f"{priced.samples_per_s:,.0f}"
    rows = [
        ("", "Predicted", "Measured"),
        ("Latency, p50", duration(priced.latency_us), duration(found.latency_us)),
        ("Latency, p99", "-", duration(found.p99_us)),
        ("Samples a second", promised, f"{found.samples_per_s:,.0f}"),
        ("Launcher's weights", format_bytes(local_bytes), format_bytes(found.memory_bytes)),
    ]
    if loaded and per_s:
        measured |= loaded._asdict()
        rows += [("", "", ""), (f"At {per_s:,g} a second", "", "")]
        for name, time_ms in zip(("p50", "p99"), predict_ms(priced, per_s, work_ms), strict=True):
            predicted[f"{name}_ms"] = None if time_ms == inf else time_ms
            expected = "overloaded" if time_ms == inf else duration(1e3 * time_ms)
            rows.append((f"Request, {name}", expected, duration(1e3 * measured[f"{name}_ms"])))
    if as_json:
        document = {"plan": plan.id, "figures": plan.figures, "predicted": predicted}
        print(json.dumps(document | {"measured": measured}, indent=1))
    else:
        print(f"Plan {plan.id[:12]}, batch {plan.request.batch_size:,}, {plan.figures} figures\n")
        for caption, predicted_text, measured_text in rows:
            print(f"{caption:<20}{predicted_text:>14}{measured_text:>14}".rstrip())
        print(f"\nThe answers for {found.checked_ids:,} ids agree with plain torch.", flush=True)
    if loaded and loaded.unanswered:
        report(
            f"The machine fell behind: {loaded.unanswered:,} of {loaded.requests:,} requests had "
            "not begun when the time ran out, so the true times are longer still."
        )
    if loaded and loaded.requests < _FEW_REQUESTS:
        report(f"The p99 is of only {counted(loaded.requests, 'request')}: raise --seconds.")
    if loaded and (needed := sum(cores_of(plan))) > cores():
        report(f"The prediction is for {needed} cores, and this machine has {cores()}.")
    used = [group(shards.device_group) for shards in plan.groups]
    if priced is not plan:
        steps_us = duration(max(plan.latency_us - priced.latency_us, 0))
        report(f"Both columns leave out the tables' steps, which the plan prices at {steps_us}.")
    if emulate and any(each.compute_device == "cuda" for each in used):
        report("The cuda groups were emulated on the CPU, so the times say nothing of a GPU.")
    if any(each.remote for each in used):
        report("The workers ran on loopback, on the same machine as the launcher.")
    if any(each.on_disk for each in used):
        report(
            "Disk shards used this machine's page cache as it was, which may be colder or larger "
            "than the plan's `page_cache`."
        )


def _number(option: str, text: str, low: float, high: float) -> float:
    try:
        return read_real(low, high, text)
    except ValueError as error:
        raise InvalidRequestError.at(option, str(error)) from None
