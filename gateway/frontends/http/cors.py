"""CORS middleware that follows changes to `cors.origins` without a restart."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.live import LiveSettings

_EXPOSED = ["X-Request-Id", "Server-Timing", "Retry-After", "Inference-Header-Content-Length"]


def with_cors(app: ASGIApp, settings: LiveSettings) -> ASGIApp:
    built, built_for = app, None

    async def cors(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal built, built_for
        if settings.current is not built_for:
            built_for = settings.current
            origins = tuple(built_for.cors.origins)
            built = _for_origins(app, origins) if origins else app
        await built(scope, receive, send)

    return cors


def _for_origins(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    return CORSMiddleware(
        app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=_EXPOSED
    )
