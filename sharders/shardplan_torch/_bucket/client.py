"""The requests that are made of a bucket, through obstore, with its faults as our errors."""

import ctypes
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import Full, Queue
from threading import current_thread, main_thread
from time import monotonic
from typing import Any, NamedTuple

from shardplan import SetupError, WeightsError
from shardplan_torch._bucket.background import in_background

#: By scheme, how the variables start from which obstore takes credentials and the endpoint.
VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}

# obstore's own would go on for three minutes.
_RETRIES = {
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"max_backoff": timedelta(seconds=2)},
}
# A small request that hangs is soon made anew, so that a follower notices the end of an outage.
_SMALL_BYTES, _TIMEOUTS = 256 << 10, ("5s", "60s")
_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 4
_MOST_PARTS = 9000  # S3 takes 10,000
_CAUSES = {"Connect": "cannot be reached", "Timeout": "gives no answer"}

_Chunk = bytes | memoryview


class BucketError(WeightsError):
    """A bucket gave no answer, or refused. So nothing is known of what it holds."""

    status: int | None = None  # of HTTP

    @property
    def is_refusal(self) -> bool:
        """Whether asking again would get the same answer."""
        return 300 <= (self.status or 0) < 500 and self.status not in (408, 429)


def uncertain(entry: object, cause: object) -> BucketError:
    return BucketError(
        f"cannot tell whether {entry} was committed: {cause}. When the bucket answers again, look "
        "at `shardplan versions` before you repeat this"
    )


class Status(NamedTuple):
    """What a bucket says of an object, under the names of `os.stat`."""

    st_size: int
    st_mtime_ns: int
    e_tag: str | None


