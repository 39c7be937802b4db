"""What every HTTP request passes first. It is also an ASGI middleware."""

import functools
import re
from collections.abc import Awaitable, Sequence

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError, WrongMethod
from gateway.frontends.http.asgi import AsgiExchange
from gateway.frontends.http.cors import with_cors
from gateway.frontends.http.exchange import ErrorBody, HttpExchange
from gateway.frontends.http.frontend import HttpFrontend
from gateway.frontends.http.inference import HttpInference
from gateway.tenants.keys import ApiKeys
from gateway.tenants.tenant import NOBODY

_KNOWN_PATHS, _KNOWN_PATH_LENGTH = 512, 256  # so many keep their route, each up to this long

_Found = tuple[type[HttpInference], re.Match[str]]


class InferenceRouter:
    """Serves inference itself, since FastAPI's layers would slow small requests.

    Any other request gets its key checked and a request id, and goes on to `app`.
    """

    def __init__(
        self,
        app: ASGIApp,
        frontends: Sequence[HttpFrontend],
        settings: LiveSettings,
        keys: ApiKeys,
    ) -> None:
        self._app = app
        self._settings = settings
        self._keys = keys
        self._routes = [route for frontend in frontends for route in frontend.inference]
        self._error_formats = [each.errors for each in frontends if each.errors]
        self._without_key = {path for each in frontends for path in each.paths_without_key}
        self._pages = {k: v for each in frontends for k, v in each.pages_without_key.items()}
        self._recall = functools.lru_cache(_KNOWN_PATHS)(self._find)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self.serve(AsgiExchange(scope, receive, send))
        else:
            await self._app(scope, receive, send)

    def serve(self, exchange: HttpExchange) -> Awaitable[None]:
        exchange.settings = settings = self._settings.current
        return with_cors(exchange, self._route) if settings.cors.origins else self._route(exchange)

    def _route(self, exchange: HttpExchange) -> Awaitable[None]:
        path = exchange.path
        find = self._recall if len(path) <= _KNOWN_PATH_LENGTH else self._find
        exchange.error_format, found = find(path)
        if not found:
            return self._pass_on(exchange, path)
        if exchange.method != "POST":
            error = WrongMethod(f"this route takes POST, not {exchange.method}")
            return exchange.refuse(error, [(b"allow", b"POST")])
        route, match = found
        return route(exchange.state["worker"], exchange, match).serve()

    def _find(self, path: str) -> tuple[ErrorBody | None, _Found | None]:
        formats = (each.body for each in self._error_formats if f"{path}/".startswith(each.prefix))
        routes = ((each, match) for each in self._routes if (match := each.path.fullmatch(path)))
        return next(formats, None), next(routes, None)

    async def _pass_on(self, exchange: HttpExchange, path: str) -> None:
        scope, settings = exchange.scope, exchange.settings
        authorization = exchange.headers.get(b"authorization", b"")
        tenant, refusal = NOBODY, None
        needs_key = path.removesuffix("/") not in self._without_key
        try:
            if needs_key:
                tenant = await self._keys.require(settings, authorization)
            else:  # a health check never waits for the provider
                tenant = self._keys.check(settings, authorization).tenant
        except GatewayError as error:
            refusal = error.with_traceback(None) if needs_key else None
        scope["state"] |= {"exchange": exchange, "tenant": tenant, "trusted": tenant is not NOBODY}
        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # the server leaves the body out
        if len(path) > 1:
            scope["path"] = scope["path"].removesuffix("/")

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                await exchange.start(message["status"], list(message["headers"]))
            else:
                await exchange.send(message)

        if refusal:
            page = scope["method"] == "GET" and self._pages.get(path.removesuffix("/") or "/")
            reply = page(Request(scope)) if page else None
            await (reply(scope, exchange.receive, send) if reply else exchange.refuse(refusal))
        else:
            await self._app(scope, exchange.receive, send)
