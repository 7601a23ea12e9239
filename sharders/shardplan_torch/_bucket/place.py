"""A place: a path in a file system or in a bucket, from what a user gives."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeGuard, TypeVar

from shardplan import WeightsError
from shardplan_torch._bucket.background import in_background
from shardplan_torch._bucket.client import VARIABLES, Bucket, BucketError, Status, bucket_at

Item = TypeVar("Item")
Result = TypeVar("Result")

# `Path("s3://models")` keeps only one slash.
_URL = re.compile(r"\s*([^/]+(?=:/)|s3|gs|az):(/*)([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_REQUESTS_AT_ONCE = 4


@dataclass(frozen=True)
class BucketPath:
    """A key in a bucket, with the methods of `Path` that readers use."""

    url: str  # of the bucket
    key: str
    bucket: Bucket = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.url}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketPath":
        return replace(self, key=f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "BucketPath":
        return replace(self, key=self.key.rpartition("/")[0])

    def absolute(self) -> "BucketPath":
        return self

    def is_file(self) -> bool:
        return bool(self.bucket.status(self.key))

    def is_dir(self) -> bool:
        return bool(self.bucket.names(self.key))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Status:
        if (status := self.bucket.status(self.key)) is None:
            raise FileNotFoundError(2, "No such object")
        return status

    def read_bytes(self) -> bytes:
        if (data := self.bucket.read(self.key, 0, self.stat().st_size)) is None:
            raise FileNotFoundError(2, "No such object")
        return bytes(data)


Place = Path | BucketPath
#: A place as a user names it: a path, or an s3://, gs:// or az:// URL.
Named = str | os.PathLike[str] | BucketPath


def is_named(value: object) -> TypeGuard[Named]:
    return isinstance(value, str | os.PathLike | BucketPath)


def place_of(named: object) -> Place:
    """A URL never becomes a local path. It makes no request."""
    if isinstance(named, BucketPath):
        return named
    if not isinstance(named, str | os.PathLike):
        raise WeightsError(f"a checkpoint's folder must be a path, not {type(named).__name__}")
    if not (found := _URL.fullmatch(os.fspath(named))):
        return Path(named)
    scheme, name, steps = found[1].lower(), found[3], list(filter(None, found[4].split("/")))
    if scheme not in VARIABLES:
        raise WeightsError(
            f"{scheme}:// is no storage that shardplan knows. Give a path, or a URL that starts "
            "with s3://, gs:// or az://. For another S3 service, set AWS_ENDPOINT_URL"
        )
    if not (found[2] and re.fullmatch(r"[\w.-]+", name, re.ASCII)):  # it may hold a password
        raise WeightsError(
            f"a URL is {scheme}://BUCKET/FOLDER, with only the bucket's name. Credentials and the "
            f"endpoint come from the {VARIABLES[scheme]}* variables"
        )
    key, url = "/".join(steps), f"{scheme}://{name}"
    if {".", ".."} & set(steps) or not key.isprintable():
        raise WeightsError(f"{key!r} is no key in {url}: it has '.', '..' or a control character")
    return BucketPath(url, key, bucket_at(url))


def matching(folder: Place, pattern: str) -> list[Place]:
    """What a folder holds whose name fits a glob, in the order of the names."""
    if isinstance(folder, Path):
        return [*sorted(folder.glob(pattern))]
    return [folder / x for x in sorted(folder.bucket.names(folder.key)) if fnmatchcase(x, pattern)]


def read_ahead(
    place: Place | None, read: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """`read` of each item in turn. A bucket is slow to answer, so it is asked for several at
    once."""
    if not isinstance(place, BucketPath) or len(items) < 2:
        yield from map(read, items)
        return
    asked = deque[Future[Result]]()
    for item in items:
        asked.append(in_background(partial(read, item)))
        if len(asked) == _REQUESTS_AT_ONCE:
            yield asked.popleft().result()
    while asked:
        yield asked.popleft().result()


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Ends the block if a file is missing or damaged, but not if its bucket gives no answer."""
    try:
        yield
    except BucketError:
        raise
    except WeightsError:
        pass
