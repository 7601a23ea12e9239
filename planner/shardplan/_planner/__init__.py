"""From a request to a plan, or to the reason that there is none."""

from shardplan._planner.assembly import assemble
from shardplan._planner.planner import Placed, checked_placement, evaluate, make_plan, place

__all__ = ["Placed", "assemble", "checked_placement", "evaluate", "make_plan", "place"]
