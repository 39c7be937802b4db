"""CORS, for the origins in a request's own snapshot of the settings."""

from collections.abc import Awaitable, Callable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from gateway.frontends.http.exchange import HttpExchange

_EXPOSED = ["X-Request-Id", "Server-Timing", "Retry-After", "Inference-Header-Content-Length"]
_EXPOSED += ["X-Should-Retry"]


def with_cors(
    exchange: HttpExchange, serve: Callable[[HttpExchange], Awaitable[None]]
) -> Awaitable[None]:
    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange.intercept(send)
        return serve(exchange)

    origins = exchange.settings.cors.origins
    middleware = CORSMiddleware(
        app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=_EXPOSED
    )
    return middleware(exchange.scope, exchange.receive, exchange.send)
