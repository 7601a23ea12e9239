"""The `shardplan` command. Each command imports what is slow to load only when it runs."""

import atexit
import gc
from importlib.metadata import version
from typing import Annotated

import typer

from shardplan import ShardplanError
from shardplan_api._cli import (
    bench,
    calibrate,
    convert,
    credentials,
    diff,
    doctor,
    manifests,
    plan,
    serve,
    show,
    size,
    versions,
    worker,
)
from shardplan_api._cli.output import report

app = typer.Typer(
    name="shardplan",
    help="Decide where each embedding table lives, over named CPU and CUDA device groups.",
    epilog="Start with: shardplan example > request.yaml && shardplan plan request.yaml",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(plan.example)
app.command()(plan.plan)
app.command()(size.size)
app.command()(manifests.manifests)
app.command()(show.show)
app.command()(diff.diff)
app.command()(serve.serve)
app.command()(worker.worker)
app.command()(credentials.credentials)
app.command()(convert.describe)
app.command()(convert.convert)
app.command()(versions.versions)
app.command()(versions.promote)
app.command()(versions.rollback)
app.command()(versions.compact)
app.command()(doctor.doctor)
app.command()(calibrate.calibrate)
app.command()(bench.bench)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardplan {version('shardplan')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print and exit."),
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with 0 (done), 1 (no plan, a limit or a failure) or 2 (bad input)."""
    # Python would end with a search for garbage, which takes over a second once torch is imported.
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="shardplan")
    except ShardplanError as error:
        report(str(error))
        raise SystemExit(2 if isinstance(error, ValueError) else 1) from None
    except OSError as error:  # such as a full disk behind standard output
        report(f"The run failed: {error}")
        raise SystemExit(1) from None
