"""The pages in headless Chromium, found on PATH."""

import shutil

import pytest

from shardplan import Plan, show
from tests.support.pictures import HOSTILE, colossal, hostile, mixed
from tests.support.server import Server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")

REQUEST = """\
model:
  modules:
    - kind: embedding_bag
      tables:
        - {name: items, num_embeddings: 3000000, embedding_dim: 28}
        - {name: users, num_embeddings: 200000, embedding_dim: 28}
topology:
  device_groups:
    - {name: gpu, compute_device: cuda, world_size: 2, memory: 64MiB}
constraints:
  items: {sharding_types: [row_wise]}
"""


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture
def page(browser):
    """Any script error, policy violation or dialog fails the test."""
    faults = []
    with browser.new_context(http_credentials={"username": "", "password": "secret"}) as context:
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "status of" in message.text or faults.append(message))
        yield page
    assert faults == []


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("web"), "--workers", 1, token="secret") as server:
        yield server


@pytest.fixture
def open_file(page, tmp_path):
    def open_file(plan, **options):
        show(plan, html=tmp_path / "plan.html", **options)
        page.goto((tmp_path / "plan.html").as_uri())

    return open_file


def submit(page, text):
    page.get_by_label("Request").fill(text)
    page.keyboard.press("Control+Enter")


def names(page):
    return page.locator("#tables button").all_text_contents()


