"""`shardplan plan`, and `shardplan example`, which prints a request for it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import shardplan
from shardplan import Client, InvalidRequestError, Plan, Request
from shardplan._documents.messages import did_you_mean, shown
from shardplan._documents.read import merge
from shardplan._schema import open_part
from shardplan_api._cli.output import (
    Files,
    Server,
    client_for,
    deliver,
    input_path,
    refuse_overwrite,
)
from shardplan_api._examples import NAMES, examples
from shardplan_api._planning.topologies import parse_request


def example(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(NAMES)}.")] = "starter",
) -> None:
    """Print a request to start from."""
    if name not in NAMES:
        message = f"no example is named {shown(name)}{did_you_mean(name, NAMES)}"
        raise InvalidRequestError.at("", message)
    sys.stdout.write(examples(NAMES)[name].text)


def plan(
    files: Files,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PLAN", help="Save the plan here.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the plan itself, in place of its overview.")
    ] = False,
    previous: Annotated[
        Path | None, typer.Option(metavar="PLAN", help="Move as few bytes as possible from this.")
    ] = None,
    server: Server = None,
) -> None:
    """Plan a request, and print the plan's overview."""
    refuse_overwrite("--output", output, "request", files)
    client = client_for(server)
    request = _read(files, previous, client)
    made = client.plan(request) if client else shardplan.make_plan(request)
    deliver(made, output, as_json, client)


def _read(files: list[str], previous: Path | None, client: Client | None) -> Request:
    sources = [open_part(input_path(file)) for file in files]
    data = merge(sources)
    if previous:
        if data.get("previous") is not None:
            raise InvalidRequestError.at("--previous", "the request has a `previous` already")
        data["previous"] = Plan.load(previous)
    return parse_request(data, sources, client.topologies if client else dict)
