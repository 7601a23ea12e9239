"""The reference pages say what the code does."""

import json
import re

from shardplan import Plan, Request, make_plan
from tests.support import ROOT

DOCS = ROOT / "docs"
REQUEST, PLAN = ((DOCS / f"{name}.md").read_text("utf-8") for name in ("request", "plan-format"))


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1]


def test_the_examples_run(write, tmp_path, monkeypatch):
    plan = make_plan(Request.load(write(block(REQUEST, "yaml"))))
    shown, made = json.loads(block(PLAN, "json")), json.loads(plan.to_json())
    assert list(shown) == list(made)
    assert shown["groups"][-1] == made["groups"][-1]
    monkeypatch.chdir(tmp_path)
    plan.save("plan.json")
    exec(block(PLAN, "python"), {})


def test_every_field_is_mentioned():
    schema = Plan.model_json_schema()
    words = set(re.findall(r"\w+", REQUEST + PLAN))
    for part in [schema, *schema["$defs"].values()]:
        assert set(part.get("properties", ())) <= words
