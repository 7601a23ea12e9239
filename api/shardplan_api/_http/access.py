"""Access control: the token, a browser's session, and the refusal of other sites' posts."""

import base64
import hmac
import time

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from shardplan import ServiceError
from shardplan_api._http.pages import wants_page
from shardplan_api._http.problems import problem_response

_NEEDS_TOKEN = (
    "This service needs its token, and got none or another. Send `Authorization: Bearer TOKEN`; "
    "in a browser, sign in on the front page."
)
_SESSION_S = 7 * 24 * 3600


class Access:
    """Middleware that answers 401 without the token, and 403 to a post from another site.

    A browser posts the token to `/sign-in` once, and gets a cookie that stands in for it.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = (token or "").encode()
        # A host's ports share their cookies, so each token's has a name of its own.
        self._cookie = f"shardplan-{self._signed('name')[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] != "/healthz"
        reply = self._answer(Request(scope)) if is_guarded else None
        await (reply or self._app)(scope, receive, send)

    def _answer(self, request: Request) -> Response | None:
        """The reply, unless the request is for the application."""
        route = request.method, request.scope["path"]
        if _from_another_site(request):
            error = ServiceError("Pages of other sites may not post here.", code="forbidden")
            return problem_response(request, error)
        if not self._token:
            return None
        has_token = hmac.compare_digest(_offered_token(request), self._token)
        if route == ("POST", "/sign-in"):
            return self._session(request, _SESSION_S) if has_token else _challenge(request)
        if route == ("POST", "/sign-out"):
            return self._session(request, 0)
        request.state.signed_in = self._has_session(request)
        return None if has_token or request.state.signed_in else _challenge(request)

    def _session(self, request: Request, seconds: int) -> Response:
        """A reply whose cookie is a time to expire, signed with the token. No replica keeps it."""
        response, expires = Response(status_code=204), str(int(time.time()) + seconds)
        response.set_cookie(
            self._cookie,
            f"{expires}.{self._signed(expires)}" if seconds else "",
            max_age=seconds,
            path=None,  # the service's own prefix, whatever a proxy has made it
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response

    def _has_session(self, request: Request) -> bool:
        expires, _, signature = request.cookies.get(self._cookie, "").partition(".")
        is_ours = hmac.compare_digest(signature.encode(), self._signed(expires).encode())
        return is_ours and expires.isdecimal() and int(expires) > time.time()

    def _signed(self, text: str) -> str:
        return hmac.new(self._token, f"shardplan session {text}".encode(), "sha256").hexdigest()


def _challenge(request: Request) -> Response:
    response = problem_response(request, ServiceError(_NEEDS_TOKEN, code="unauthorized"))
    response.headers.append("WWW-Authenticate", 'Bearer realm="shardplan"')
    # Some programs send Basic only when asked for it. A browser would open its own password box.
    if not wants_page(request) and "x-requested-with" not in request.headers:
        response.headers.append("WWW-Authenticate", 'Basic realm="shardplan"')
    return response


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

    The browser might add its cookie, and can reach a service on loopback that has no token.
    """
    if request.method in ("GET", "HEAD"):
        return False
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Over plain HTTP beyond loopback, browsers send only Origin.
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
