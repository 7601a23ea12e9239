"""`shardplan manifests`."""

import sys
from typing import Annotated

import typer

from shardplan import Fleet
from shardplan_api._cli.output import input_path, report
from shardplan_api._manifests import ManifestOptions, Revision, manifests_text, parse_folder


def manifests(
    fleet_file: Annotated[
        str, typer.Argument(metavar="FLEET", help="From `shardplan size -o`. - is standard input.")
    ],
    weights: Annotated[
        str,
        typer.Option(
            metavar="URL_OR_CLAIM",
            help="The folder: a bucket's URL, or a PersistentVolumeClaim as CLAIM or CLAIM/FOLDER.",
        ),
    ],
    launcher_image: Annotated[str, typer.Option(metavar="IMAGE", help="Your model server.")],
    worker_image: Annotated[
        str | None,
        typer.Option(metavar="IMAGE", help="The Dockerfile's `worker`, if the fleet has workers."),
    ] = None,
    name: Annotated[
        str,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Of its Service. Each model in a namespace needs its own.",
        ),
    ] = "shardplan",
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", show_default="kubectl's", help="Where it runs.")
    ] = None,
    secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Secret with the bucket's variables.")
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(metavar="NAME", help="One whose role may use the bucket.")
    ] = None,
    node_label: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Use only nodes where this label has the machine's name."),
    ] = None,
    keep: Annotated[
        int, typer.Option(metavar="N", min=1, help="Earlier checkpoints that compaction keeps.")
    ] = 1,
) -> None:
    """Print Kubernetes YAML that runs a fleet, for `kubectl apply -f`."""
    options = ManifestOptions(
        folder=parse_folder(weights),
        launcher_image=launcher_image,
        worker_image=worker_image,
        name=name,
        namespace=namespace,
        secret=secret,
        service_account=service_account,
        node_label=node_label,
        keep=keep,
    )
    revision = Revision(Fleet.load(input_path(fleet_file)), options)
    sys.stdout.write(manifests_text(revision))
    sys.stdout.flush()
    for warning in revision.warnings():
        report(warning)
