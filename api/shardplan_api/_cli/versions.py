"""`shardplan versions`, `promote`, `rollback` and `compact`. Each imports the runtime to run."""

import json
from enum import Enum
from typing import Annotated

import typer

from shardplan._pictures.words import counted
from shardplan_api._cli.output import report


class PublishedChoice(Enum):
    """What becomes of published rows that a new checkpoint lacks."""

    KEEP = "keep"
    DROP = "drop"


Folder = Annotated[
    str,
    typer.Argument(metavar="FOLDER", help="A folder of checkpoints: a path, or a bucket's URL."),
]
Published = Annotated[
    PublishedChoice | None,
    typer.Option(help="Carry over the published rows that the checkpoint lacks, or drop them."),
]


def versions(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List a folder's checkpoints, and the versions that can be served or rolled back to."""
    from shardplan_torch._store import upkeep

    found = upkeep.versions(folder)
    if found["damage"]:
        report(found["damage"])
    if as_json:
        print(json.dumps(found, indent=2))
        return
    lines = [["Checkpoint", "State", "Step", "Saved", "Changes", "Versions"]]
    for each in found["checkpoints"]:
        step = "-" if each["step"] is None else str(each["step"])
        ranges = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in each["versions"])
        fields = each["version"], each["state"], step, each["saved_at"], each["changes"], ranges
        lines.append(list(map(str, fields)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(f"\nThe current version is {found['current']}." * (found["current"] is not None))


def promote(
    folder: Folder,
    version: Annotated[
        int | None,
        typer.Argument(metavar="[VERSION]", show_default="the newest", help="A staged checkpoint."),
    ] = None,
    published: Published = None,
) -> None:
    """Make a staged checkpoint current. --published defaults to what its save was given."""
    from shardplan_torch._store import save

    catalog = save.promote(folder, version, published and published.value)
    number = catalog.current.number
    checkpoint, changes = catalog.checkpoint_of(number), catalog.changes_at(number)
    carried = f", with {counted(changes, 'change')} carried over" * bool(changes)
    print(f"Checkpoint {checkpoint.version.number} is current, as version {number}{carried}.")


def rollback(
    folder: Folder,
    to: Annotated[
        int | None,
        typer.Option(
            metavar="VERSION",
            show_default="the last before this checkpoint",
            help="The version to go back to.",
        ),
    ] = None,
) -> None:
    """Make an earlier state current again, as a new version. Publishers must be made anew."""
    from shardplan_torch._store import upkeep

    target, catalog = upkeep.rollback(folder, to)
    number = catalog.current.number
    checkpoint = catalog.checkpoint_of(number).version.number
    print(
        f"Version {number} is current. It has what version {target} had (checkpoint {checkpoint})."
    )


def compact(
    folder: Folder,
    keep: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Earlier checkpoints to keep, also at later saves."),
    ] = 1,
    discard: Annotated[
        int | None, typer.Option(metavar="VERSION", help="A staged checkpoint to remove.")
    ] = None,
) -> None:
    """Fold what was published into a new weights file, and remove what is no longer needed.

    Publishers, launchers and workers go on meanwhile. It needs room for one more weights file.
    """
    from shardplan_torch._store import upkeep

    changes, version, is_held_back = upkeep.compact(folder, keep, discard)
    print(f"Folded {counted(changes, 'change')}" if changes else "Nothing to fold", end="")
    print(f", up to version {version}." if version >= 0 else ".")
    if is_held_back:
        print(
            "Some older versions are still being served. They stay until a later compact or save."
        )
