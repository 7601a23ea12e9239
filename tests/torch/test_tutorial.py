"""docs/tutorial.md, with its own blocks in their order."""

import re
import subprocess
from pathlib import Path

import torch

from shardplan import Fleet
from tests.support import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")


def paste_into_python(block, names):
    """As at the prompt, only a blank line ends an indented block."""
    assert not re.search(r"^ .*\n(?![ \n])|^\n ", block, re.MULTILINE)
    exec(block, names)


def paste_into_shell(block, run):
    """`shardplan` runs in this process, since a new one would take seconds to import torch."""
    for part in re.split(r"^(shardplan .*)\n", block, flags=re.MULTILINE):
        if not part.startswith("shardplan "):
            subprocess.run(["sh", "-ec", part], check=True)
            continue
        command, _, file = part.partition(" > ")
        status, output, errors = run(*command.split()[1:])
        assert status == 0, errors
        if file:
            Path(file).write_text(output, "utf-8")


def test_the_tutorial_does_what_it_says(run, capsys):
    torch.manual_seed(0)
    names, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            paste_into_python(block, names)
            printed += capsys.readouterr().out
        else:
            paste_into_shell(block, run)
    names.clear()  # which ends the model's following

    fleet = Fleet.load("fleet.json")
    assert [pool.role for pool in fleet.pools] == ["launcher"]
    assert fleet.p99_ms <= 30
    reports = re.findall(r"Version (\d) has a loss of ([\d.]+)", printed)
    assert [version for version, _ in reports] == ["0", "1", "2", "3"]
    converted, published, spoilt, rolled_back = (float(loss) for _, loss in reports)
    assert published < converted / 2
    assert spoilt > published * 2
    assert rolled_back == published
