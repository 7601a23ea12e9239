"""Access control: the token check, and the refusal of posts from other sites' pages."""

import base64
import hmac

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from shardplan import ServiceError
from shardplan_api._http.problems import problem_response

_NEEDS_TOKEN = (
    "This service needs its token, and got none or another. Send `Authorization: Bearer TOKEN`; "
    "in a browser, give the token as the password, with any user name."
)


class Access:
    """Middleware that answers 401 without the token, and 403 to a post from another site."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/healthz":
            request = Request(scope)
            if self._token and not hmac.compare_digest(_offered_token(request), self._token):
                app = problem_response(request, ServiceError(_NEEDS_TOKEN, code="unauthorized"))
                # Basic makes a browser ask once, and then send the token with every request.
                for scheme in ("Bearer", "Basic"):
                    app.headers.append("WWW-Authenticate", f'{scheme} realm="shardplan"')
            elif _from_another_site(request):
                error = ServiceError("Pages of other sites may not post here.", code="forbidden")
                app = problem_response(request, error)
        await app(scope, receive, send)


def _offered_token(request: Request) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _from_another_site(request: Request) -> bool:
    """Whether a browser sent this post for a page of another site.

    The browser would add its saved token, and can reach a service on loopback that has none.
    """
    if request.method in ("GET", "HEAD"):
        return False
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Over plain HTTP beyond loopback, browsers send only Origin.
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
