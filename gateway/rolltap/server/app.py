"""The ASGI application. Every error leaves it in the shape that its client expects."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rolltap.errors import InvalidRequest, RolltapError
from rolltap.server.agent_routes import AgentRoutes, format_of
from rolltap.server.control_routes import ControlRoutes
from rolltap.server.dispatcher import Dispatcher
from rolltap.server.keys import Keys
from rolltap.server.other_models import OtherModels, Providers
from rolltap.server.provider import ProviderBackend, ProviderRoutes
from rolltap.viewer.routes import viewer_routes


def create_app(backend: Dispatcher | ProviderBackend, others: Providers | None = None) -> Starlette:
    """Build the application. `others` are the providers of the models beside the policy."""

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        maintenance = asyncio.create_task(backend.maintain())
        watch = asyncio.create_task(backend.metrics.watch_loop())
        report = asyncio.create_task(backend.watch_engine())
        yield
        watch.cancel()
        report.cancel()
        await backend.close()
        await other_models.aclose()
        await maintenance
        backend.store.close()

    config = backend.config
    keys = Keys.of(config, backend.registry.knows)
    other_models = OtherModels(backend, others or {})
    agents: AgentRoutes | ProviderRoutes
    viewer = []
    if isinstance(backend, ProviderBackend):
        agents = ProviderRoutes(backend, keys, other_models)
    else:
        agents = AgentRoutes(backend, keys, other_models)
        vocabulary = backend.template.vocabulary
        viewer = viewer_routes(config.store, config.journal, lambda model: vocabulary, keys.require_admin)
    return Starlette(
        routes=[
            *agents.routes("/v1"),
            *ControlRoutes(backend, keys).routes(),
            # Anthropic's clients add a /v1 of their own to a session's base URL.
            *agents.routes("/v1/v1"),
            *viewer,
        ],
        exception_handlers=dict.fromkeys(
            (RolltapError, HTTPException, ClientDisconnect, Exception), error_response
        ),
        lifespan=lifespan,
    )


async def error_response(request: Request, exception: Exception) -> Response:
    if isinstance(exception, RolltapError):
        error = exception
    elif isinstance(exception, ClientDisconnect):
        error = InvalidRequest("The request ended before its body did.")
    elif isinstance(exception, HTTPException):
        error = InvalidRequest(
            f"{exception.detail}. An agent's base URL ends in /v1; docs/http.md has the routes."
        )
        error.status = exception.status_code
        error.code = "unknown_route"
    else:
        error = RolltapError(
            f"The gateway failed on this request ({type(exception).__name__}). Its log has more."
        )
    return Response(
        format_of(request).error(error), error.status, error.headers, media_type="application/json"
    )
