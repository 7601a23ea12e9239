"""One self-contained HTML file, which may run no script or style but its own."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

ASSETS = files("shardplan._pictures") / "web"


class Page(NamedTuple):
    """What a page is made of."""

    title: str
    #: Its .html, .css and .js files, each kind joined in this order.
    parts: Sequence[Traversable]
    #: The scripts read it as `data`, and add it to the page only as text.
    data: dict[str, Any]


class Html(NamedTuple):
    """An HTML document, with the policy that it must be served under."""

    text: str
    #: The Content-Security-Policy. The page states it too, for when it is a file.
    policy: str


def render(page: Page, *, served: bool = False) -> Html:
    """Only a page that is `served` may ask its own site for more."""
    parts = [ASSETS / "base.css", ASSETS / "base.js", *page.parts]
    body, style, script = (
        "\n".join(part.read_text(encoding="utf-8") for part in parts if part.name.endswith(suffix))
        for suffix in (".html", ".css", ".js")
    )
    rules = [
        "default-src 'none'",
        f"style-src {_digest(style)}",
        f"script-src {_digest(script)}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
        *(["connect-src 'self'"] if served else []),
    ]
    policy = "; ".join(rules)
    # Without "<", nothing in the data can end its element.
    content = json.dumps(page.data, separators=(",", ":")).replace("<", "\\u003c")
    head = f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n<style>{style}</style>'
    scripts = f'<script id="data" type="application/json">{content}</script>\n'
    return Html(document(page.title, f"{body}{scripts}<script>{script}</script>", head), policy)


def document(title: str, body: str, head: str = "") -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="color-scheme" content="light dark">\n<link rel="icon" href="data:,">\n'
        f"<title>{html.escape(title)}</title>\n{head}\n</head>\n<body>\n{body}\n</body>\n</html>\n"
    )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
