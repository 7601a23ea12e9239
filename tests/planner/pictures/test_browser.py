"""The pages that `show` writes, in headless Chromium."""

import pytest

from shardplan import diff, show
from tests.support.browser import cut_figures, expect
from tests.support.pictures import (
    CPU,
    GPU,
    HOSTILE,
    PLACEMENTS,
    TABLES,
    colossal,
    hostile,
    lopsided,
    mixed,
    placed,
    request,
    table,
)


@pytest.fixture
def open_file(page, tmp_path):
    def open_file(plan, **options):
        show(plan, html=tmp_path / "plan.html", **options)
        page.goto((tmp_path / "plan.html").as_uri())

    return open_file


def names(page):
    return page.locator("#tables button").all_text_contents()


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
    assert page.locator("#ranks .bar").evaluate_all(ends) == pytest.approx(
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


def test_an_exact_name_comes_first_and_every_word_must_match(page, open_file):
    tables = [table("cat_19", pooling_factors=90), table("cat_1"), *TABLES]
    whole = dict.fromkeys(["cat_19", "cat_1"], ("table_wise", ("gpu", 3)))
    open_file(placed(request(tables), PLACEMENTS | whole))
    search = page.get_by_label("Search tables")
    search.fill("cat_")
    assert names(page) == ["cat_19", "cat_1"]
    search.fill("cat_1")
    search.press("Enter")
    expect(page.locator("#detail h2")).to_have_text("cat_1")
    for query, found in [("gpu:3 column_wise", ["wide"]), ("gpu:1 column_wise", [])]:
        search.fill(query)
        assert names(page) == found
    search.fill("gpu:0 cpu:0")
    assert names(page) == ["items"]


@pytest.mark.parametrize("width", [390, 1280])
def test_a_linked_table_is_scrolled_into_view(page, open_file, width):
    page.set_viewport_size({"width": width, "height": 600})
    open_file(mixed())
    page.goto(page.url.partition("#")[0] + "#%74iny")
    expect(page.locator("#detail h2")).to_have_text("tiny")
    expect(page.locator(".grid")).to_be_in_viewport(ratio=0.99)
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator(".grid")).to_be_in_viewport(ratio=0.99)