class Bucket:
    """A client of one bucket, which threads may share. Keys count from the bucket's root."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.creates_if_absent = False  # which has been tried
        try:
            library: Any = importlib.import_module("obstore.store")
        except ImportError:
            raise SetupError(
                f"{url} is in object storage, which needs shardplan's `bucket` extra. "
                "`pip install obstore` adds it"
            ) from None
        # No endpoint is plain HTTP unless a variable says so.
        options = ({"allow_http": True, "timeout": timeout} for timeout in _TIMEOUTS)
        new = partial(library.from_url, url, retry_config=_RETRIES)
        self._quick, self._patient = (
            self._ask("open", "", partial(new, client_options=each)) for each in options
        )

    def status(self, key: str) -> Status | None:
        if not key or not (found := self._ask("read", key, partial(self._quick.head, key), 404)):
            return None
        return Status(found["size"], int(found["last_modified"].timestamp() * 1e9), found["e_tag"])

    def read(self, key: str, start: int, size: int, e_tag: str | None = None) -> memoryview | None:
        """Reads up to `size` bytes of an object. None if there is no such object, or it no longer
        has that `e_tag`."""
        options = {"range": (start, start + max(size, 1))} | ({"if_match": e_tag} if e_tag else {})
        store = self._store_for(size)
        try:
            data = self._ask("read", key, lambda: store.get(key, options=options).bytes(), 404, 412)
        except BucketError as error:
            if error.status != 416:
                raise
            data = b""  # it ends before `start`
        return None if data is None else memoryview(data)[:size]

    def names(self, prefix: str) -> list[str]:
        """The objects and folders directly under a key."""
        found = self._ask("list", prefix, partial(self._quick.list_with_delimiter, prefix or None))
        keys = *found["common_prefixes"], *(each["path"] for each in found["objects"])
        return list({key.rpartition("/")[2]: None for key in keys if key != prefix})

    def put(self, key: str, data: bytes) -> None:
        put = partial(self._store_for(len(data)).put, key, data, use_multipart=False)
        self._ask("write", key, put)

    def create(self, key: str, data: bytes) -> bool:
        """Writes a new object, and gives False if the key is taken or another writer is taking
        it."""
        put = partial(self._store_for(len(data)).put, key, data, mode="create")
        return self._ask("write", key, put, 409, 412) is not None

    def upload(self, key: str, content: Iterable[_Chunk], size_bytes: int) -> None:
        """Writes an object in parts, with few of them in memory. The object appears whole, or not
        at all.

        obstore runs in another thread, since the content may itself be read from a bucket.
        """
        queue: Queue[_Chunk | Exception | None] = Queue(2)

        def taken() -> Iterator[_Chunk]:
            while (chunk := queue.get()) is not None:
                if isinstance(chunk, Exception):
                    raise chunk  # so that obstore aborts the upload
                yield chunk

        part_bytes = max(_PART_BYTES, size_bytes // _MOST_PARTS)
        put = partial(self._patient.put, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)
        upload = in_background(partial(self._try, "write", key, partial(put, key, taken())))
        try:
            for chunk in content:
                _hand_over(queue, chunk, upload)
            _hand_over(queue, None, upload)
        except BaseException:
            in_background(partial(_hand_over, queue, WeightsError("it was given up"), upload))
            with suppress(WeightsError, TimeoutError):
                upload.result(1)
            raise
        upload.result()

    def delete(self, key: str) -> None:
        self._ask("remove", key, partial(self._quick.delete, key), 404)

    def _store_for(self, size_bytes: int) -> Any:
        return self._quick if size_bytes <= _SMALL_BYTES else self._patient

    def _ask(self, verb: str, key: str, request: Callable[[], Any], *nothing: int) -> Any:
        """Makes a request, and gives its answer, or None if that has one of these statuses."""
        attempt, start = partial(self._try, verb, key, request), monotonic()
        for is_last in (False, True):
            try:
                # Ctrl-C cannot reach a thread that is in obstore.
                return (
                    in_background(attempt).result()
                    if current_thread() is main_thread()
                    else attempt()
                )
            except BucketError as error:
                if error.status in nothing:
                    return None
                # obstore does not send a write again whose connection the server had just closed.
                if is_last or error.status or monotonic() > start + 1:
                    raise
        raise AssertionError

    def _try(self, verb: str, key: str, request: Callable[[], Any]) -> Any:
        attempt = f"cannot {verb} {self.url}/{key}"
        if fault := fork_fault():
            raise BucketError(f"{attempt}: {fault}")
        try:
            return request()
        except WeightsError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            raise self._error(attempt, error) from None

    def _error(self, attempt: str, cause: BaseException) -> BucketError:
        """obstore's text has the request's duration and id, which would make each a new fault."""
        text, _, details = str(cause).partition("\n\nDebug source")
        hint = (
            f"Credentials, region and endpoint come from the {VARIABLES[self.url[:2]]}* variables"
        )
        status, host = (
            re.search(r"status code: (\d+)[\w ]*", text),
            re.search(r"\w+://[^/ ]+", text),
        )
        if status:
            said = re.search(r"<Message>(.*?)\.?</Message>", text)
            problem = said[1] if said else status[0]
            problem += f". {hint}" if status[1] in ("301", "400", "401", "403") else ""
        elif host and (kind := re.search(r"kind: (Connect|Timeout)", details)):
            problem = f"{host[0].rpartition('@')[2]} {_CAUSES[kind[1]]}. {hint}"
        else:
            problem = text.rpartition(" - ")[2]
        error = BucketError(f"{attempt}: {problem}")
        error.status = int(status[1]) if status else None
        return error


def _hand_over(queue: Queue[Any], item: object, upload: Future[Any]) -> None:
    while not upload.done():
        with suppress(Full):
            queue.put(item, timeout=0.1)
            return
    upload.result()


_buckets: dict[object, Bucket] = {}
_forked_from: list[int] = []


def bucket_at(url: str) -> Bucket:
    """The client for today's environment variables. It keeps its connections."""
    variables = frozenset(x for x in os.environ.items() if x[0].startswith(VARIABLES[url[:2]]))
    if (url, variables) not in _buckets:
        for name, value in sorted(variables):  # each of which obstore would answer with a panic
            if value != value.strip() and not value.startswith("{"):
                raise WeightsError(f"cannot open {url}: {name} starts or ends with white space")
            if re.fullmatch(r"\w+_ENDPOINT(_URL)?", name) and not re.match(r"https?://.|$", value):
                raise WeightsError(f"cannot open {url}: {name} must start with https:// or http://")
        _buckets[url, variables] = Bucket(url)
    return _buckets[url, variables]


def fork_fault() -> str | None:
    """Why this process may not use a bucket, if it is a fork. A fork has obstore's state and none
    of its threads. A request would hang both processes."""
    if not _forked_from:
        return None
    return (
        f"process {_forked_from[0]}, of which this is a fork, has loaded obstore, which does not "
        "survive a fork. Fork first, or start processes with `spawn`"
    )


def _in_child() -> None:
    if "obstore" in sys.modules:
        _forked_from.append(os.getppid())
        # Destroying a client here would touch the parent's connections.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_buckets))


os.register_at_fork(after_in_child=_in_child)
