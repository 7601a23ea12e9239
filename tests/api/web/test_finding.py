"""Signing in, and finding a plan again, in headless Chromium."""

import pytest

from tests.support import CONFIGS
from tests.support.browser import expect
from tests.support.pictures import HOSTILE, hostile
from tests.support.server import Server
from tests.support.server_requests import request


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    options = "--workers", 1, "--topologies", CONFIGS / "topologies"
    with Server(tmp_path_factory.mktemp("web"), *options, token="open sesame") as server:
        yield server


@pytest.fixture(scope="module")
def ids(guarded):
    """The short ids of 30 plans, newest first."""
    asked = [request(topology="one_gpu"), *map(request, range(1, 29)), hostile().request]
    return [guarded.client.plan(data).id[:12] for data in asked][::-1]


@pytest.fixture
def visit(page, guarded, ids):
    headers = {"Authorization": f"Bearer {guarded.token}"}
    page.request.post(f"{guarded.url}/sign-in", headers=headers)
    return lambda path: page.goto(guarded.url + path)


def listed(page):
    return page.locator(".listing .plan a")


def test_a_link_leads_through_the_sign_in_page(page, guarded, ids):
    reply = page.goto(f"{guarded.url}/plans/{ids[1]}#items")
    assert (reply.status, reply.header_value("www-authenticate")) == (
        401,
        'Bearer realm="shardplan"',
    )
    for token in ("open", "芝麻开门"):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this service's token")
    page.get_by_label("Token").fill(" open sesame ")
    page.keyboard.press("Enter")
    expect(page.locator("#detail h2")).to_have_text("items")
    expect(page.locator(".why")).to_contain_text("this plan")
    assert page.evaluate("document.cookie") == ""

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.request.get(f"{guarded.url}/v1/plans").status == 401


def test_back_after_signing_out_shows_no_plan(page, visit, ids):
    visit("/plans")
    expect(listed(page).first).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.go_back().status == 401


def test_no_reply_may_be_stored(guarded, ids):
    plan = f"plans/{ids[1]}"
    paths = ["", "plans", plan, f"{plan}/tables/0", f"{plan}/diff/{ids[2]}", "web/plans"]
    paths += [f"web/{plan}/request", f"v1/{plan}", "v1/plans", "v1/topologies", "metrics", "absent"]
    assert {guarded.http.get(path).headers.get("cache-control") for path in paths} == {"no-store"}


def test_a_session_that_ends_loses_no_text(page, visit, guarded):
    visit("/")
    page.get_by_label("Request", exact=True).fill("my draft")
    page.context.clear_cookies()
    with page.expect_response("**/v1/plans") as reply:
        page.keyboard.press("Control+Enter")
    assert "Basic" not in reply.value.header_value("www-authenticate")
    expect(page.locator("#result")).to_contain_text("You are signed out")
    page.reload()
    page.get_by_label("Token").fill(guarded.token)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Request", exact=True)).to_have_value("my draft")


def test_a_page_of_another_origin_cannot_post_with_the_session(page, visit, guarded, server):
    page.goto(f"{server.url}/healthz")
    post = "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'})"
    with page.expect_response("**/sign-out") as reply:
        page.evaluate(post, f"{guarded.url}/sign-out")
    assert reply.value.status == 403
    assert visit("/").status == 200


def test_all_plans_are_paged_searched_and_compared(page, visit, ids):
    visit("/")
    page.get_by_role("link", name="All 30 plans").click()
    expect(listed(page)).to_have_text(ids[:25])
    expect(page.locator(".listing tbody tr").first).to_contain_text(HOSTILE[0][:8])
    assert page.locator("img, b, i").count() == 0
    page.get_by_label(f"Compare {ids[1]}").check()
    page.get_by_role("button", name="Older").click()
    page.reload()
    expect(listed(page)).to_have_text(ids[25:])

    page.get_by_label("Search plans").fill("USERS one_gpu")
    expect(listed(page)).to_have_text(ids[-1:])
    cells = ["2 tables · ", "one_gpu gpu: 1 \xd7 l4, 22 GiB", "assumed", "samples a second"]
    expect(page.locator(".listing td")).to_contain_text(cells)
    page.get_by_label(f"Compare {ids[-1]}").check()
    page.get_by_role("link", name="Compare").click()
    expect(page.locator("h1")).to_have_text(f"Plan {ids[1]} → {ids[-1]}")
    page.get_by_role("link", name="Swap").click()
    expect(page.locator("h1")).to_have_text(f"Plan {ids[-1]} → {ids[1]}")

    visit("/plans")
    page.get_by_label("Search plans").fill(ids[7])
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(f"Plan {ids[7]}")


