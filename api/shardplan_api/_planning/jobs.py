"""The two jobs that make a plan: reading a body, and searching.

Both hold the interpreter for up to seconds, so neither runs in the process that serves HTTP.
"""

import hashlib
import json
from dataclasses import dataclass

import shardplan
from shardplan import Request
from shardplan._schema import read_part
from shardplan_api._planning.topologies import Named, parse_request
from shardplan_api._store.description import Description
from shardplan_api._store.stored_plan import StoredPlan


@dataclass(frozen=True)
class Reading:
    """A valid request with its defaults filled in. However it was spelt, its digest is the same."""

    digest: str
    request_json: bytes


def read(body: bytes, topologies: Named) -> Reading:
    source = read_part(body, "request")
    request = parse_request(source.data, [source], lambda: topologies)
    filled = request.model_dump_json().encode()
    return Reading(hashlib.sha256(filled).hexdigest(), filled)


def search(request_json: bytes, topologies: Named) -> tuple[StoredPlan, Description]:
    plan = shardplan.make_plan(Request.parse(json.loads(request_json)))
    return StoredPlan.of(plan), Description.of(plan, topologies)
