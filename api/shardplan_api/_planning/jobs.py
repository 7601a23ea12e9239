"""The two jobs that make a plan or a fleet: reading a body, and searching.

Both hold the interpreter for up to seconds, so neither runs in the process that serves HTTP.
"""

import hashlib
import json
from dataclasses import dataclass

import shardplan
from shardplan import FleetRequest, Request
from shardplan._schema import read_part
from shardplan_api._planning.topologies import Named, parse_request
from shardplan_api._store.description import Description
from shardplan_api._store.stored import Stored, StoredFleet, StoredPlan


@dataclass(frozen=True)
class Reading:
    """A valid request with its defaults filled in. However it was spelt, its digest is the same."""

    #: What it asks for.
    kind: type[Stored]
    digest: str
    request_json: bytes


def read(kind: type[Stored], body: bytes, topologies: Named) -> Reading:
    source = read_part(body, "request")
    request = (
        FleetRequest.parse(source.data, source)
        if kind is StoredFleet
        else parse_request(source.data, [source], lambda: topologies)
    )
    filled = request.model_dump_json().encode()
    return Reading(kind, hashlib.sha256(filled).hexdigest(), filled)


def search(reading: Reading, topologies: Named) -> tuple[Stored, StoredPlan, Description]:
    """The answer, the plan that it is or holds, and that plan's description."""
    data = json.loads(reading.request_json)
    fleet = shardplan.size_fleet(FleetRequest.parse(data)) if reading.kind is StoredFleet else None
    plan = fleet.plan if fleet else shardplan.make_plan(Request.parse(data))
    stored = StoredPlan.of(plan)
    return StoredFleet.of(fleet) if fleet else stored, stored, Description.of(plan, topologies)
