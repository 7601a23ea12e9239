"""What the commands share: options, inputs, messages, and a check of output files."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from shardplan import Client, Fleet, InvalidRequestError, Plan, show

Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...", help="JSON or YAML, merged by top-level key. - is standard input."
    ),
]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ask this service, with SHARDPLAN_TOKEN if it is set."),
]
Everything = Annotated[
    bool, typer.Option("--all", help="List every rank, table and tile; summarise nothing.")
]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write one self-contained page instead.")
]


def report(message: str) -> None:
    """Write to standard error. Control characters from users' names are shown, not obeyed."""
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    print(text, file=sys.stderr)


def input_path(file: str) -> str:
    return "/dev/stdin" if file == "-" else file


def client_for(server: str | None) -> Client | None:
    return None if server is None else Client(server, os.environ.get("SHARDPLAN_TOKEN"))


def deliver(made: Plan | Fleet, output: Path | None, as_json: bool, client: Client | None) -> None:
    """Save an answer if that was asked for, and print it or its overview."""
    if output:
        made.save(output)
    if as_json:
        # JSON is UTF-8, whatever the terminal's encoding is.
        sys.stdout.buffer.write(made.to_json().encode())
    else:
        show(made)
    sys.stdout.flush()
    if output and not as_json:
        report(f"Saved to {output}")
    if client and not as_json:
        report(f"Its page: {client.url}/{made.kind}s/{made.id}")


def refuse_overwrite(
    option: str, output: Path | None, what: str, inputs: Iterable[str | Path]
) -> None:
    """Raise if `output` is one of the files that the command reads, under any of its names."""
    if output and os.path.isfile(output):
        for file in inputs:
            if os.path.isfile(file) and output.samefile(file):
                raise InvalidRequestError.at(option, f"would overwrite the {what} in {output}")
