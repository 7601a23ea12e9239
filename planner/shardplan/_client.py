"""The HTTP client of `shardplan serve`."""

import contextlib
import json
import random
import re
from collections.abc import Mapping
from time import sleep
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from shardplan._errors import InvalidRequestError, NoPlanError, Problem, Refusal, ServiceError
from shardplan._schema import Fleet, FleetRequest, Plan, Request, Topology

# It is slow to import, and most processes have no client.
if TYPE_CHECKING:
    import httpx

_Answer = TypeVar("_Answer", Plan, Fleet)
_CONNECT_TIMEOUT_S = 5.0
_LONGEST_TIMEOUT_S = 7 * 86400
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30.0
# 502 is what a proxy says of a replica that is restarting.
_PASSING_STATUSES = (502, 503)


class Client:
    """Asks a service for plans and fleets. It holds no connection, so it may be shared or pickled.

    `timeout` is the seconds to wait for one answer. A failed connection or a 503 is tried again
    up to `retries` times, after pauses that double. Bad input raises `InvalidRequestError`, a
    request that nothing fits `NoPlanError`, and anything else `ServiceError`.
    """

    def __init__(
        self, url: str, token: str | None = None, *, timeout: float = 180.0, retries: int = 6
    ) -> None:
        address = _parse_url(url)
        if not (isinstance(timeout, int | float) and 0 < timeout <= _LONGEST_TIMEOUT_S):
            raise InvalidRequestError.at("timeout", "must be above 0 seconds, and at most a week")
        if not (isinstance(retries, int) and retries >= 0):
            raise InvalidRequestError.at("retries", "must be a whole number, 0 or more")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidRequestError.at("token", "must be printable ASCII")
        self.url = str(address).rstrip("/")
        self._timeout, self._retries = timeout, retries
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        # A proxy from the environment could not reach this machine's loopback.
        self._use_proxy = address.host not in ("127.0.0.1", "::1", "localhost")

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def plan(self, request: Request | Mapping[str, Any]) -> Plan:
        """The plan for a request. In a mapping, `topology` may be a name that the service has."""
        return self._read(Plan, self._ask("POST", "v1/plans", _body(request)))

    def size(self, request: FleetRequest | Mapping[str, Any]) -> Fleet:
        """The cheapest fleet for a request, as `size_fleet` gives it."""
        return self._read(Fleet, self._ask("POST", "v1/fleets", _body(request)))

    def get(self, plan_id: str) -> Plan:
        """A stored plan, by its id or by the first 12 or more digits of that.

        `ServiceError.code` is `not_found` where the store has none.
        """
        if not (isinstance(plan_id, str) and re.fullmatch("[0-9a-f]{12,64}", plan_id)):
            raise InvalidRequestError.at(
                "plan_id", "must be 12 to 64 lower-case hexadecimal digits"
            )
        plan = self._read(Plan, self._ask("GET", f"v1/plans/{plan_id}"))
        if not plan.id.startswith(plan_id):
            raise self._strange(f"it sent plan {plan.id} for {plan_id}")
        return plan

    def topologies(self) -> dict[str, Topology]:
        """The service's named topologies."""
        try:
            named = self._ask("GET", "v1/topologies").json()
            return {name: Topology.parse(topology) for name, topology in named.items()}
        except (ValueError, AttributeError) as error:
            raise self._strange(str(error)) from None

    def _read(self, kind: type[_Answer], response: "httpx.Response") -> _Answer:
        try:
            return kind.model_validate_json(response.content)
        except InvalidRequestError as error:
            raise self._strange(str(error.problems[0])) from None

    def _ask(self, method: str, path: str, body: bytes | None = None) -> "httpx.Response":
        tries = 1
        while True:
            try:
                return self._ask_once(method, path, body)
            except ServiceError as error:
                if error.code != "unreachable" and error.status not in _PASSING_STATUSES:
                    raise
                if tries > self._retries:
                    error.args = (f"{error} Tried {tries} times.",) if tries > 1 else error.args
                    raise
                sleep(_pause_s(tries, error.retry_after_s or 0))
            tries += 1

    def _ask_once(self, method: str, path: str, body: bytes | None) -> "httpx.Response":
        import httpx

        try:
            response = httpx.request(
                method,
                f"{self.url}/{path}",
                content=body,
                headers=self._headers | ({"Content-Type": "application/json"} if body else {}),
                timeout=httpx.Timeout(
                    self._timeout, connect=min(self._timeout, _CONNECT_TIMEOUT_S)
                ),
                trust_env=self._use_proxy,
                # Loading certificates takes longer than a stored answer, and plain HTTP has none.
                verify=self.url.startswith("https:"),
            )
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise ServiceError(
                f"{self.url} did not answer in {self._timeout:g} s. A search goes on without its "
                "caller and is stored, so ask again, or give the client a longer timeout.",
                code="timeout",
            ) from None
        except httpx.TransportError as error:
            raise ServiceError(
                f"Cannot reach {self.url} ({str(error) or 'the connection broke'}). Check the "
                "address, and that `shardplan serve` is running there.",
                code="unreachable",
            ) from None
        except httpx.HTTPError as error:
            raise self._strange(str(error)) from None
        if response.status_code != 200:
            raise self._error_in(response)
        return response

    def _error_in(self, response: "httpx.Response") -> Exception:
        status, wait = response.status_code, response.headers.get("retry-after", "")
        error = self._strange(f"HTTP {status} {response.reason_phrase}")
        # A proxy, or another server altogether, sends no problem document.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            problem = response.json()
            code, detail = problem["code"], problem["detail"]
            if code == "no_plan":
                return NoPlanError(Refusal.model_validate(problem))
            if code == "invalid_request":
                return InvalidRequestError(
                    Problem(p["path"], p["message"]) for p in problem["errors"]
                )
            if code == "too_large":
                return InvalidRequestError.at("", detail)
            if code == "unauthorized":
                detail = (
                    "The token is missing or wrong. Pass the service's SHARDPLAN_TOKEN as "
                    "Client(url, token=...), or set that variable for a command with --server."
                )
            error = ServiceError(f"{self.url}: {detail}", code=code)
        error.status = status
        error.retry_after_s = int(wait) if re.fullmatch("[0-9]{1,9}", wait) else None
        return error

    def _strange(self, cause: str) -> ServiceError:
        return ServiceError(
            f"The reply from {self.url} cannot be used: {cause}. Check that this is the root "
            "address of a running shardplan service.",
            code="bad_reply",
        )


def _parse_url(url: str) -> "httpx.URL":
    import httpx

    with contextlib.suppress(httpx.InvalidURL, TypeError, ValueError):
        address = httpx.URL(url)
        plain = not (address.userinfo or address.query or address.fragment)
        in_range = 0 < (address.port or 80) < 1 << 16
        if address.scheme in ("http", "https") and address.host and plain and in_range:
            return address
    # Not quoted back, since it may hold a password.
    raise InvalidRequestError.at(
        "url", "must be like http://127.0.0.1:8000, with no password or query in it"
    )


def _body(request: object) -> bytes:
    try:
        return json.dumps(request, default=_plain, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError.at("", f"the request is not plain data: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Plan):
        return value.model_dump(mode="json", include={"id", "groups"})
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _pause_s(tries: int, retry_after_s: float) -> float:
    # Random, so that a fleet that was refused together does not return together; and from the
    # system, since launchers often seed `random` alike.
    backoff = _FIRST_PAUSE_S * 2.0 ** min(tries - 1, 16)
    return min(max(backoff, retry_after_s), _LONGEST_PAUSE_S) * random.SystemRandom().uniform(
        1, 1.5
    )
