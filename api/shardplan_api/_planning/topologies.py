"""Named topologies. They are read once, at start: a request picks a key, never a path."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardplan import InvalidRequestError, Request, Topology
from shardplan._documents.messages import did_you_mean, shown
from shardplan._documents.read import Source, located
from shardplan._errors import Problem


def load_topologies(folder: Path) -> dict[str, Topology]:
    try:
        paths = sorted(p for p in folder.iterdir() if p.suffix in (".yaml", ".yml", ".json"))
    except OSError as error:
        raise InvalidRequestError.at("--topologies", f"{folder}: {error.strerror}") from None
    topologies = {}
    for path in paths:
        if path.name.startswith("."):
            continue
        if path.stem in topologies:
            raise InvalidRequestError.at("--topologies", f"two files are named {path.stem!r}")
        topologies[path.stem] = Topology.load(path)
    if not topologies:
        raise InvalidRequestError.at("--topologies", f"{folder} has no .yaml, .yml or .json file")
    return topologies


def parse_request(
    data: Any, sources: Sequence[Source], topologies: Callable[[], Mapping[str, Topology]]
) -> Request:
    """Validate a request whose `topology` may be a name. Only then is `topologies` called."""
    if isinstance(data, dict) and isinstance(name := data.get("topology"), str):
        known = topologies()
        if name not in known:
            none = "; give the device groups, or ask a service that runs with --topologies DIR"
            advice = did_you_mean(name, known) if known else none
            problem = Problem("topology", f"no topology is named {shown(name)}{advice}")
            raise InvalidRequestError(located([problem], sources))
        data = {**data, "topology": known[name]}
    return Request.parse(data, *sources)
