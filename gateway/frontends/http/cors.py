"""CORS middleware that follows changes to `cors.origins` without a restart."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.live import LiveSettings

_EXPOSED = ["X-Request-Id", "Server-Timing", "Retry-After", "Inference-Header-Content-Length"]


def with_cors(app: ASGIApp, settings: LiveSettings) -> ASGIApp:
    built: dict[tuple[str, ...], ASGIApp] = {}  # a cache with one entry, for the current origins

    async def cors(scope: Scope, receive: Receive, send: Send) -> None:
        origins = tuple(settings.current.cors.origins)
        if origins not in built:
            built.clear()
            built[origins] = _for_origins(app, origins) if origins else app
        await built[origins](scope, receive, send)

    return cors


def _for_origins(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    return CORSMiddleware(
        app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=_EXPOSED
    )
