"""`shardplan size`."""

import os
from pathlib import Path
from typing import Annotated

import typer

import shardplan
from shardplan import Client, FleetRequest
from shardplan_api._cli.output import Files, Server, deliver, refuse_overwrite


def size(
    files: Files,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FLEET", help="Save the fleet here.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the fleet itself, in place of its overview.")
    ] = False,
    server: Server = None,
) -> None:
    """Find the cheapest fleet that meets a traffic target. `shardplan example fleet` has one."""
    refuse_overwrite("--output", output, "request", files)
    client = None if server is None else Client(server, os.environ.get("SHARDPLAN_TOKEN"))
    request = FleetRequest.load(*("/dev/stdin" if file == "-" else file for file in files))
    fleet = client.size(request) if client else shardplan.size_fleet(request)
    deliver(fleet, output, as_json, client)
