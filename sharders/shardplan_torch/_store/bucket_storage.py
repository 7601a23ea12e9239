"""A folder in a bucket, as `Storage`. An object appears whole, so it needs no draft."""

import secrets
from contextlib import suppress
from time import monotonic, sleep

from shardplan import WeightsError
from shardplan_torch._bucket.client import BucketError, uncertain
from shardplan_torch._bucket.place import BucketPath, Place
from shardplan_torch._store.storage import DRAFT, Content, LocalStorage, OpenFile, Storage

_PATIENCE_S = 60.0  # with a commit that has had no answer
_COMPARED_BYTES = 4096  # in which any two writers' files differ, unless they are the same


def storage_at(root: Place) -> Storage:
    return BucketStorage(root) if isinstance(root, BucketPath) else LocalStorage(root)


class BucketStorage(Storage):
    root: BucketPath
    poll_s, listing_s = 0.5, 15.0  # each request is paid for

    def __init__(self, root: BucketPath) -> None:
        self.root, self._bucket = root, root.bucket

    def create(self, name: str, content: Content) -> bool:
        """Writes a file, unless its name is taken. A request with no answer may yet arrive. So the
        same bytes are sent until the name is seen to be taken: a writer that gave up on them could
        commit its change a second time."""
        self._check_creates_if_absent()
        data, key, deadline = b"".join(content), self._key(name), monotonic() + _PATIENCE_S
        while True:
            cause: BucketError | None = None
            try:
                if self._bucket.create(key, data):
                    return True
            except BucketError as error:
                cause = error
            try:
                found = self.read(name, 0, _COMPARED_BYTES)
            except BucketError as error:
                cause, deadline = error, 0 if error.is_refusal else deadline
            else:
                if found is not None:
                    return found == data[:_COMPARED_BYTES]
                if cause and cause.is_refusal:
                    raise cause
            if monotonic() > deadline:
                raise uncertain(self.root / name, cause or "other writers are in the way")
            sleep(0.05)

    def write(self, name: str, content: Content, durable: bool = True, size_bytes: int = 0) -> None:
        """Writes or replaces a file. Content that is all there takes one request, and any other is
        streamed."""
        if isinstance(content, list):
            self._bucket.put(self._key(name), b"".join(content))
        else:
            self._check_creates_if_absent()  # before an upload that could never be committed
            self._bucket.upload(self._key(name), content, size_bytes)

    def read(self, name: str, start: int, size: int) -> bytes | None:
        data = self._bucket.read(self._key(name), start, size)
        return None if data is None else bytes(data)

    def open(self, name: str) -> OpenFile:
        if (status := self._bucket.status(self._key(name))) is None:
            raise WeightsError(f"cannot open {self.root / name}: it does not exist")
        return _Object(self.root / name, status.st_size)

    def names(self, folder: str) -> list[str]:
        return self._bucket.names(self._key(folder))

    def delete(self, name: str) -> None:
        self._bucket.delete(self._key(name))

    def _key(self, name: str) -> str:
        return (self.root / name).key

    def _check_creates_if_absent(self) -> None:
        """Raises unless the service really refuses to write over an object. Some services take the
        condition, and write anyway."""
        if self._bucket.creates_if_absent:
            return
        key = self._key(f"leases/{secrets.token_hex(8)}{DRAFT}")  # which retention leaves alone
        try:
            is_ignored = all(self._bucket.create(key, b"") for _ in range(2))
        except BucketError as error:
            if not (is_ignored := error.status == 501):
                raise
        with suppress(BucketError):
            self._bucket.delete(key)
        if is_ignored:
            raise WeightsError(
                f"{self.root.url} does not honour create-if-absent, so two writers could overwrite "
                "each other's commits. Nothing has changed. Use a service, or a release of it, "
                "that takes `If-None-Match: *` on a write"
            )
        self._bucket.creates_if_absent = True


class _Object(OpenFile):
    path: BucketPath

    def __init__(self, path: BucketPath, size: int) -> None:
        self.path, self.size = path, size

    def read(self, start: int, size: int) -> bytearray:
        if (data := self.path.bucket.read(self.path.key, start, size)) is None:
            raise WeightsError(f"cannot read {self.path}: it has been removed")
        return bytearray(data)
