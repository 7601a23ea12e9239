"""Named topologies: the files of one folder. A request picks a key among them, never a path."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shardplan import InvalidRequestError, Request, Topology
from shardplan._documents.messages import did_you_mean, shown
from shardplan._documents.read import Source, located
from shardplan._errors import Problem

#: Each name's topology, or what is wrong with its file.
Named = Mapping[str, Topology | InvalidRequestError]


class Topologies(NamedTuple):
    """The named topologies at one time."""

    named: Named
    #: It grows whenever a file changes.
    revision: int


class TopologyFolder:
    """The folder of `--topologies`, if there is one. Its files are read again when one changes.

    A fault at start stops the service. A later one refuses only the requests that name its file.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._topologies = Topologies({}, 0)
        if folder is None:
            return
        try:
            self._files()
        except OSError as error:
            raise InvalidRequestError.at("--topologies", f"{folder}: {error.strerror}") from None
        if not (named := self.current().named):
            message = f"{folder} has no .yaml, .yml or .json file"
            raise InvalidRequestError.at("--topologies", message)
        for topology in named.values():
            if isinstance(topology, InvalidRequestError):
                raise topology

    def current(self) -> Topologies:
        stamps: dict[Path, tuple[int, ...]] = {}
        with contextlib.suppress(OSError):
            stamps = {path: _stamp(path) for path in self._files()}
        if stamps != self._stamps:
            named: dict[str, Topology | InvalidRequestError] = {}
            for path in stamps:
                twice = InvalidRequestError.at("--topologies", f"two files are named {path.stem!r}")
                named[path.stem] = twice if path.stem in named else _load(path)
            self._stamps = stamps
            self._topologies = Topologies(named, self._topologies.revision + 1)
        return self._topologies

    def _files(self) -> list[Path]:
        paths = self._folder.iterdir() if self._folder else ()
        suffixes = ".yaml", ".yml", ".json"
        return sorted(p for p in paths if p.suffix in suffixes and not p.name.startswith("."))


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _load(path: Path) -> Topology | InvalidRequestError:
    try:
        return Topology.load(path)
    except InvalidRequestError as error:
        return error


def topology_named(name: str, known: Named) -> Topology:
    found = known.get(name)
    if isinstance(found, Topology):
        return found
    if found:
        fault = replace(found.problems[0], file=Path(found.problems[0].file).name)
        message = f"the service cannot use its file for {shown(name)}: {fault}"
    else:
        none = "; give the device groups, or ask a service that runs with --topologies DIR"
        advice = did_you_mean(name, known) if known else none
        message = f"no topology is named {shown(name)}{advice}"
    raise InvalidRequestError.at("topology", message)


def parse_request(data: Any, sources: Sequence[Source], topologies: Callable[[], Named]) -> Request:
    """Validate a request whose `topology` may be a name. Only then is `topologies` called."""
    if isinstance(data, dict) and isinstance(name := data.get("topology"), str):
        known = topologies()
        try:
            data = {**data, "topology": topology_named(name, known)}
        except InvalidRequestError as error:
            problems = [*located(error.problems, sources), *_beside_topology(data, sources)]
            raise InvalidRequestError(problems) from None
    return Request.parse(data, *sources)


def _beside_topology(data: dict[str, Any], sources: Sequence[Source]) -> list[Problem]:
    try:
        Request.parse(data, *sources)
    except InvalidRequestError as error:
        return [problem for problem in error.problems if problem.path != "topology"]
    return []
