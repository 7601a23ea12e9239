"""`shardplan size`."""

from pathlib import Path
from typing import Annotated

import typer

import shardplan
from shardplan import FleetRequest
from shardplan_api._cli.output import (
    Files,
    Server,
    client_for,
    deliver,
    input_path,
    refuse_overwrite,
)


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
    client = client_for(server)
    request = FleetRequest.load(*map(input_path, files))
    fleet = client.size(request) if client else shardplan.size_fleet(request)
    deliver(fleet, output, as_json, client)
