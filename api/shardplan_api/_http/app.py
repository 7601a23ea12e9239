"""The FastAPI application, put together from the store, the planning and the routes."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Receive, Scope, Send

from shardplan_api._http import routes
from shardplan_api._http.access import Access
from shardplan_api._http.log import RequestLog
from shardplan_api._http.openapi import describe_api
from shardplan_api._http.problems import handle_errors
from shardplan_api._http.uploads import Uploads
from shardplan_api._http.web import routes as pages
from shardplan_api._metrics import Metrics
from shardplan_api._planning.planning import Planning
from shardplan_api._planning.topologies import TopologyFolder
from shardplan_api._settings import Settings
from shardplan_api._store.store import Store


def create_app(settings: Settings) -> FastAPI:
    topologies = TopologyFolder(settings.topologies)
    store, metrics = Store(settings.store), Metrics()
    planning = Planning(settings, store, metrics)
    app = FastAPIOffline(
        title="shardplan",
        version=version("shardplan"),
        summary="Where each embedding table lives, over named CPU and CUDA device groups.",
        lifespan=lambda _: planning.running(),
        docs_url=None,  # among the pages
        redoc_url=None,
        static_url="/docs/files",
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = routes.Service(store, topologies, planning, Uploads(), metrics)
    app.include_router(routes.router)
    app.include_router(pages.router)
    spec = cache(partial(describe_api, app, secured=bool(settings.token)))
    app.openapi = spec  # type: ignore[method-assign]
    handle_errors(app)
    app.add_middleware(_ignoring_trailing_slash)
    app.add_middleware(Access, token=settings.token)
    app.add_middleware(RequestLog, metrics=metrics)
    return app


def _ignoring_trailing_slash(app: ASGIApp) -> ASGIApp:
    """Middleware that routes `/plans/` as `/plans`. A redirect would lose a proxy's prefix."""

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = scope["path"].removesuffix("/") or "/"
        await app(scope, receive, send)

    return routed
