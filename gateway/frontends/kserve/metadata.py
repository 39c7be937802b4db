"""The KServe v2 routes other than inference."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from gateway.errors import Forbidden, InvalidRequest, TooLarge
from gateway.frontends.http.body import read_small_body
from gateway.frontends.http.caller import directory_of
from gateway.frontends.http.openapi import TEXT, parameter
from gateway.frontends.kserve import typos
from gateway.loading.parameters import refuse_overrides
from gateway.tensors import fields, json_body
from gateway.triton.wire import as_json

router = APIRouter(prefix="/v2", tags=["KServe v2"])

Handler = Callable[[Request], Awaitable[Response]]


def _model_route(suffix: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for path, names in (("", ["name"]), ("/versions/{version}", ["name", "version"])):
            parameters = [parameter(name, "path", TEXT) for name in names]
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
    ready = (await _options(request, typos.INDEX_BODY)).get("ready")
    if not isinstance(ready, bool | None):
        raise InvalidRequest('"ready" must be true or false')
    index = as_json(await directory_of(request).index(bool(ready)))
    return JSONResponse([{k: v for k, v in entry.items() if v} for entry in index["models"]])


@router.post("/repository/models/{name}/load")
@router.post("/repository/{repository}/models/{name}/load", include_in_schema=False)
async def load_model(request: Request, name: str) -> Response:
    """For an admin. Loads the model on every replica, and says what happened on each."""
    return JSONResponse(await directory_of(request).load(name, await _parameters(request)))


@router.post("/repository/models/{name}/unload")
@router.post("/repository/{repository}/models/{name}/unload", include_in_schema=False)
async def unload_model(request: Request, name: str) -> Response:
    """For an admin. Unloads the model on every replica, once its requests have finished."""
    return JSONResponse(await directory_of(request).unload(name, await _parameters(request)))


async def _parameters(request: Request) -> dict[str, Any]:
    directory_of(request).require_admin()  # before the body is read
    try:
        options = await _options(request, typos.CONTROL_BODY)
    except TooLarge:  # only an override is that long
        raise refuse_overrides() from None
    # What stands beside "parameters" is checked too, so that no override is silently ignored.
    return {**fields.read_object(options.pop("parameters", None) or {}, '"parameters"'), **options}


async def _options(request: Request, place: typos.Place) -> dict[str, Any]:
    body = await read_small_body(request.receive, request.state.exchange.settings.limits)
    given = json_body.loads(body or b"{}") or {}  # some clients write no options as null or []
    return place.check([given], "the body")[0]


async def _forbidden() -> None:
    raise Forbidden("the gateway offers no such route to change the server; use Triton's own port")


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