def test_long_names_cut_no_figure(page, open_file):
    gpus, cpus = "inference_gpus_us_east_1", "host_memory_of_the_rack2"
    groups = [{**GPU, "name": gpus, "memory": "64MiB"}, {**CPU, "name": cpus}]
    name = "user_watch_history_of_the_last_90_days"
    shards = "row_wise", (gpus, 0, 500), (cpus, 0, 1 << 22)
    plan = placed(request([table(name, 500 + (1 << 22))], groups), {name: shards})
    for subject, options in ((plan, {"table": name}), (diff(mixed(), plan), {})):
        open_file(subject, **options)
        for width in (1280, 950, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert cut_figures(page) == [], width


def test_a_diff_has_what_moved_and_what_the_request_changed(page, open_file):
    tables = [table("users", 1 << 20, pooling_factors=3), *TABLES[1:]]
    moved = {**PLACEMENTS, "users": ("table_wise", ("cpu", 0))}
    open_file(diff(mixed(), placed(request(tables, batch_size=8), moved)))
    expect(page.locator("#summary")).to_contain_text("1 of 4 tables moved; 32.00 MiB to copy")
    cells = ["users", "table_wise gpu:1", "table_wise cpu:0", "32.00 MiB"]
    expect(page.get_by_label("Tables").locator("td")).to_have_text(cells)
    assert page.locator(".field > *").all_text_contents() == [
        *("model.modules.sparse.tables.users.pooling_factors", "1 → 3"),
        *("batch_size", "256 → 8"),
    ]

    open_file(diff(mixed(), hostile()))
    assert page.locator("img, b, i").count() == 0
    assert page.locator("main").text_content().replace("\n", "").isprintable()


def test_disk_groups_stand_out(page, open_file):
    groups = [{**CPU, "memory": "1MiB"}, {**CPU, "name": "nvme", "storage": "disk"}]
    cuts = ("row_wise", ("cpu", 0, 100), ("nvme", 0, 900))
    open_file(placed(request([table("t")], groups), {"t": cuts}), table="t")
    expect(page.locator("#headlines")).to_contain_text("cold reads a batch")
    expect(page.locator(".tile.disk")).to_contain_text("28.12 KiB on disk")
    expect(page.locator(".bar.disk")).to_have_count(CPU.get("world_size", 1))


@pytest.mark.parametrize(("make", "marked"), [(mixed, "the gather"), (lopsided, "cpu:1")])
def test_the_time_view_marks_the_bottleneck(page, open_file, make, marked):
    open_file(make())
    page.get_by_label("Time").check()
    expect(page.locator(".card", has_text="Bottleneck").locator(".figure")).to_have_text(marked)
    marks = page.locator("#latency .row .most, .rank.most .name").all_text_contents()
    assert {mark[: len(marked)] for mark in marks} == {marked}


def test_the_work_of_a_rank_on_the_same_cores_is_not_drawn_as_kernel_calls(page, open_file):
    open_file(lopsided())
    page.get_by_label("Time").check()
    bar = page.locator(".bar", has=page.get_by_role("button", name="cold on cpu:0"))
    shared = bar.get_by_title("ranks on the same cores")
    assert shared.bounding_box()["width"] > 0.8 * bar.bounding_box()["width"]


@pytest.mark.parametrize("name", ["wide", "users on gpu:1"])
def test_a_chosen_table_comes_into_view_on_a_phone(page, open_file, name):
    page.set_viewport_size({"width": 390, "height": 700})
    open_file(mixed())
    page.get_by_role("button", name=name, exact=name == "wide").click()
    assert 0 < page.locator(".grid").bounding_box()["y"] < 600


def test_a_slash_starts_a_new_search_each_time(page, open_file):
    open_file(mixed())
    for keys, name in [("/wide\n", "wide"), ("/tiny\n", "tiny"), ("//users\n", "users")]:
        page.keyboard.type(keys)
        assert page.locator("#detail h2").text_content() == name


def test_a_table_is_found_with_its_module(page, open_file):
    open_file(mixed())
    page.get_by_label("Search tables").fill("sparse:users")
    assert names(page) == ["users"]


def test_long_group_names_overflow_nothing(page, open_file):
    gpus, cpus = "inference_gpus_" * 6, "host_memory_of_" * 6
    groups = [{**GPU, "name": gpus, "memory": "64MiB"}, {**CPU, "name": cpus}]
    made = request([table("t", 1 << 22)], groups, constraints={"t": {"device_group": [gpus, cpus]}})
    plan = placed(made, {"t": ("row_wise", (gpus, 0, 1 << 20), (cpus, 0, 3 << 20))})
    overflowing = """boxes => boxes.filter(box => box.scrollWidth > box.clientWidth + 1)
        .map(box => box.textContent.slice(0, 60))"""
    for subject, options in ((plan, {"table": "t"}), (diff(mixed(), plan), {})):
        open_file(subject, **options)
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        for width in (1280, 950, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.locator("html, .card, .scroll").evaluate_all(overflowing) == [], width


def test_a_diff_gives_the_value_of_a_default(page, open_file):
    def plan(table_fields, group_fields, **fields):
        made = request([table("t", **table_fields)], [{**CPU, **group_fields}], **fields)
        return placed(made, {"t": ("table_wise", ("cpu", 0))})

    tables = {"data_type": "FP16", "feature_names": ["f"], "steps": ["mch"]}
    groups = {"reserve": "1MiB", "cores": 4, "local_world_size": 1, "hardware": {"cache_reach": 2}}
    rules = {"t": {"ranks": [0]}}
    before, after = plan({}, {}), plan(tables, groups, replan_tolerance=0.5, constraints=rules)
    open_file(diff(before, after))
    reach = before.request.topology.device_groups[0].hardware.cache_reach
    assert sorted(page.locator(".field p").all_text_contents()) == sorted(
        [
            *("INT8 → FP16", "[t] → [f]", "[] → [mch]", "0 → 1MiB", "1 → 4", f"{reach:g} → 2"),
            *("none → {ranks: [0]}", "0.05 → 0.5"),
        ]
    )
