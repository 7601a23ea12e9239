"""The catalog: which versions a folder has, and which files and entries each is made of.

Every entry of the log but a change holds the whole catalog. So whether a version may be rolled back
to, and whether a file may go, are both decided by a commit, and cannot race. Nothing here does I/O.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from shardplan import WeightsError

#: What a save does with published rows that its source lacks.
Published = Literal["keep", "drop"]


class Version(NamedTuple):
    """One state of the whole model. A restored backup can reuse a number, but not a digest."""

    number: int
    digest: int  # 60 bits, which stand for the checkpoint and for all changes up to here

    def __str__(self) -> str:
        return f"version {self.number} ({self.digest:015x})"


#: That of weights which are in no folder, and of a folder that has no checkpoint yet.
UNVERSIONED = Version(-1, 0)


@dataclass(frozen=True)
class CatalogFile:
    """A weights file, by its name in the folder."""

    name: Annotated[str, Field(pattern=r"^weights/[\w-]+\.safetensors$|^weights\.safetensors$")]
    digest: str


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A saved model."""

    version: Version
    file: CatalogFile
    step: int | None = None  # the trainer's
    saved_at: str
    is_staged: bool = False
    published: Published | None = None  # what its save was given
    origin: Version | None = None  # the version of this folder that it was saved from
    carries: bool = False  # what was published after `origin` is carried over unasked
    unlisted: int = 0  # changes that a format before 4 folded in, with no note of their rows


@dataclass(frozen=True, kw_only=True)
class Run:
    """Consecutive versions of one checkpoint in consecutive entries, each on top of the last."""

    checkpoint: int
    first: int
    last: int
    position: int  # of the entry of `first`
    base: int | None  # the version under `first`, or None if that is the checkpoint's own file
    changes: int  # how many are in effect at `first`


class Recipe(NamedTuple):
    """How to make a version: a file, and then the entries of these versions in turn."""

    file: CatalogFile
    start: int  # the checkpoint's or the compaction's version
    versions: list[range]


