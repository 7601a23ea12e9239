"""`shardplan diff`, which compares two plans, for people or as a gate in CI."""

import json
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

import shardplan
from shardplan import InvalidRequestError, Plan
from shardplan._documents.scalars import read_percent
from shardplan._schema import PlanDiff
from shardplan_api._cli.output import Everything, Html, refuse_overwrite, report


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier plan's file.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later plan's file.")],
    html: Html = None,
    everything: Everything = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the figures as JSON, in place of the picture.")
    ] = False,
    max_moved: Annotated[
        str | None,
        typer.Option(metavar="5%", help="Exit with 1 if more of B's weights must be copied."),
    ] = None,
    max_slower: Annotated[
        str | None,
        typer.Option(metavar="10%", help="Exit with 1 if B's latency is further above A's."),
    ] = None,
) -> None:
    """Show what moves from plan A to plan B, and the change in latency and memory."""
    refuse_overwrite("--html", html, "plan", [before, after])
    most_moved, most_slower = _limit("--max-moved", max_moved), _limit("--max-slower", max_slower)
    changes = shardplan.diff(Plan.load(before), Plan.load(after))
    if html or not as_json:
        shardplan.show(changes, everything=everything, html=html)
    if as_json:
        print(json.dumps(_figures(changes), indent=1))
    if html:
        report(f"Wrote {html}")
    faults, old_us, new_us = [], changes.before.latency_us, changes.after.latency_us
    weights = sum(rank.weight_bytes for rank in changes.after.ranks)
    if most_moved is not None and changes.moved_bytes > most_moved * weights:
        faults.append(f"--max-moved {max_moved}: {changes.moved_share:.2%} of the weights move")
    if most_slower is not None and new_us > Fraction(old_us) * (1 + most_slower):
        faults.append(f"--max-slower {max_slower}: the latency goes from {old_us} to {new_us} µs")
    for fault in faults:
        report(f"Over {fault}")
    if faults:
        raise typer.Exit(1)


def _limit(option: str, text: str | None) -> Fraction | None:
    try:
        return None if text is None else read_percent(text)
    except ValueError as error:
        raise InvalidRequestError.at(option, str(error)) from None


def _figures(changes: PlanDiff) -> dict[str, Any]:
    plans = {"before": changes.before, "after": changes.after}
    totals = ("moved_bytes", "moved_share", "latency_change_us", "memory_change_bytes")
    fields = ("table", "change", "moved", "moved_bytes")
    return {
        **{
            name: {"id": plan.id, "latency_us": plan.latency_us, "figures": plan.figures}
            for name, plan in plans.items()
        },
        **{name: getattr(changes, name) for name in totals},
        "tables": [{name: getattr(table, name) for name in fields} for table in changes.tables],
    }
