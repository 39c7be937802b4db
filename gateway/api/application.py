"""Puts the routes, the front and a worker's parts together."""

import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from gateway.api import health, kserve, models, openapi
from gateway.api.auth import Keys
from gateway.api.front import Front
from gateway.api.records import Records
from gateway.errors import GatewayError, InvalidRequest, NotFound, WrongMethod, quoted
from gateway.settings import Settings
from gateway.worker import run_worker


def build_app(settings: Settings, runtime_name: str | None = None) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        # Here and not above: gunicorn may build the app before it forks.
        async with run_worker(settings, runtime_name) as worker:
            records = Records(worker.metrics, settings.log.every_request)
            yield {"worker": worker, "records": records}

    app = FastAPI(
        title="triton-gateway",
        version=version("triton-gateway"),
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={HTTPException: _in_our_format, RequestValidationError: _in_our_format},
    )
    for router in (models.router, health.router, kserve.router):
        app.include_router(router)
    app.openapi_schema = openapi.complete(app.openapi())
    app.add_middleware(Front, keys=Keys(settings.auth.api_keys_file))
    if settings.cors.origins:
        app.add_middleware(
            CORSMiddleware,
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
    error: GatewayError = InvalidRequest("the request is malformed; see /docs")
    status, headers = getattr(found, "status_code", 400), getattr(found, "headers", None) or {}
    if status == 404:
        error = NotFound(f"there is no route {quoted(request.scope['path'])}; /docs lists them")
    elif status == 405:
        error = WrongMethod(f"this route takes {headers.get('Allow')}, not {request.method}")
    body = error.body(request.state.exchange.request_id)
    return Response(body, error.status, headers, "application/json")
