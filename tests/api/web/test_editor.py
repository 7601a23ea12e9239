"""The front page in headless Chromium: edit, plan, and see what that changed."""

import json
import re

import pytest
import yaml

from shardplan import Plan, Request, diff, make_plan
from tests.support import CONFIGS
from tests.support.browser import cut_figures, expect
from tests.support.pictures import drawn, words

REQUEST = """\
# My request.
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
PINNED = REQUEST + "  users: {ranks: [1]}\n  '*': {}\nbatch_size: 64\n"
TOO_BIG = REQUEST.replace("[row_wise]", "[table_wise]")
MODEL = REQUEST[: REQUEST.index("topology")]
NAMED = MODEL + "topology: one_gpu\n"
ONE_GPU = CONFIGS / "topologies" / "one_gpu.yaml"


def planned(text):
    return make_plan(Request.parse(yaml.safe_load(text)))


@pytest.fixture
def editor(page, server):
    policy = page.goto(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    return page.get_by_label("Request", exact=True)


@pytest.fixture
def held(page):
    """The requests for plans, which wait here until the test lets each go on."""
    routes = []
    page.route("**/v1/plans", lambda route: routes.append(route))

    def held(count):
        while len(routes) < count:
            page.wait_for_timeout(10)
        return routes

    return held


def submit(editor, text):
    editor.fill(text)
    editor.press("Control+Enter")


def expect_plan(page, plan):
    expect(page.locator("#result h2")).to_contain_text(f"Plan {plan.id[:12]}")
    expect(page.locator("#stale")).to_be_hidden()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def selection(editor):
    return editor.evaluate("box => box.value.slice(box.selectionStart, box.selectionEnd)")


def open_text(page, text, name="opened.yaml"):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    page.locator("#files").set_input_files(file)


def texts_behind(page, editor, name):
    """Each text that Undo or Redo leads to."""
    walk = """(button, editor) => {
        const texts = [];
        while (!button.disabled) button.click(), texts.push(editor.value);
        return texts;
    }"""
    return page.get_by_role("button", name=name).evaluate(walk, editor.element_handle())


def test_from_a_pasted_request_to_a_clicked_shard_and_back(page, editor):
    submit(editor, REQUEST)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    plan = Plan.load(download.value.path())
    figures = page.locator("#result .figure")
    expect(figures).to_contain_text([f"{plan.samples_per_s:,.0f}", "assumed"])

    page.get_by_role("link", name="Open the plan").click()
    expect(page.locator("h1")).to_have_text(f"Plan {plan.id[:12]}")
    page.get_by_role("button", name="items on gpu:1").first.click()
    shards = len(plan.placements()["", "items"].shards)
    expect(page.locator(".lit")).to_have_count(shards)
    expect(page.locator(".tile")).to_have_count(shards)
    expect(page.locator(".why")).to_contain_text("Constraint 'items' sets sharding_types")

    page.get_by_role("link", name="New plan").click()
    expect(editor).to_have_value(REQUEST)
    expect_plan(page, plan)
    expect(page.locator("#recent")).to_contain_text("All")


def test_planning_again_says_what_changed(page, editor):
    changed = REQUEST.replace("world_size: 2", "world_size: 3").replace("64MiB", "40MiB")
    before, after = planned(REQUEST), planned(changed)
    submit(editor, REQUEST)
    expect_plan(page, before)
    submit(editor, changed)
    printed = [" ".join(line.split()) for line in str(diff(before, after)).splitlines()]
    expect(page.locator("#changed")).to_contain_text(printed[2])
    rows = [" ".join(row.split()) for row in page.locator("#changed tr").all_inner_texts()]
    assert {"Latency", "Throughput", "Memory", "items"} <= {row.split()[0] for row in rows}
    assert set(rows) <= set(printed)
    page.set_viewport_size({"width": 390, "height": 800})
    assert cut_figures(page) == []

    page.reload()
    page.get_by_role("link", name="Compare in full").click()
    expect(page).to_have_url(re.compile(f"/plans/{before.id[:12]}/diff/{after.id[:12]}$"))
    expect(page.locator("#summary")).to_have_text(printed[2])
    expect(page.locator(".field")).to_contain_text(["2 → 3", "64MiB → 40MiB"])


def test_a_result_for_another_text_is_out_of_date(page, editor):
    download = page.get_by_role("link", name="Download")
    submit(editor, REQUEST)
    expect(download).to_be_visible()
    page.get_by_label("Example").select_option(index=4)
    expect(page.locator("#stale")).to_be_visible()
    expect(download).to_be_hidden()
    press(page, "Bring that text back")
    expect(editor).to_have_value(REQUEST)
    expect(download).to_be_visible()

    submit(editor, TOO_BIG)
    remedies = page.get_by_role("button", name="Plan with this")
    expect(remedies.first).to_be_visible()
    editor.press("#")
    expect(remedies).to_have_count(0)
    editor.press("Backspace")
    expect(remedies.first).to_be_visible()


def test_a_second_press_plans_the_second_text(page, editor, held):
    submit(editor, REQUEST)
    held(1)
    submit(editor, PINNED)
    first, second = held(2)
    second.continue_()
    expect_plan(page, planned(PINNED))
    assert first.request.failure == "net::ERR_ABORTED"


def test_a_plan_that_arrives_leaves_the_keyboard_alone(page, editor, held):
    submit(editor, REQUEST)
    page.keyboard.type("# mid-")
    held(1)[0].continue_()
    expect(page.locator("#result")).to_contain_text("Latency")
    page.keyboard.type("word\n")
    expect(editor).to_have_value(REQUEST + "# mid-word\n")
    expect(page.locator("#stale")).to_be_visible()


def test_a_slow_request_is_cancelled(page, editor, held):
    submit(editor, REQUEST)
    (route,) = held(1)
    with page.expect_event("requestfailed") as failed:
        press(page, "Cancel")
    assert failed.value == route.request
    expect(page.locator("#outcome")).to_have_text("Cancelled")
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()


def test_a_remedy_is_written_into_the_editor_and_can_be_undone(page, editor):
    submit(editor, TOO_BIG)
    expect(page.locator("#result")).to_contain_text("Tables at fault: items")
    page.locator("li", has_text="allow row_wise").get_by_role("button").click()
    remedied = TOO_BIG.replace("[table_wise]", "[table_wise, row_wise]")
    expect(editor).to_have_value(remedied)
    expect(page.locator("#gutter .changed")).to_have_text("12")
    expect_plan(page, planned(remedied))
    editor.press("Control+z")
    expect(editor).to_have_value(TOO_BIG)
    press(page, "Redo")
    expect(editor).to_have_value(remedied)


def test_a_stored_plans_request_is_edited_and_compared_with_it(page, editor, server):
    plan = server.client.plan(yaml.safe_load(PINNED))
    editor.fill("my draft")
    page.goto(f"{server.url}/plans/{plan.id}")
    page.get_by_role("link", name="Edit request").click()
    expect_plan(page, plan)
    text = editor.input_value()
    submit(editor, text.replace("world_size: 2", "world_size: 4"))
    expect(page.locator("#changed")).to_contain_text(f"Changes from plan {plan.id[:12]}")
    page.reload()
    press(page, "Undo")
    press(page, "Undo")
    expect(editor).to_have_value("my draft")


def test_files_are_merged_and_a_topology_is_picked(page, editor, tmp_path):
    model, one_gpu = tmp_path / "model.json", ONE_GPU
    model.write_text(json.dumps(yaml.safe_load(REQUEST)["model"]), encoding="utf-16")
    editor.fill("my draft")
    page.locator("#files").set_input_files([model, one_gpu])
    expect(page.locator("#note")).to_have_text("Opened model.json and one_gpu.yaml.")
    press(page, "Plan")
    expect_plan(page, make_plan(Request.load(model, one_gpu)))

    page.get_by_label("Topology").select_option("cpu_ci")
    expect(editor).to_have_value(re.compile("\ntopology: cpu_ci\n"))
    press(page, "Plan")
    expect_plan(page, make_plan(Request.load(model, one_gpu.with_name("cpu_ci.yaml"))))
    press(page, "Undo")
    press(page, "Undo")
    expect(editor).to_have_value("my draft")

    page.locator("#files").set_input_files([one_gpu, one_gpu.with_name("cpu_ci.yaml")])
    expect(page.locator("#note")).to_contain_text("topology: is also given in 'one_gpu.yaml'")
    expect(editor).to_have_value("my draft")


def test_errors_stand_beside_the_input_and_say_when_there_are_more(page, editor):
    submit(editor, REQUEST.replace("name: users,", "name: users, <b>pooling</b>: SUM,"))
    expect(page.locator("#result h2")).to_have_text("The request has 1 error")
    expect(page.locator("#result")).to_contain_text("<b>pooling</b>")
    expect(page.locator("#gutter .wrong")).to_have_text("7")
    press(page, "line 7")
    assert "name: users" in selection(editor)

    submit(editor, REQUEST.replace("tables:\n", "tables:\n" + "        - {name: t}\n" * 30))
    expect(page.locator("#result h2")).to_have_text("The request has at least 20 errors")


def test_a_named_topology_is_written_into_the_text_in_one_step(page, editor):
    editor.fill(MODEL)
    page.get_by_label("Topology").select_option("one_gpu")
    press(page, "Edit topology")
    expect(editor).to_have_value(re.compile("^# My request.*memory: 22GiB", re.DOTALL))
    assert Request.parse(yaml.safe_load(editor.input_value())) == Request.parse(
        yaml.safe_load(MODEL + ONE_GPU.read_text())
    )


def test_typing_that_was_undone_outlasts_later_edits_and_a_reload(page, editor):
    page.get_by_label("Example").select_option(index=1)
    editor.press_sequentially("#mine")
    typed = editor.input_value()
    press(page, "Undo")
    page.get_by_label("Example").select_option(index=2)
    editor.press("#")
    page.reload()
    assert typed in texts_behind(page, editor, "Redo")


def test_typing_outlasts_any_number_of_replacements(page, editor):
    editor.press_sequentially("mine")
    page.get_by_label("Example").evaluate("""list => {
        for (let count = 0; count < 40; count++) {
            list.selectedIndex = 1 + count % 2;
            list.dispatchEvent(new Event("change"));
        }
    }""")
    assert "mine" in texts_behind(page, editor, "Undo")


def test_the_keys_undo_and_redo_typing_and_replacing_alike(page, editor):
    editor.fill("mine")
    page.get_by_label("Example").select_option(index=1)
    example = editor.input_value()
    editor.press("#")
    seen = []
    for keys in ("Control+z", "Control+z", "Control+Shift+z", "Control+y"):
        page.keyboard.press(keys)
        seen.append(editor.input_value())
    assert seen == [example, "mine", example, "#" + example]


def test_ctrl_z_undoes_a_remedy_wherever_the_focus_is(page, editor):
    submit(editor, TOO_BIG)
    press(page, "Plan with this")
    expect(page.locator("#note")).to_contain_text("Written into the request")
    page.keyboard.press("Control+z")
    expect(editor).to_have_value(TOO_BIG)


@pytest.mark.parametrize("way", ["file", "list"])
def test_a_topology_over_a_slip_leaves_the_text_and_shows_the_slip(page, editor, way):
    editor.fill(slipped := REQUEST.replace("dim: 28}\ntopology", "dim: 28}}\ntopology"))
    if way == "file":
        open_text(page, ONE_GPU.read_text())
    else:
        page.get_by_label("Topology").select_option("one_gpu")
    press(page, "line 7")
    assert (editor.input_value(), selection(editor)[-3:]) == (slipped, "8}}")


def test_a_topology_with_a_slip_does_not_replace_the_model(page, editor):
    editor.fill(REQUEST)
    open_text(page, "topology:\n  device_groups: [}\n")
    expect(page.locator("#note")).to_contain_text("Nothing was opened. opened.yaml:2: ")
    expect(editor).to_have_value(REQUEST)


def test_the_list_shows_the_topology_that_would_be_planned(page, editor):
    for text, name in [
        ("# topology: cpu_ci\n" + NAMED, "one_gpu"),
        ("# topology: cpu_ci\n" + REQUEST, ""),
        (json.dumps({"topology": "cpu_ci"}, separators=(",", ":\n")), "cpu_ci"),
    ]:
        editor.fill(text)
        expect(page.get_by_label("Topology")).to_have_value(name)


def test_a_model_takes_only_the_topology_of_the_request_that_was_there(page, editor):
    editor.fill(PINNED + "# batch_size: 8\n")
    open_text(page, model := MODEL.replace("items", "films").replace("My", "Another"))
    topology = REQUEST[len(MODEL) : REQUEST.index("constraints")]
    expect(editor).to_have_value(model + topology)


def test_each_error_leads_to_its_line_while_others_are_mended(page, editor):
    wrong = REQUEST.replace("64MiB", "1,5GiB").replace("items: {", "itemz: {")
    submit(editor, wrong.replace("kind:", "knd:"))
    links = page.locator("#outcome").get_by_role("button")
    expect(links).to_have_text(["line 4", "line 10"])
    submit(editor, wrong)
    expect(links).to_have_text(["line 10", "line 12"])
    for keys in ("Control+Home", "Enter", "Control+End", "Enter"):
        editor.press(keys)
    expect(page.locator("#gutter .wrong")).to_have_text(["11", "13"])
    press(page, "line 11")
    assert "1,5GiB" in selection(editor)


def test_a_remedy_writes_sizes_as_a_person_would(page, editor):
    text = TOO_BIG.replace("3000000", "800000000").replace("64MiB", "22GiB, reserve: 10%")
    submit(editor, text)
    page.locator("li", has_text="more memory").get_by_role("button").click()
    expect(editor).to_have_value(re.compile(r"memory: 2[3-9](\.\d\d?)?GiB, reserve: 2\.21GiB}"))


def test_a_plans_file_opens_as_its_request(page, editor):
    plan = planned(PINNED)
    editor.fill(NAMED)
    open_text(page, plan.to_json(), "plan.json")
    expect(page.locator("#note")).to_have_text("Opened plan.json.")
    press(page, "Plan")
    expect_plan(page, plan)


def test_the_card_has_the_bottleneck_that_the_terminal_has(page, editor):
    submit(editor, REQUEST)
    card = page.locator("#result dl > div", has_text="Bottleneck")
    assert words(card.inner_text()) in words(drawn(planned(REQUEST)))