class Span(NamedTuple):
    """The versions of one checkpoint from `first` to `last`, or with None all later ones."""

    checkpoint: int
    first: int
    last: int | None


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """A folder's checkpoints and versions, at one point of its log."""

    checkpoints: tuple[Checkpoint, ...] = ()
    runs: tuple[Run, ...] = ()  # rising
    compactions: dict[int, CatalogFile] = field(
        default_factory=dict
    )  # by the version that each holds
    current: Version = UNVERSIONED
    newest: int = -1  # the last number that was taken
    since: Version = UNVERSIONED  # the last save, promotion or rollback that became current
    keep: int = 1  # how many earlier checkpoints stay
    doomed: tuple[str, ...] = ()  # files that retention may be deleting

    def has(self, number: int) -> bool:
        return any(run.first <= number <= run.last for run in self.runs)

    def run_of(self, number: int) -> Run:
        for run in reversed(self.runs):
            if run.first <= number <= run.last:
                return run
        fate = "is gone from the folder" if 0 <= number <= self.newest else "does not exist"
        raise WeightsError(f"version {number} {fate}. `shardplan versions` lists the others")

    def position_of(self, number: int) -> int:
        run = self.run_of(number)
        return run.position + number - run.first

    def changes_at(self, number: int) -> int:
        run = self.run_of(number)
        return run.changes + number - run.first

    def checkpoint_of(self, number: int) -> Checkpoint:
        own = self.run_of(number).checkpoint
        return next(each for each in self.checkpoints if each.version.number == own)

    def last_of(self, checkpoint: Checkpoint) -> int:
        """A checkpoint's newest version, which unless it is staged is the last at which it was
        current."""
        return max(run.last for run in self.runs if run.checkpoint == checkpoint.version.number)

    def earlier(self) -> list[Checkpoint]:
        """The checkpoints that have been current and are not now, the most recent first."""
        once_current = (each for each in self.checkpoints if not each.is_staged)
        return sorted(once_current, key=self.last_of, reverse=True)[1:]

    def versions_in(self, span: Span) -> list[range]:
        last = self.newest if span.last is None else span.last
        own = (run for run in self.runs if run.checkpoint == span.checkpoint)
        ranges = (range(max(run.first, span.first), min(run.last, last) + 1) for run in own)
        return [versions for versions in ranges if versions]

    def recipe(self, number: int) -> Recipe:
        versions: list[range] = []
        while True:
            run = self.run_of(number)
            if folded := [at for at in self.compactions if run.first <= at <= number]:
                start = max(folded)
                return Recipe(
                    self.compactions[start], start, [range(start + 1, number + 1), *versions]
                )
            versions.insert(0, range(run.first, number + 1))
            if run.base is None:
                return Recipe(self.checkpoint_of(number).file, run.first, versions)
            number = run.base

    def files(self) -> set[str]:
        files = (*(each.file for each in self.checkpoints), *self.compactions.values())
        return {file.name for file in files}

    def after_changes(self, position: int, count: int, digest: int) -> "Catalog":
        """The catalog with so many changes on top of the current version, the first at this
        position."""
        if not count or not self.runs:
            return replace(self, newest=self.newest + count)
        base, last = self.current.number, self.newest + count
        run = Run(
            checkpoint=self.run_of(base).checkpoint,
            first=self.newest + 1,
            last=last,
            position=position,
            base=base,
            changes=self.changes_at(base) + 1,
        )
        return replace(self, runs=(*self.runs, run), current=Version(last, digest), newest=last)

    def after(
        self,
        position: int,
        version: Version,
        checkpoint: Checkpoint,
        base: int | None,
        changes: int,
    ) -> "Catalog":
        """The catalog with a save, a promotion or a rollback, which is current unless it is
        staged."""
        own, number = checkpoint.version.number, version.number
        run = Run(
            checkpoint=own, first=number, last=number, position=position, base=base, changes=changes
        )
        checkpoints = {each.version.number: each for each in (*self.checkpoints, checkpoint)}
        runs = (*self.runs, run)
        added = replace(self, checkpoints=tuple(checkpoints.values()), runs=runs, newest=number)
        return added if checkpoint.is_staged else replace(added, current=version, since=version)

    def retained(self, served: Iterable[Span], discard: int | None = None) -> "Catalog":
        """The catalog without what retention lets go.

        The current, the staged, the served and `keep` earlier checkpoints stay, each with its own
        version and with those from its last compaction on. So do the versions that are `served`.
        """
        spans, expired = list(served), self.earlier()[self.keep :]
        listed = {each.version.number for each in self.checkpoints if each not in expired}
        listed -= {x.version.number for x in self.checkpoints if x.is_staged} & {discard}
        listed |= {span.checkpoint for span in spans if self.versions_in(span)}
        for own in listed:
            folded = (at for at in self.compactions if self.run_of(at).checkpoint == own)
            spans += Span(own, own, own), Span(own, max(folded, default=own), None)
        wanted = [versions for span in spans for versions in self.versions_in(span)]
        recipes = [self.recipe(versions.start) for versions in wanted]
        wanted += [versions for recipe in recipes for versions in recipe.versions]
        wanted += [range(recipe.start, recipe.start + 1) for recipe in recipes]
        starts = {recipe.start for recipe in recipes}
        return replace(
            self,
            checkpoints=tuple(each for each in self.checkpoints if each.version.number in listed),
            runs=tuple(part for run in self.runs for part in _parts(run, wanted)),
            compactions={at: file for at, file in self.compactions.items() if at in starts},
        )


def _parts(run: Run, wanted: Iterable[range]) -> Iterator[Run]:
    """What is left of a run. Each range is within one run."""
    own = sorted((x.start, x.stop - 1) for x in wanted if x and run.first <= x.start <= run.last)
    joined: list[list[int]] = []
    for first, last in own:
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(joined[-1][1], last)
        else:
            joined.append([first, last])
    for first, last in joined:
        cut = first - run.first
        base = first - 1 if cut else run.base
        position, changes = run.position + cut, run.changes + cut
        yield replace(run, first=first, last=last, position=position, base=base, changes=changes)
