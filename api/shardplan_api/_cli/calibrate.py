"""`shardplan calibrate`. The runtime is imported only when it runs."""

import json
import os
import sys
import time
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from shardplan import InvalidRequestError, Topology
from shardplan._documents.write import write_atomically
from shardplan._documents.yaml_text import to_yaml
from shardplan._schema import presets
from shardplan_api._cli.output import report

# Beyond this median error, the machine was too busy or too unsteady to be timed.
_TRUSTED_ERROR = 0.2


def calibrate(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, and not to stdout."),
    ] = None,
    topology: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write this topology, with the figures and cores in its cpu groups.",
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 40,
    memory_mib: Annotated[
        int, typer.Option(min=1, help="The largest tables to time. Keep it far beyond the cache.")
    ] = 1024,
    folder: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Also time the disk that has this folder, for disk groups."
        ),
    ] = None,
) -> None:
    """Time lookups on this machine, and write figures for a cpu group's `hardware`."""
    base = _cpu_topology(topology) if topology else None
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise InvalidRequestError.at("--output", f"cannot write the file {output}")
    if 2 * (memory_mib << 20) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise InvalidRequestError.at("--memory-mib", f"{memory_mib} is over half of the memory")
    disks = [group.name for group in base.device_groups if group.on_disk] if base else []
    if folder and base and not disks:
        raise InvalidRequestError.at("--folder", f"{topology} has no group with `storage: disk`")
    if folder and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidRequestError.at("--folder", f"{folder} is not a folder that can be written")
    disk = _measure_disk(folder, memory_mib << 20) if folder else {}
    figures, error = _measure(seconds, memory_mib << 20)
    hardware = {"preset": "cpu", **figures, **disk, "measured": True}
    document = _with_hardware(base, hardware) if base else hardware
    if output:
        as_json = output.suffix.lower() == ".json"
        text = json.dumps(document, indent=1) + "\n" if as_json else to_yaml(document)
        write_atomically(output, text.encode())
    else:
        sys.stdout.write(to_yaml(document))
    report(f"These figures give the measured times with a median error of {error:.0%}.")
    if error > _TRUSTED_ERROR:
        report("That is high. Run it again for longer, while the machine is otherwise idle.")
    if disks and not folder:
        report(f"The disk of {disks[0]!r} was not timed. --folder DIR does that.")
    if not base:
        report("Put them under `hardware:` in a cpu device group, or use --topology FILE.")


def _cpu_topology(path: Path) -> Topology:
    topology = Topology.load(path)
    if all(group.compute_device != "cpu" for group in topology.device_groups):
        raise InvalidRequestError.at("--topology", f"{path} has no cpu group to calibrate")
    return topology


def _measure_disk(folder: Path, size_bytes: int) -> dict[str, Any]:
    from shardplan_torch._calibrate import disk_figures

    return {"disk": disk_figures(folder, size_bytes)}


def _measure(seconds: float, largest_bytes: int) -> tuple[dict[str, float], float]:
    from shardplan_torch._calibrate import Calibration

    console = Console(stderr=True)
    columns = ("Timing lookups", BarColumn(), TimeRemainingColumn())
    # It is redrawn between probes only: a thread that drew it would disturb the timings.
    with Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=seconds)
        calibration = Calibration(largest_bytes)
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds or not calibration.can_fit:
            bar.update(task, completed=elapsed, refresh=True)
            calibration.step()
        return calibration.fit()


def _with_hardware(topology: Topology, hardware: dict[str, Any]) -> dict[str, Any]:
    """The topology with `hardware` in each cpu group. Other figures stay, unless the preset's."""
    groups = topology.model_dump(mode="json", exclude_defaults=True)["device_groups"]
    for group, cores in zip(groups, _cores(topology), strict=True):
        group |= {"cores": cores} if cores else {}
        preset = presets().get(group["hardware"]["preset"], {})
        own = {
            name: value
            for name, value in group["hardware"].items()
            if name == "preset" or value != preset.get(name)
        }
        new = dict(hardware) if group["compute_device"] == "cpu" else {}
        if group.get("storage") != "disk":
            new.pop("disk", None)
        elif "disk" not in new:  # most of its time is then as assumed as it was
            del new["measured"]
        group["hardware"] = own | new
    return {"topology": {"device_groups": groups}}


def _cores(topology: Topology) -> list[int]:
    """Each group's part of this machine's cores, but no more than it was given. The local cpu
    groups share one machine in proportion to their ranks, and a remote one has its own. Beside
    another local cpu group, a disk group has none."""
    from shardplan_torch._calibrate import usable_cores

    groups = topology.device_groups
    has_memory = any(g.host_cores and not (g.remote or g.on_disk) for g in groups)
    cpus = [
        g.compute_device == "cpu" and (g.remote or not (g.on_disk and has_memory)) for g in groups
    ]
    local = [g.ranks_per_host * (cpu and not g.remote) for g, cpu in zip(groups, cpus, strict=True)]
    edges = [usable_cores() * ranks // max(sum(local), 1) for ranks in accumulate(local, initial=0)]
    parts = []
    for group, cpu, (low, high) in zip(groups, cpus, pairwise(edges), strict=True):
        part = usable_cores() if group.remote else max(high - low, 1)
        parts.append(min(part, group.cores or part) if cpu else 0)
    return parts
