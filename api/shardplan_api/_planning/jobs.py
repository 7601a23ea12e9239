"""What a worker process does: read a body, or search for a plan.

Both hold the interpreter for up to seconds, so neither runs in the process that serves HTTP.
"""

import hashlib
import json
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import shardplan
from shardplan import InvalidRequestError, NoPlanError, Request, ServiceError, Topology
from shardplan._documents.document import read_source
from shardplan_api._planning.topologies import parse_request
from shardplan_api._store.stored_plan import StoredPlan

LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Reading:
    """A valid request with its defaults filled in. However it was spelt, its digest is the same."""

    digest: str
    request_json: bytes


def read(body: bytes, topologies: Mapping[str, Topology]) -> Reading:
    source = read_source(body, "request")
    request = parse_request(source.data, [source], lambda: topologies)
    filled = request.model_dump_json().encode()
    return Reading(hashlib.sha256(filled).hexdigest(), filled)


def search(request_json: bytes) -> StoredPlan:
    return StoredPlan.of(shardplan.make_plan(Request.parse(json.loads(request_json))))


def frame(message: object) -> bytes:
    # Pickles pass only between the service and its own children, over pipes.
    content = pickle.dumps(message)
    return LENGTH.pack(len(content)) + content


def main(parent: int, niceness: int) -> None:
    # A signal sent to the whole process group is for the service, which lets searches finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.nice(niceness)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _send(replies, None)
    while header := sys.stdin.buffer.read(LENGTH.size):
        _send(replies, _outcome(*pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(header)))))


def _outcome(job: Any, arguments: tuple[Any, ...]) -> object:
    try:
        return job(*arguments)
    except (InvalidRequestError, NoPlanError) as error:
        return error
    except MemoryError:
        return ServiceError("The worker ran out of memory.", code="worker_died")
    except Exception:
        return RuntimeError(traceback.format_exc())


def _send(replies: BinaryIO, message: object) -> None:
    replies.write(frame(message))
    replies.flush()


def _end_with(parent: int) -> None:
    """A service that was killed must not leave its searches running."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
