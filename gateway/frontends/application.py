"""Puts the front ends and a worker together as one ASGI application."""

import contextlib
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp

from gateway.config.live import LiveSettings
from gateway.frontends.grpc.server import serve_grpc
from gateway.frontends.http import openapi
from gateway.frontends.http.error_handler import HANDLED, handle_error
from gateway.frontends.http.router import InferenceRouter
from gateway.frontends.infer.frontend import FRONTEND as INFER
from gateway.frontends.kserve.frontend import FRONTEND as KSERVE
from gateway.frontends.openai.frontend import FRONTEND as OPENAI
from gateway.frontends.status.frontend import FRONTEND as STATUS
from gateway.runtime.link import Link
from gateway.tenants.keys import ApiKeys
from gateway.worker import run_worker

FRONTENDS = (INFER, STATUS, KSERVE, OPENAI)


class GatewayApp(FastAPI):
    outer_middleware: Callable[[ASGIApp], ASGIApp] | None = None

    def build_middleware_stack(self) -> ASGIApp:
        """`add_middleware` would let a user's own middleware run before the key check."""
        stack = super().build_middleware_stack()
        if self.outer_middleware is None:
            return stack
        # Instrumentation such as OpenTelemetry's expects this class to be the outermost.
        return ServerErrorMiddleware(self.outer_middleware(stack))

    def openapi(self) -> dict[str, Any]:
        """FastAPI makes the document anew after a route is added, without the inference routes."""
        before, document = self.openapi_schema, super().openapi()
        return document if document is before else openapi.complete(document, FRONTENDS)


def build_router(
    settings: LiveSettings, link: Link
) -> tuple[InferenceRouter, contextlib.AbstractAsyncContextManager[Any]]:
    """For `serve`, with the lifespan. Inference passes through none of FastAPI's layers."""
    app, middleware = _build(settings, lambda: link)
    return middleware(app), app.router.lifespan_context(app)


def build_fastapi_app(settings: LiveSettings, new_link: Callable[[], Link]) -> FastAPI:
    """For other servers, and for users who add routes or middleware of their own."""
    app, middleware = _build(settings, new_link)
    app.outer_middleware = middleware
    app.openapi()
    return app


def _build(
    settings: LiveSettings, new_link: Callable[[], Link]
) -> tuple[GatewayApp, Callable[[ASGIApp], InferenceRouter]]:
    keys = ApiKeys()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        # The worker starts only now, because gunicorn may build the app before it forks.
        async with (
            run_worker(settings, new_link(), keys) as worker,
            serve_grpc(worker, settings) as grpc_server,
        ):
            yield {"worker": worker, "grpc_server": grpc_server}

    def middleware(app: ASGIApp) -> InferenceRouter:
        return InferenceRouter(app, FRONTENDS, settings, keys)

    app = GatewayApp(
        title="triton-gateway",
        version=version("triton-gateway"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(HANDLED, handle_error),
    )
    for frontend in FRONTENDS:
        app.include_router(frontend.router)
    fallbacks = [route for frontend in FRONTENDS for route in frontend.fallback_routes]
    app.router.default = Router(fallbacks, redirect_slashes=False)
    return app, middleware
