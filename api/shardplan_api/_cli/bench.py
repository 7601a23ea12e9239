"""`shardplan bench`. The runtime is imported only when it runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardplan import Plan
from shardplan._pictures.words import duration
from shardplan._schema import format_bytes
from shardplan_api._cli.output import report


def bench(
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan to run.")],
    weights: Annotated[
        str | None,
        typer.Option(metavar="DIR", show_default="random rows", help="A checkpoint to read."),
    ] = None,
    emulate: Annotated[bool, typer.Option("--emulate", help="Run cuda groups on the CPU.")] = False,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Run a plan on this machine, check its answers, and print predicted beside measured figures.

    Remote groups get workers on loopback. Exits with 1 if an answer is wrong.
    """
    plan = Plan.load(plan_file)

    from shardplan_torch._bench.bench import as_benched, bench

    found = bench(plan, weights, emulate, seconds)
    priced = as_benched(plan, weights)
    group = plan.request.topology.group
    held = {g.name for g in plan.request.topology.device_groups if not (g.remote or g.on_disk)}
    local_bytes = sum(rank.weight_bytes for rank in plan.ranks if rank.device_group in held)
    if as_json:
        predicted = {"latency_us": priced.latency_us, "samples_per_s": priced.samples_per_s}
        predicted["memory_bytes"] = local_bytes
        document = {"plan": plan.id, "figures": plan.figures, "predicted": predicted}
        print(json.dumps(document | {"measured": found._asdict()}, indent=1))
    else:
        promised = "-" if priced.samples_per_s is None else f"{priced.samples_per_s:,.0f}"
        print(f"Plan {plan.id[:12]}, batch {plan.request.batch_size:,}, {plan.figures} figures\n")
        for caption, predicted_text, measured_text in (
            ("", "Predicted", "Measured"),
            ("Latency, p50", duration(priced.latency_us), duration(found.latency_us)),
            ("Latency, p99", "-", duration(found.p99_us)),
            ("Samples a second", promised, f"{found.samples_per_s:,.0f}"),
            ("Launcher's weights", format_bytes(local_bytes), format_bytes(found.memory_bytes)),
        ):
            print(f"{caption:<20}{predicted_text:>14}{measured_text:>14}")
        print(f"\nThe answers for {found.checked_ids:,} ids agree with plain torch.", flush=True)
    used = [group(shards.device_group) for shards in plan.groups]
    if priced is not plan:
        steps_us = duration(max(plan.latency_us - priced.latency_us, 0))
        report(f"Both columns leave out the tables' steps, which the plan prices at {steps_us}.")
    if emulate and any(each.compute_device == "cuda" for each in used):
        report("The cuda groups were emulated on the CPU, so the times say nothing of a GPU.")
    if any(each.remote for each in used):
        report("The workers ran on loopback, and shared this machine's cores with the launcher.")
    if any(each.on_disk for each in used):
        report(
            "Disk shards used this machine's page cache as it was, which may be colder or larger "
            "than the plan's `page_cache`."
        )
