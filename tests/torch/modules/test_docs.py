import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(("page", "count"), [("modules", 3), ("precision", 1)])
def test_the_examples_of_a_page_run(tmp_path, monkeypatch, page, count):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    assert len(blocks) == count
    exec("\n".join(blocks), {})
