"""`shardplan show` and `shardplan diff`: the commands that draw plans."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

import shardplan
from shardplan import InvalidRequestError, Plan
from shardplan._documents.messages import shown
from shardplan_api._cli.output import refuse_overwrite, report

_Everything = Annotated[
    bool, typer.Option("--all", help="List every rank, table and tile; summarise nothing.")
]
_Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write one self-contained page instead.")
]


def show(
    plan: Annotated[
        str, typer.Argument(metavar="PLAN", help="A plan's file, or an XLA sharding string.")
    ],
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="Draw this table, and say why it is there.")
    ] = None,
    html: _Html = None,
    everything: _Everything = False,
    shape: Annotated[
        str | None, typer.Option(metavar="8,16", help="The shape that the XLA string cuts.")
    ] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="0,1", help="Its device ids, in mesh order.")
    ] = None,
    local_world_size: Annotated[
        int | None, typer.Option(metavar="N", help="How many of its devices a host has.")
    ] = None,
) -> None:
    """Draw a plan, one of its tables, or an XLA sharding string."""
    is_string = plan.lstrip().startswith("{") and (shape is not None or not os.path.isfile(plan))
    if shape is not None and not is_string:
        raise InvalidRequestError.at("--shape", "goes only with an XLA sharding string")
    refuse_overwrite("--html", html, "plan", [plan])
    shardplan.show(
        plan if is_string else Plan.load(plan),
        table=table,
        shape=_numbers("--shape", shape),
        devices=_numbers("--devices", devices),
        local_world_size=local_world_size,
        everything=everything,
        html=html,
    )
    if html:
        report(f"Wrote {html}")


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier plan's file.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later plan's file.")],
    html: _Html = None,
    everything: _Everything = False,
) -> None:
    """Show what moves from plan A to plan B, and the change in latency and memory."""
    refuse_overwrite("--html", html, "plan", [before, after])
    changes = shardplan.diff(Plan.load(before), Plan.load(after))
    shardplan.show(changes, everything=everything, html=html)
    if html:
        report(f"Wrote {html}")


def _numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    # A leading zero is refused, so that 1,000 is not read as two numbers.
    number = r"\s*(0|[1-9][0-9]{0,17})\s*"
    inner = text.strip("[]() ")
    if not re.fullmatch(f"({number}([,x]{number})*)?", inner):
        raise InvalidRequestError.at(option, f"must be numbers such as 8,16, not {shown(text)}")
    return [int(digits) for digits in re.findall("[0-9]+", inner)]
