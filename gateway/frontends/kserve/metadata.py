"""The KServe v2 routes other than inference."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gateway.errors import Forbidden, HungUp, InvalidRequest, SlowBody, TooLarge
from gateway.frontends.http.caller import directory_of
from gateway.frontends.kserve import typos
from gateway.tensors import fields, json_body
from gateway.triton.wire import as_json

router = APIRouter(prefix="/v2", tags=["KServe v2"])

Handler = Callable[[Request], Awaitable[Response]]

_MAX_INDEX_BODY = 4096


def _model_route(suffix: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for path, names in (("", ["name"]), ("/versions/{version}", ["name", "version"])):
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in names
            ]
            route = f"/models/{{name}}{path}{suffix}"
            router.get(route, openapi_extra={"parameters": parameters})(handler)
        return handler

    return register


def _named(request: Request) -> tuple[str, str]:
    return request.path_params["name"], fields.read_version(request.path_params.get("version"))


@router.get("")
async def server_metadata(request: Request) -> Response:
    """Triton's name and version, and the extensions that work through the gateway."""
    return JSONResponse(as_json(await directory_of(request).server_metadata()))


@router.get("/models/stats")
async def all_statistics(request: Request) -> Response:
    """The statistics of one replica."""
    return JSONResponse(as_json(await directory_of(request).statistics()))


@_model_route("")
async def model_metadata(request: Request) -> Response:
    return JSONResponse(as_json(await directory_of(request).metadata(*_named(request))))


@_model_route("/ready")
async def model_ready(request: Request) -> Response:
    """200 unless this version of the model is hung or has failed on every replica."""
    name, version = _named(request)
    await directory_of(request).require_ready(name, version)
    return JSONResponse({"name": name, "ready": True})


@_model_route("/config")
async def model_config(request: Request) -> Response:
    return JSONResponse(as_json((await directory_of(request).config(*_named(request))).config))


@_model_route("/stats")
async def model_statistics(request: Request) -> Response:
    """The statistics of one replica."""
    return JSONResponse(as_json(await directory_of(request).statistics(*_named(request))))


@router.post("/repository/index")
@router.post("/repository/{repository}/index", include_in_schema=False)  # Triton ignores the name
async def repository_index(request: Request) -> Response:
    """The models in one replica's repository; with `{"ready": true}`, only the ready ones."""
    body = await _small_body(
        request, request.state.exchange.settings.limits.upload_timeout_ms / 1000
    )
    given = json_body.loads(body or b"{}") or {}  # some clients write no options as null or []
    ready = typos.INDEX_BODY.check([given], "the body")[0].get("ready")
    if not isinstance(ready, bool | None):
        raise InvalidRequest('"ready" must be true or false')
    index = as_json(await directory_of(request).index(bool(ready)))
    return JSONResponse([{k: v for k, v in entry.items() if v} for entry in index["models"]])


async def _small_body(request: Request, timeout: float) -> bytes:
    body, more = b"", True
    try:
        async with asyncio.timeout(timeout):
            while more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise HungUp()
                body, more = body + message.get("body", b""), message.get("more_body", False)
                if len(body) > _MAX_INDEX_BODY:
                    raise TooLarge(f"this route takes a body of up to {_MAX_INDEX_BODY} bytes")
    except TimeoutError:
        raise SlowBody("the upload stalled (limits.upload_timeout_ms)") from None
    return body


async def _forbidden() -> None:
    raise Forbidden("the gateway offers no route that changes the server; use Triton's own port")


for _path in (
    "/repository/models/{rest:path}",
    "/repository/{repository}/models/{rest:path}",
    "/systemsharedmemory/{rest:path}",
    "/cudasharedmemory/{rest:path}",
    "/trace/setting",
    "/models/{name}/trace/setting",
    "/models/{name}/versions/{version}/trace/setting",
    "/logging",
):
    router.add_api_route(_path, _forbidden, methods=["GET", "POST"], include_in_schema=False)
