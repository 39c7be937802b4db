"""The status page and its data. They are served only where the app has no route of that path."""

import orjson
from fastapi import Request, Response
from starlette.routing import Match, Route

from gateway.errors import InvalidRequest
from gateway.frontends.http.caller import directory_of
from gateway.frontends.http.compression import reply_coding
from gateway.frontends.http.openapi import as_json
from gateway.frontends.status import example, files
from gateway.frontends.status.report import Reports

_POLICY = (
    "script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_PAGE = (files.STATIC / "index.html").read_text("utf-8")
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_reports = Reports()


async def page(_: Request) -> Response:
    return files.html(_PAGE, _POLICY)


def page_without_key(request: Request) -> Response | None:
    """None if the user has added a route for this path. That one needs a key."""
    routes = request.app.routes if "app" in request.scope else ()
    if any(route.matches(request.scope)[0] is not Match.NONE for route in routes):
        return None
    return files.html(_PAGE, _POLICY)


async def status(request: Request) -> Response:
    body = await _reports.body(directory_of(request).for_reports())
    headers = {**_PRIVATE, "vary": "Accept-Encoding"}
    if reply_coding(request.headers.get("accept-encoding", "")) != "gzip":
        return Response(body.plain, 200, headers, "application/json")
    return Response(body.gzipped, 200, headers | {"content-encoding": "gzip"}, "application/json")


async def model_to_try(request: Request) -> Response:
    if not (name := request.query_params.get("model")):
        raise InvalidRequest("name the model: /status/example?model=NAME")
    described = await example.describe(directory_of(request), name)
    return Response(orjson.dumps(described), 200, _PRIVATE, "application/json")


ROUTES = [Route("/", page), Route("/status", status), Route("/status/example", model_to_try)]

OPENAPI_PATHS = {
    "/status": {
        "get": {
            "tags": ["health"],
            "summary": "The data of the status page, summed over all workers",
            "responses": {"200": {"description": "OK", "content": as_json({"type": "object"})}},
        }
    }
}
