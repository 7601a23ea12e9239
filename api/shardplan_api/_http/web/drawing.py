"""The jobs that read what is stored, for the pages. They run in a worker: a large plan is slow."""

from collections.abc import Sequence
from typing import Any

from shardplan import ShardplanError, diff
from shardplan._documents.yaml_text import to_yaml
from shardplan._pictures.changes import changes_page
from shardplan._pictures.facts import Facts
from shardplan._pictures.fleet import fleet_page
from shardplan._pictures.html import Html, Page
from shardplan._pictures.page import plan_page, reasons, summary
from shardplan._schema import concise
from shardplan_api._http.pages import Site, assets
from shardplan_api._planning.topologies import Named
from shardplan_api._store.description import FIRST_WORD, Description
from shardplan_api._store.stored import StoredFleet, StoredPlan


def page_of(stored: StoredPlan, site: Site) -> Html:
    return site.render(_with_links(plan_page(stored.plan(), served=True), "plan_links.js"))


def diff_page_of(before: StoredPlan, after: StoredPlan, site: Site) -> Html:
    page = changes_page(diff(before.plan(), after.plan()))
    return site.render(_with_links(page, "diff_links.js"))


def fleet_page_of(stored: StoredFleet, site: Site) -> Html:
    return site.render(_with_links(fleet_page(stored.fleet()), "fleet_links.js"))


def changes_of(before: StoredPlan, after: StoredPlan) -> dict[str, Any]:
    return changes_page(diff(before.plan(), after.plan())).data


def summary_of(stored: StoredPlan) -> dict[str, Any]:
    return summary(Facts(stored.plan()))


def reasons_of(stored: StoredPlan, table: int) -> dict[str, Any]:
    return reasons(Facts(stored.plan()), table)


def request_of(stored: StoredPlan) -> dict[str, str]:
    return {"id": stored.id, "text": to_yaml(concise(stored.plan().request))}


def descriptions_of(
    plans: Sequence[tuple[StoredPlan, str | None]], topologies: Named
) -> list[Description]:
    descriptions = []
    for stored, known_as in plans:
        try:
            descriptions.append(Description.of(stored.plan(), topologies, known_as))
        except ShardplanError:
            # One that is damaged, or is of a newer format, must not hold up the others.
            descriptions.append(Description(stored.id, {}, FIRST_WORD))
    return descriptions


def _with_links(page: Page, script: str) -> Page:
    return page._replace(parts=[*page.parts, *assets(script)])
