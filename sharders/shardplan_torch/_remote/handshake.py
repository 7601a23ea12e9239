"""What the launcher and a worker tell each other through the store, as JSON.

The launcher posts its `Identity`, and sets the seat of each rank that has no link to `VACANT`.
A worker watches its seat for as long as it lives, and takes it by swapping in a `Claim`. So only
the launcher decides that a link is dead, and of two workers for one rank only one is ever asked.
"""

import json
from importlib.metadata import version
from typing import Self

from pydantic import BaseModel

from shardplan import Plan
from shardplan._schema import RankId

LAUNCHER_KEY = "shardplan/launcher"
VACANT = "vacant"


class Identity(BaseModel, frozen=True):
    """What a launcher and a worker must share: plan id, checkpoint digest and version."""

    plan: str
    weights: str
    shardplan: str  # another version might lay the same plan out differently

    @classmethod
    def of(cls, plan: Plan, weights_digest: str) -> Self:
        return cls(plan=plan.id, weights=weights_digest, shardplan=version("shardplan"))

    def refusal(self, worker: "Identity") -> str | None:
        """Why this launcher and that worker cannot work together."""
        differences = [
            f"the worker has {what} {theirs} and the launcher has {what} {ours}"
            for (what, ours), (_, theirs) in zip(self, worker, strict=True)
            if ours != theirs
        ]
        return f"refused at the handshake: {'; '.join(differences)}" if differences else None


class Claim(BaseModel, frozen=True):
    """A worker's offer to serve a rank, which it writes to the rank's seat."""

    identity: Identity
    link: str  # a name that no link has had
    history: str  # the link on which the worker's rows were last set to the checkpoint's


def seat_key(place: RankId) -> str:
    return f"shardplan/seat/{json.dumps(place)}"


def refused_key(place: RankId) -> str:
    """Where a worker that does not match leaves its identity, so that the launcher can say so."""
    return f"shardplan/refused/{json.dumps(place)}"
