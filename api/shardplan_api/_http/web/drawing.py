"""The jobs that draw a plan's page. They run in a worker, since a large plan takes a while."""

from typing import Any

from shardplan._pictures.facts import Facts
from shardplan._pictures.html import Page
from shardplan._pictures.page import plan_page, reasons
from shardplan_api._store.stored_plan import StoredPlan


def page_of(stored: StoredPlan) -> Page:
    return plan_page(stored.plan(), served=True)


def reasons_of(stored: StoredPlan, table: int) -> dict[str, Any]:
    return reasons(Facts(stored.plan()), table)
