"""The example from the trainer to a served model, and the page that shows it."""

import re
import runpy
import sys
from contextlib import redirect_stdout

from tests.support import ROOT
from tests.support.cluster import in_a_process

EXAMPLE = ROOT / "examples" / "train_to_serve.py"


def run_the_example(output):
    sys.path.insert(0, str(EXAMPLE.parent))
    with output.open("w") as file, redirect_stdout(file):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_served_model_predicts_as_the_trainer_did(tmp_path):
    in_a_process(run_the_example, output := tmp_path / "output.txt")
    steps = re.findall(r"(\d+)% of clicks are right.* by ([\d.]+)%", output.read_text())
    assert len(steps) == 11
    for right, error in steps:
        assert int(right) > 80  # always saying "no click" would be right for 70%
        assert 0 < float(error) < 0.4


def test_the_page_shows_the_example_s_own_code():
    page = (ROOT / "docs" / "weights.md").read_text("utf-8").partition("## Converting")[2]
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    for block in blocks:
        assert " ".join(block.split()) in " ".join(EXAMPLE.read_text().split())
