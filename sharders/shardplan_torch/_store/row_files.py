"""Row files: where the parts of a large change lie, so that no writer holds all of it in memory.

Each of a trainer's ranks writes its own, and one entry then commits them all. Like a weights file,
a row file has a name of its own, and a lease keeps it until its commit.
"""

import secrets
from collections.abc import Iterable, Iterator
from itertools import chain

from shardplan_torch._sources.source import Key
from shardplan_torch._store.entry import Part, Rows, encode_rows
from shardplan_torch._store.leases import Claim, Lease
from shardplan_torch._store.storage import Storage

#: The most that the parts inside an entry take together.
INLINE_BYTES = 4 << 20

Parts = list[tuple[Part, bytes]]


def stored_parts(
    storage: Storage, rows: Iterable[tuple[Key, Rows]], writers: int = 1
) -> tuple[Parts, Lease | None]:
    """These rows as the parts of a `Body`. If they are more than this writer's share of an entry,
    they are written to a file as they come, whose lease the caller keeps until it commits."""
    parts, size_bytes, encoded = Parts(), 0, (encode_rows(*each) for each in rows)
    for part, data in encoded:
        parts.append((part, data))
        if (size_bytes := size_bytes + len(data)) > INLINE_BYTES // writers:
            break
    else:
        return parts, None
    name, in_file = f"rows/{secrets.token_hex(8)}", Parts()

    def content() -> Iterator[bytes]:
        start = 0
        for part, data in chain(parts, encoded):
            in_file.append((part._replace(start=start, file=name), b""))
            start += len(data)
            yield data

    (lease := Lease(storage)).hold(Claim(files=(name,)))
    storage.write(name, content())
    return in_file, lease
