"""What every request passes first. Inference is served from here, past FastAPI's routing."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import GatewayError, WrongMethod
from gateway.frontends.http.exchange import HttpExchange
from gateway.frontends.http.inference import InferenceRequest
from gateway.frontends.http.routes import Route
from gateway.tenants.keys import ApiKeys

_NEED_NO_KEY = frozenset(
    {f"/health/{check}" for check in ("live", "ready", "deep", "triton")}
    | {"/v2/health/live", "/v2/health/ready", "/metrics"}
)


class InferenceRouter:
    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = HttpExchange(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = Route.match(path)
        if route and scope["method"] == "POST":
            state = scope["state"]
            await InferenceRequest(state["worker"], exchange, route).serve(
                self._keys, state["records"]
            )
        elif route:
            error = WrongMethod(f"this route takes POST, not {scope['method']}")
            await exchange.refuse(error, [(b"allow", b"POST")])
        else:
            await self._pass_on(exchange, path)

    async def _pass_on(self, exchange: HttpExchange, path: str) -> None:
        scope = exchange.scope
        authorization = exchange.headers.get(b"authorization", b"")
        scope["state"] |= {"exchange": exchange, "trusted": self._keys.allow(authorization)}
        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # the server leaves the body out
        if len(path) > 1:
            scope["path"] = scope["path"].removesuffix("/")

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                await exchange.start(message["status"], list(message["headers"]))
            else:
                await exchange.send(message)

        try:
            if path.removesuffix("/") not in _NEED_NO_KEY:
                self._keys.require(authorization)
        except GatewayError as error:
            await exchange.refuse(error)
        else:
            await self._app(scope, exchange.receive, send)
