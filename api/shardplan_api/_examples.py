"""The example requests that are shipped in the package."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

_FOR_PLANS = ("starter", "sequences", "hot_rows", "disk", "too_big")
FOR_FLEETS = ("fleet",)
NAMES = (*_FOR_PLANS, *FOR_FLEETS)


@dataclass(frozen=True)
class Example:
    """An example request: its title, and its YAML with the comments."""

    title: str
    text: str


@cache
def examples(names: tuple[str, ...] = _FOR_PLANS) -> dict[str, Example]:
    """Each example by its name. A file's first line is a comment, which gives its title."""
    folder = files("shardplan_api") / "examples"
    texts = {name: (folder / f"{name}.yaml").read_text(encoding="utf-8") for name in names}
    return {name: Example(text.split("\n")[0].strip("# ."), text) for name, text in texts.items()}