def test_a_bad_link_gets_a_page_with_a_way_home(page, visit, guarded, ids):
    missing = "0" * 12
    for path in (f"/plans/{ids[0][:11]}", f"/plans/{ids[0]}/diff/{missing}", "/a/b%2Fc/<b>/"):
        assert visit(path).status == 404
        assert guarded.http.get(path).json()["code"] == "not_found"
        home = page.get_by_role("link", name="Go to the front page")
        assert home.evaluate("link => link.href") == f"{guarded.url}/"
    for index in (2, -1):
        assert guarded.http.get(f"/plans/{ids[1]}/tables/{index}").status_code == 404


@pytest.mark.parametrize("path", ["/", "/plans"])
def test_a_list_that_fails_to_load_says_so(page, visit, ids, path):
    page.route("**/web/plans?*", lambda route: route.abort(), times=1)
    visit(path)
    expect(page.get_by_role("alert")).to_contain_text("could not be listed")
    page.get_by_role("button", name="Try again").click()
    expect(listed(page).first).to_have_text(ids[0])


def test_the_reference_needs_no_other_host(page, visit, guarded):
    elsewhere = []
    page.route(lambda url: not url.startswith(guarded.url), lambda route: elsewhere.append(route))
    visit("/docs")
    expect(page.locator(".opblock").first).to_contain_text("/v1/plans")
    assert elsewhere == []


def test_the_sides_of_a_comparison_stay_after_back(page, visit, ids):
    visit("/plans")
    page.get_by_label(f"Compare {ids[1]}").check()
    page.get_by_role("button", name="Older").click()
    page.get_by_label(f"Compare {ids[-1]}").check()
    for _ in range(2):
        page.get_by_role("link", name="Compare").click()
        expect(page.locator("h1")).to_have_text(f"Plan {ids[1]} → {ids[-1]}")
        page.go_back()
        expect(listed(page)).to_have_text(ids[25:])


@pytest.mark.parametrize("path", ["/plans/", "/plans/ID/", "/plans/ID/diff/ID/", "/docs/"])
def test_a_link_may_end_in_a_slash(page, visit, guarded, ids, path):
    assert visit(path.replace("ID", ids[1])).status == 200
    page.get_by_role("link", name="Plans", exact=True).click()
    expect(listed(page).first).to_have_text(ids[0])


def test_the_api_takes_the_id_that_the_pages_show(guarded, ids):
    assert guarded.client.get(ids[3]).id.startswith(ids[3])


def test_the_reference_works_behind_a_proxys_prefix(page, visit, guarded):
    prefixed = f"{guarded.url}/team/shardplan/"

    def proxy(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/team/shardplan", "")))

    page.route(f"{prefixed}**", proxy)
    page.goto(prefixed + "docs")
    page.get_by_text("List Topologies").click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/v1/topologies") as reply:
        page.get_by_role("button", name="Execute").click()
    assert (reply.value.url, reply.value.status) == (prefixed + "v1/topologies", 200)
    assert page.get_by_role("link", name="New plan").evaluate("link => link.href") == prefixed
    page.unroute_all(behavior="ignoreErrors")


def test_a_search_finds_only_whole_terms(page, visit, ids):
    visit("/plans")
    for whole, part in [("users", "user"), ("batch 256", "batch 25"), (ids[3][:6], ids[3][:5])]:
        page.get_by_label("Search plans").fill(whole)
        expect(listed(page).filter(has_text=ids[3])).to_be_visible()
        page.get_by_label("Search plans").fill(part)
        expect(page.locator("#found")).to_contain_text("No plan has all these words")


def test_a_rows_model_leads_to_that_models_plans(page, server):
    same = [request(4711, topology="one_gpu"), request(4711, batch_size=8)]
    plans = [server.client.plan(data).id[:12] for data in (*same, request(4712))]
    page.goto(f"{server.url}/plans")
    row = page.locator(".listing tr", has_text=plans[0])
    expect(row).to_contain_text("sparse: items, users")
    row.get_by_title("List this model's plans").click()
    expect(listed(page)).to_have_text(plans[1::-1])
