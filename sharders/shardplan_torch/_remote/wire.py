"""The protocol between a launcher and a worker: four gRPC methods, and their messages.

    Greet     the first call on any connection: a `Greeting` for an `Offer`, or at a rendezvous an
              `Announcement` for a `Greeting`
    Attach    a stream in which each `Demand` is answered by a `Standing`. For as long as it lasts,
              the worker keeps the launcher's version
    LookUp    [kernels], then ids, offsets, weights and `as_rows` for each -> their answers
    Read      [shard], its rows -> those rows

The first two speak JSON, and readers ignore fields that they do not know. A request of the others
is a `Header`, a table of `(type, length)` and those flat arrays, each padded to 8 bytes. It says
all that the answer depends on, so any replica may take it, and more than one.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from shardplan import Plan
from shardplan._schema import RankId
from shardplan_torch._fused.slots import Array
from shardplan_torch._store.catalog import Version

#: Releases with the same number work together. It must rise with any change that an earlier one
#: would misread, here or in what `_layout.py` makes of a plan.
PROTOCOL = 1
SERVICE = "shardplan.Remote"
GREET, ATTACH, LOOK_UP, READ = "Greet", "Attach", "LookUp", "Read"
#: How many versions a worker offers at once.
MOST_OFFERED = 512
HEADER = struct.Struct("<6q")

_TYPES = tuple(map(np.dtype, (np.bool_, np.int32, np.int64, np.float32)))
_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}
_ENTRY = struct.Struct("<2q")
_LEAST_LIMIT_BYTES, _GRPC_LIMIT_BYTES = 1 << 30, 2**31 - 1


class Greeting(BaseModel, frozen=True):
    """What every release understands."""

    protocol: int = PROTOCOL


class Offer(Greeting, frozen=True):
    """The rank that a worker serves."""

    plan: str
    device_group: str
    rank: int
    layout: int  # its fingerprint
    worker: int  # a random number, which tells one worker under two addresses from two
    limit_bytes: int

    @property
    def place(self) -> RankId:
        return RankId(self.device_group, self.rank)


class Announcement(Greeting, frozen=True):
    """Where a worker listens, and the names in its certificate."""

    address: str
    names: tuple[str, ...]


class Demand(BaseModel, frozen=True):
    """What a launcher has for the worker's rank."""

    launcher: int  # a random number
    plan: str
    layout: int
    checkpoint: Version
    version: Version
    wanted: Version  # the one that it would move to
    follows: bool  # if not, it stays at its version


class Standing(BaseModel, frozen=True):
    """What a worker can do for that launcher."""

    is_loading: bool = False
    is_draining: bool = False
    versions: frozenset[Version] = frozenset()  # from the launcher's on
    fault: str = ""  # why it reads no more changes


class Header(NamedTuple):
    """The fields of `HEADER`."""

    launcher: int
    layout: int
    version: int  # at which to answer
    digest: int
    answer_bytes: int
    arrays: int


class RefusedError(Exception):
    """One side will not work with the other, or a worker will not run a request."""


def refusal(what: str, workers: object, launchers: object) -> str:
    return f"the worker has {what} {workers} and the launcher has {what} {launchers}"


def limit_bytes(plan: Plan, place: RankId) -> int:
    """The most that one request, or its answer, may take."""
    rank = next(rank for rank in plan.ranks if (rank.device_group, rank.rank) == place)
    return min(max(_LEAST_LIMIT_BYTES, 4 * rank.buffer_bytes), _GRPC_LIMIT_BYTES)


def pack(header: Header, arrays: Sequence[Array]) -> bytes:
    parts: list[bytes | memoryview] = [HEADER.pack(*header)]
    parts += [_ENTRY.pack(_CODES[array.dtype], array.size) for array in arrays]
    for array in arrays:
        if size := array.nbytes:
            parts += (array.data if array.flags.c_contiguous else array.tobytes()), bytes(-size % 8)
    return b"".join(parts)


def header_of(request: bytes) -> Header:
    if len(request) < HEADER.size:
        raise RefusedError(f"a request of {len(request)} bytes has no header")
    return Header._make(HEADER.unpack_from(request))


def unpack(request: bytes, count: int, most: int) -> list[Array]:
    """A request's arrays, in a copy of it, since compiled code takes none that is read-only."""
    start = HEADER.size + count * _ENTRY.size
    if not 0 <= count <= most or start > len(request):
        raise RefusedError(f"a request of {len(request)} bytes cannot have {count} arrays")
    arrays, own = [], bytearray(request)
    for code, length in _ENTRY.iter_unpack(request[HEADER.size : start]):
        if not 0 <= code < len(_TYPES):
            raise RefusedError(f"no type of array has the code {code}")
        size = length * _TYPES[code].itemsize
        if not 0 <= size <= len(own) - start:
            raise RefusedError(f"an array of length {length} does not fit its request")
        arrays.append(np.frombuffer(own, _TYPES[code], length, start))
        start += size + -size % 8
    if start != len(own):
        raise RefusedError(f"the request has {len(own)} bytes, and its arrays end at {start}")
    return arrays
