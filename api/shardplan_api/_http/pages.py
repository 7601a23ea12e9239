"""What every served page has: its navigation and its headers. Also the pages that show an error."""

from dataclasses import dataclass
from http import HTTPStatus
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Self

from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from shardplan._pictures.html import Html, Page, render


def assets(*names: str) -> list[Traversable]:
    return [files("shardplan_api._http") / "assets" / name for name in names]


@dataclass(frozen=True)
class Site:
    """The service, as one page sees it."""

    #: The front page's address from here. Links are relative, so a proxy may add a prefix.
    root: str
    signed_in: bool

    @classmethod
    def of(cls, request: Request) -> Self:
        depth = request.scope["raw_path"].count(b"/") - 1
        return cls("../" * depth or "./", getattr(request.state, "signed_in", False))

    def render(self, page: Page) -> Html:
        parts = [*assets("site.html", "site.css", "site.js"), *page.parts]
        site = {"root": self.root, "signedIn": self.signed_in}
        return render(Page(page.title, parts, {**page.data, **site}), served=True)


def html_response(html: Html, status: int = 200) -> Response:
    headers = {
        "Content-Security-Policy": f"{html.policy}; frame-ancestors 'none'",
        "Referrer-Policy": "same-origin",
    }
    return HTMLResponse(html.text, status, headers)


def wants_page(request: Request) -> bool:
    """Whether a person opened this address. The API's own routes always answer in JSON."""
    is_api = request.scope["path"].startswith("/v1/")
    return not is_api and "text/html" in request.headers.get("accept", "")


def error_page(request: Request, status: int, detail: str) -> Response:
    """The sign-in page for a 401, and otherwise the message, with a way home."""
    if status == 401:
        page = Page("Sign in to shardplan", assets("sign_in.html", "sign_in.js"), {})
    else:
        title = HTTPStatus(status).phrase.capitalize()
        page = Page(title, assets("error.html", "error.js"), {"detail": detail})
    return html_response(Site.of(request).render(page), status)
