"""Puts the routes, the front and a worker's parts together."""

import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.settings import Settings
from gateway.errors import Bug, GatewayError, InvalidRequest, NotFound, WrongMethod, quoted
from gateway.frontends.http import openapi
from gateway.frontends.http.exchange import error_headers
from gateway.frontends.http.router import InferenceRouter
from gateway.frontends.infer import models
from gateway.frontends.kserve import metadata as kserve
from gateway.frontends.status import health
from gateway.pipeline.steps.record import Records
from gateway.tenants.keys import ApiKeys
from gateway.worker import run_worker

_FAILURES = (GatewayError, HTTPException, RequestValidationError, Exception)


class _Application(FastAPI):
    """Its front stands before FastAPI's own layers, which inference need not pass through."""

    front: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.front(scope, receive, send)


def build_app(settings: Settings, state_name: str | None = None) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        # Here and not above: gunicorn may build the app before it forks.
        async with run_worker(settings, state_name) as worker:
            records = Records(worker.metrics, settings.log.every_request)
            yield {"worker": worker, "records": records}

    app = _Application(
        title="triton-gateway",
        version=version("triton-gateway"),
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(_FAILURES, _in_our_format),
    )
    for router in (models.router, health.router, kserve.router):
        app.include_router(router)
    app.openapi_schema = openapi.complete(app.openapi())
    app.front = InferenceRouter(
        super(_Application, app).__call__, ApiKeys(settings.auth.api_keys_file)
    )
    if settings.cors.origins:
        app.front = CORSMiddleware(
            app.front,
            allow_origins=settings.cors.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[
                "X-Request-Id",
                "Server-Timing",
                "Retry-After",
                "Inference-Header-Content-Length",
            ],
        )
    return app


async def _in_our_format(request: Request, found: Exception) -> Response:
    status, headers = getattr(found, "status_code", 0), getattr(found, "headers", None) or {}
    if isinstance(found, GatewayError):
        error, headers = found, {k.decode(): v.decode() for k, v in error_headers(found)}
    elif status == 404:
        error = NotFound(f"there is no route {quoted(request.scope['path'])}; /docs lists them")
    elif status == 405:
        error = WrongMethod(f"this route takes {headers.get('Allow')}, not {request.method}")
    elif isinstance(found, HTTPException | RequestValidationError):
        error = InvalidRequest("the request is malformed; see /docs")
    else:
        error = Bug(found)  # the server logs it
    body = error.body(request.state.exchange.request_id)
    return Response(body, error.status, headers, "application/json")
