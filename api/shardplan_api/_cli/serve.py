"""`shardplan serve`. The HTTP service is imported only when it runs."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardplan_api._settings import Settings

_DEFAULT = Settings()


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    store: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="SHARDPLAN_STORE",
            help="Where plans are kept: a SQLite file, or postgresql://user:password@host/name.",
        ),
    ] = _DEFAULT.store,
    topologies: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Offer each file here as a topology named after it."),
    ] = None,
    workers: Annotated[
        int,
        typer.Option(min=1, show_default="one per core, up to 8", help="Searches at one time."),
    ] = _DEFAULT.workers,
    queue: Annotated[
        int, typer.Option(min=0, help="Searches that may wait. Beyond them the answer is 503.")
    ] = _DEFAULT.queue,
    deadline: Annotated[
        float, typer.Option(metavar="SECONDS", help="A search is stopped after this long.")
    ] = _DEFAULT.deadline_s,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option("--allow-unauthenticated", help="Listen beyond loopback with no token."),
    ] = False,
) -> None:
    """Serve plans over HTTP. SHARDPLAN_TOKEN sets the bearer token."""
    from shardplan_api._http.server import run

    settings = Settings(
        store=store,
        token=os.environ.get("SHARDPLAN_TOKEN", "").strip() or None,
        topologies=topologies,
        workers=workers,
        queue=queue,
        deadline_s=deadline,
    )
    run(settings, host, port, allow_unauthenticated=allow_unauthenticated)
