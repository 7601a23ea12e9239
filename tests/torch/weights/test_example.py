"""The example from the trainer to a served model, and the page that shows it."""

import re
import subprocess
import sys

from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "train_to_serve.py"


def test_the_served_model_predicts_as_the_trainer_did():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"(\d+)% of clicks are right.* by ([\d.]+)%", done.stdout)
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
