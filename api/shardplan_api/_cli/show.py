"""`shardplan show`, which draws a plan or a fleet."""

import os
import re
from typing import Annotated

import typer

import shardplan
from shardplan import Fleet, InvalidRequestError, Plan
from shardplan._documents.messages import shown
from shardplan._documents.read import open_source
from shardplan._schema import is_fleet
from shardplan_api._cli.output import Everything, Html, refuse_overwrite, report


def show(
    plan: Annotated[
        str,
        typer.Argument(
            metavar="PLAN", help="A plan's or a fleet's file, or an XLA sharding string."
        ),
    ],
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="Draw this table, and say why it is there.")
    ] = None,
    html: Html = None,
    everything: Everything = False,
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
    """Draw a plan, one of its tables, a fleet, or an XLA sharding string."""
    is_string = plan.lstrip().startswith("{") and (shape is not None or not os.path.isfile(plan))
    if shape is not None and not is_string:
        raise InvalidRequestError.at("--shape", "goes only with an XLA sharding string")
    refuse_overwrite("--html", html, "plan", [plan])
    shardplan.show(
        plan if is_string else _load(plan, table),
        table=table,
        shape=_numbers("--shape", shape),
        devices=_numbers("--devices", devices),
        local_world_size=local_world_size,
        everything=everything,
        html=html,
    )
    if html:
        report(f"Wrote {html}")


def _load(path: str, table: str | None) -> Plan | Fleet:
    source = open_source(path, Plan.budget)
    if not is_fleet(source.data):
        return Plan.parse(source.data, source)
    fleet = Fleet.parse(source.data, source)
    return fleet if table is None else fleet.plan


def _numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    # A leading zero is refused, so that 1,000 is not read as two numbers.
    number = r"\s*(0|[1-9][0-9]{0,17})\s*"
    inner = text.strip("[]() ")
    if not re.fullmatch(f"({number}([,x]{number})*)?", inner):
        raise InvalidRequestError.at(option, f"must be numbers such as 8,16, not {shown(text)}")
    return [int(digits) for digits in re.findall("[0-9]+", inner)]
