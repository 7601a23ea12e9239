"""What a worker process does for the pages, as a large plan takes a while to read and draw.

The process that serves HTTP only names these functions, so the cost model is imported inside them.
"""

from typing import Any

from shardplan._pictures.html import Page
from shardplan_api._store.stored_plan import StoredPlan


def page_of(stored: StoredPlan) -> Page:
    from shardplan._pictures.page import plan_page

    return plan_page(stored.plan(), served=True)


def reasons_of(stored: StoredPlan, table: int) -> dict[str, Any]:
    from shardplan._pictures.facts import Facts
    from shardplan._pictures.page import reasons

    return reasons(Facts(stored.plan()), table)
