"""`shardplan compact`. The runtime is imported only when it runs."""

from pathlib import Path
from typing import Annotated

import typer


def compact(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A checkpoint.")],
) -> None:
    """Fold the rows that were published to a checkpoint into its weights file.

    Publishers, launchers and workers go on meanwhile. It needs room for a second weights file.
    """
    from shardplan_torch._store.compact import compact as fold

    changes, version, kept_files = fold(folder)
    folded = {0: "Nothing to fold", 1: "Folded 1 change"}.get(
        changes, f"Folded {changes:,} changes"
    )
    print(f"{folded}. The weights file is at version {version}.")
    if kept_files:
        print(
            f"Earlier weights files that are still being served: {kept_files}. They and their "
            "changes stay until a later compact or save finds them unused."
        )