def test_from_a_pasted_request_to_a_clicked_shard(page, guarded):
    policy = page.goto(guarded.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    submit(page, REQUEST)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    plan = Plan.load(download.value.path())

    page.get_by_role("link", name="Open the plan").click()
    expect(page.locator("h1")).to_have_text(f"Plan {plan.id[:12]}")
    page.get_by_role("button", name="items on gpu:1").first.click()
    shards = len(plan.placements()["", "items"].shards)
    expect(page.locator(".lit")).to_have_count(shards)
    expect(page.locator(".tile")).to_have_count(shards)
    expect(page.locator(".why")).to_contain_text("Constraint 'items' sets sharding_types")

    page.get_by_role("link", name="New plan").click()
    expect(page.locator("#recent")).to_contain_text(plan.id[:12])


def test_the_pages_need_the_token_and_a_real_plan(guarded):
    plan = guarded.http.post("/v1/plans", content=REQUEST).json()["id"]
    for path in ("/", f"/plans/{plan}", f"/plans/{plan}/tables/0"):
        assert guarded.http.get(path).status_code == 200
        assert guarded.http.get(path, headers={"Authorization": ""}).status_code == 401
    for path in (f"/plans/{'0' * 64}", f"/plans/{plan}/tables/2", f"/plans/{plan}/tables/-1"):
        assert guarded.http.get(path).json()["code"] == "not_found"


def test_errors_stand_beside_the_input(page, guarded):
    page.goto(guarded.url)
    submit(page, REQUEST.replace("name: users,", "name: users, <b>pooling</b>: SUM,"))
    expect(page.locator("#result")).to_contain_text("<b>pooling</b>")
    expect(page.locator("#gutter .wrong")).to_have_text("6")
    page.get_by_role("button", name="line 6").click()
    assert "name: users" in page.get_by_label("Request").evaluate(
        "editor => editor.value.slice(editor.selectionStart, editor.selectionEnd)"
    )


def test_a_refused_example_is_planned_with_a_remedy(page, guarded):
    page.goto(guarded.url)
    page.get_by_label("Example").select_option(index=4)
    text = page.get_by_label("Request").input_value()
    remedies = page.get_by_role("button", name="Plan with this")
    for remedy in (remedies.first, remedies.last):
        page.get_by_role("button", name="Plan", exact=True).click()
        expect(page.locator("#result")).to_contain_text("Tables at fault: items")
        remedy.click()
        expect(page.get_by_role("link", name="Open the plan")).to_be_focused()
    assert page.get_by_label("Request").input_value() == text


def test_a_file_needs_no_network_and_is_drawn_to_scale(page, open_file):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    open_file(mixed(), table="wide")
    expect(page.locator(".why")).to_contain_text("this plan")
    expect(page.locator(".tile").last).to_contain_text("cols 28-119")
    narrow, wide = (tile.bounding_box()["width"] for tile in page.locator(".tile").all())
    assert wide / narrow == pytest.approx(92 / 28, rel=0.01)

    def share(label):
        shard = page.get_by_role("button", name=label)
        return shard.bounding_box()["width"] / shard.locator("..").bounding_box()["width"]

    assert share("users on gpu:1") == pytest.approx(32 / 64, abs=0.005)
    assert share("items on cpu:0") == pytest.approx(96 / 1024, abs=0.005)
    page.get_by_label("Time").check()
    slowest = max(rank.latency_us for rank in mixed().ranks)
    ends = """bars => bars.map(bar => {
        const last = [...bar.querySelectorAll(":not(.pin)")].at(-1);
        return (last.offsetLeft + last.offsetWidth) / bar.offsetWidth;
    })"""
    assert page.locator(".bar").evaluate_all(ends) == pytest.approx(
        [rank.latency_us / slowest for rank in mixed().ranks], abs=0.01
    )
    expect(page.locator(".lit")).to_have_count(2)
    assert asked == [page.url.partition("#")[0]]


def test_the_keyboard_does_everything(page, open_file):
    open_file(mixed())

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Tab", "ArrowRight")
    expect(page.locator("#scale")).to_contain_text("slowest rank")
    press("ArrowLeft", "Tab", "ArrowDown", "ArrowRight", "Enter")
    expect(page.locator("#detail h2")).to_have_text("users")
    press("Tab", "Tab", "Enter")
    assert names(page) == ["items", "tiny", "users", "wide"]
    press(*["Tab"] * 6, "ArrowDown", "Space")
    expect(page.locator(".lit")).to_have_count(4)
    press("/", "w", "i", "d", "Enter")
    expect(page.locator("#detail h2")).to_have_text("wide")
    press("Escape", "Escape")
    expect(page.locator(".lit")).to_have_count(0)
    assert len(names(page)) == 4


def test_names_stay_text(page, open_file):
    open_file(hostile())
    assert sorted(names(page)) == sorted(repr(name)[1:-1] for name in HOSTILE)
    for name in page.locator("#tables button").all():
        name.click()
        expect(page.locator("#detail h2")).to_have_text(name.text_content())
    assert page.locator("img, b, i").count() == 0
    assert page.locator("script").count() == 2
    assert page.title().startswith("Plan ")


def test_two_thousand_tables_are_searched_and_sorted(page, open_file):
    plan = colossal()
    open_file(plan)
    assert page.locator("*").count() < 4000
    page.locator("th button", has_text="Rows").click()
    longest = max(plan.request.model.tables(), key=lambda pair: pair[1].num_embeddings)[1]
    assert names(page)[0] == longest.name
    page.locator("th button", has_text="Table").click()
    assert names(page)[:3] == ["t0", "t1", "t2"]
    page.locator("#tables tr").last.scroll_into_view_if_needed()
    expect(page.locator("#tables tr")).to_have_count(100)
    page.locator(".rank .name").nth(1).click()
    assert names(page) == plan.request.model.labels()[1::80]
    page.get_by_label("Search tables").fill("T2001")
    page.get_by_role("button", name="t2001", exact=True).click()
    expect(page.locator(".holds .name")).to_have_text("gpu:1")


def test_light_dark_and_narrow(page, open_file):
    open_file(hostile(), table=HOSTILE[5])
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        red = "body => parseInt(getComputedStyle(body).backgroundColor.slice(4))"
        colours.append(page.locator("body").evaluate(red))
    assert colours[0] > 200 > 50 > colours[1]
