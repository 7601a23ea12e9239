import re

from tests.support import ROOT


def test_the_examples_of_the_modules_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/modules.md").read_text(), re.S)
    assert len(blocks) == 3
    exec("\n".join(blocks), {})
