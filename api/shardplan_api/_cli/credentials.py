"""`shardplan credentials`. The runtime is imported only when it runs."""

from typing import Annotated

import typer

from shardplan import InvalidRequestError
from shardplan_api._cli.versions import Folder

_GRACE_S = 600


def credentials(
    folder: Folder,
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace those that it has.")] = False,
    grace: Annotated[
        int | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=366 * 86400,
            show_default=str(_GRACE_S),
            help="For how long the replaced ones still work.",
        ),
    ] = None,
) -> None:
    """Give a folder the credentials by which its launchers and workers know each other.

    Whoever can read them is a member of the fleet. Running processes take new ones by themselves.
    """
    if grace is not None and not rotate:
        raise InvalidRequestError.at("--grace", "goes with --rotate")

    from shardplan_torch._store import credentials as stored
    from shardplan_torch._store.bucket_storage import storage_at
    from shardplan_torch._store.folder import check_ours, root_of

    check_ours(folder, "credentials")
    storage = storage_at(root_of(folder))
    path, seconds = storage.root / stored.CREDENTIALS, _GRACE_S if grace is None else grace
    if rotate:
        stored.rotate_credentials(storage, seconds)
        print(f"{path} has new credentials. Any earlier ones work for {seconds:,} s more.")
    elif stored.read_credentials(storage) or not stored.make_credentials(storage):
        print(f"{path} is there already, and stays as it is. --rotate replaces it.")
        return
    else:
        print(f"Made {path}.")
    print("Copy it to every copy of the folder.")
