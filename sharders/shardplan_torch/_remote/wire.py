"""What crosses a link: a request from the launcher, then answers and a receipt from the worker.

A request is a header of fixed size and a payload: a table of `(type, length)` and those flat
arrays, each padded to 8 bytes. The header announces the payload's size and the answers'. gloo
accepts a message shorter than the buffer that waits for it, so a request that fits the worker's
inbox is one message. A larger one sends its payload after the header.

The receipt comes last because gloo does not wake a receive whose sender dies in the middle of it.
The launcher waits for the small receipt, and by then the answers before it are whole.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from shardplan import Plan
from shardplan._schema import RankId
from shardplan_torch._fused.slots import Array

MAGIC = int.from_bytes(b"shardpl1", "little")
HEADER = struct.Struct("<10q")
#: The request's number, the bytes answered, the `Outcome`, whether the worker has the request's
#: version, whether it is draining, and why it refused or is behind.
RECEIPT = struct.Struct("<5q472s")
#: How many versions a worker offers at once.
MOST_OFFERED = 512
INBOX_BYTES = 8 << 20
INBOX_TAG = 0
UNUSED_TAG = 1

_TYPES = tuple(map(np.dtype, (np.uint8, np.int32, np.int64, np.float32)))
_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}
_ENTRY = struct.Struct("<2q")
_LEAST_LIMIT_BYTES = 1 << 30


class Kind(IntEnum):
    """What a request asks for. Its first array lists the kernels or shards that it is about."""

    PING = 0
    LOOKUP = 1  # ids, offsets and weights for each kernel -> an answer for each
    OFFER = 2  # -> the number and digest of each version that it has after the request's, then -1s
    READ = 3  # [start, stop] for each shard -> those rows


class Outcome(IntEnum):
    """What became of a request."""

    ANSWERED = 0
    REFUSED = 1  # which ends the link
    OTHER_VERSION = 2  # the worker cannot get to the request's version. Each answer is one byte


class Header(NamedTuple):
    """The fields of `HEADER`, with which every request starts."""

    magic: int
    number: int
    received: int  # the launcher has every answer up to this number
    kind: int
    arrays: int
    payload_bytes: int
    answer_bytes: int
    answers: int  # those that are not empty
    version: int  # at which to answer
    digest: int


class RefusedError(Exception):
    """A request or a launcher that the worker will not serve. The message goes back to it."""


def limit_bytes(plan: Plan, place: RankId) -> int:
    """The most that one request, or its answers, may take."""
    rank = next(rank for rank in plan.ranks if (rank.device_group, rank.rank) == place)
    return max(_LEAST_LIMIT_BYTES, 4 * rank.buffer_bytes)


def tag_of(number: int) -> int:
    """The tag of a request's late payload and its answers. The next one is its receipt's.

    Tags of their own keep one request's answer out of another's buffer.
    """
    return 2 + 2 * (number % 2**29)


def tensor_of(message: bytearray) -> torch.Tensor:
    return torch.frombuffer(message, dtype=torch.uint8)


def pack(arrays: Sequence[Array]) -> bytearray:
    """A request with room for its header."""
    parts: list[bytes | memoryview] = [bytes(HEADER.size)]
    parts += [_ENTRY.pack(_CODES[array.dtype], array.size) for array in arrays]
    for array in arrays:
        if size := array.nbytes:
            parts += (array.data if array.flags.c_contiguous else array.tobytes()), bytes(-size % 8)
    return bytearray().join(parts)


def unpack(payload: Array, count: int) -> list[Array]:
    """Views of a payload's arrays."""
    start = count * _ENTRY.size
    if not 0 <= start <= len(payload):
        raise RefusedError(f"a payload of {len(payload)} bytes cannot have {count} arrays")
    arrays = []
    for code, length in _ENTRY.iter_unpack(payload.data[:start]):
        if not 0 <= code < len(_TYPES):
            raise RefusedError(f"no type of array has the code {code}")
        size = length * _TYPES[code].itemsize
        if not 0 <= size <= len(payload) - start:
            raise RefusedError(f"an array of length {length} does not fit its payload")
        arrays.append(np.frombuffer(payload, _TYPES[code], length, start))
        start += size + -size % 8
    if start != len(payload):
        raise RefusedError(f"the payload has {len(payload)} bytes, and its arrays {start}")
    return arrays
