"""The Python examples of the runtime's pages."""

import re

import pytest
import torch

from tests.support import ROOT


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("page", "count"), [("runtime", 2), ("modules", 3), ("sharded-outputs", 2)]
)
def test_the_examples_of_a_page_run(page, count):
    blocks = blocks_of(page)
    assert len(blocks) == count
    exec("\n".join(blocks), {})


def test_the_examples_of_weights_run():
    *blocks, in_a_trainer = blocks_of("weights")
    assert "dcp.save" in in_a_trainer  # tests/torch/weights/test_example.py runs that
    exec("\n".join(blocks), names := {})
    assert not names["model"]["top"].weight.is_meta


def test_choosing_types_goes_on_from_the_tutorial():
    torch.manual_seed(0)
    exec("\n".join([blocks_of("tutorial")[0], *blocks_of("precision")]), names := {})
    assert names["types"].drift <= 0.01
