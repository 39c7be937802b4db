"""The calls of Triton's service other than inference."""

from collections.abc import Awaitable, Callable
from typing import Any

from tritonclient.grpc import service_pb2

from gateway.errors import Bug, Forbidden, GatewayError, NotFound, Unavailable
from gateway.frontends.directory import Directory
from gateway.frontends.grpc import protobuf, status
from gateway.frontends.grpc.call import Call, Shared
from gateway.frontends.grpc.codec import parameter_value
from gateway.telemetry.logs import fields as log_fields
from gateway.telemetry.logs import log
from gateway.tensors import fields

Answer = Callable[[Directory, Any], Awaitable[Any]]

_FOR_ADMINS = ("RepositoryModelLoad", "RepositoryModelUnload")
_SHARED_MEMORY = (
    "the gateway manages shared memory, and a caller's region could read or overwrite another's "
    "tensors; send the data in the request"
)
_SETTINGS = "Triton's {} settings hold for every caller, so the gateway does not offer them"
REFUSED = {
    **{
        f"{kind}SharedMemory{action}": _SHARED_MEMORY
        for kind in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    },
    "TraceSetting": _SETTINGS.format("trace") + "; use Triton's --trace-config",
    "LogSettings": _SETTINGS.format("log") + "; use Triton's --log-* flags",
}


def _named(request: Any) -> tuple[str, str]:
    return fields.read_text(request.name, "name"), fields.read_version(request.version or None)


async def _model_ready(directory: Directory, request: Any) -> Any:
    try:
        await directory.require_ready(*_named(request))
    except (NotFound, Unavailable):
        return service_pb2.ModelReadyResponse(ready=False)
    return service_pb2.ModelReadyResponse(ready=True)


def _order(request: Any) -> tuple[str, dict[str, Any]]:
    given = request.parameters
    name = fields.read_text(request.model_name, "model_name")
    return name, {key: parameter_value(key, given[key]) for key in given}


async def _load(directory: Directory, request: Any) -> Any:
    await directory.load(*_order(request))
    return service_pb2.RepositoryModelLoadResponse()


async def _unload(directory: Directory, request: Any) -> Any:
    await directory.unload(*_order(request))
    return service_pb2.RepositoryModelUnloadResponse()


ANSWERS: dict[str, Answer] = {
    "ServerMetadata": lambda directory, _: directory.server_metadata(),
    "ModelReady": _model_ready,
    "ModelMetadata": lambda directory, request: directory.metadata(*_named(request)),
    "ModelConfig": lambda directory, request: directory.config(*_named(request)),
    "ModelStatistics": lambda directory, request: directory.statistics(*_named(request)),
    "RepositoryIndex": lambda directory, request: directory.index(request.ready),
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}


async def answer(method: str, shared: Shared, _: object, rpc: Any) -> bytes | None:
    """For each method in ANSWERS and REFUSED. The key is checked before the message is read."""
    call, settings, worker = Call(shared, rpc), shared.settings.current, shared.worker
    try:
        tenant = await worker.keys.require(settings, call.authorization)
        call.belongs_to(tenant.name)
        directory = Directory(worker, settings, tenant, call.access())
        if method in _FOR_ADMINS:
            directory.require_admin()
        if method in REFUSED:
            raise Forbidden(REFUSED[method])
        kind, limits = getattr(service_pb2, f"{method}Request"), settings.limits
        with call.upload():
            async with shared.uploads.turn(call.peer, tenant.name, limits):
                data = await call.read_in_time(limits)
        request = await worker.cpu.parsing.run(
            len(data), protobuf.parse, kind, data, limits.max_json_values
        )
        del data
        response = await ANSWERS[method](directory, request)
    except GatewayError as refusal:
        error = refusal
    except Exception as failure:
        log.exception("%s failed", method, extra=log_fields(request_id=call.request_id))
        error = Bug(failure)
    else:
        rpc.set_trailing_metadata((("x-request-id", call.request_id),))
        return bytes(response.SerializeToString())
    await status.abort(rpc, error, call.request_id)
    return None
