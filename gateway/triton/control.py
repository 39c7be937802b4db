"""Triton's model control: lists one replica's repository, and loads and unloads its models."""

import enum
from typing import Any

import grpc

from gateway.errors import GatewayError, InvalidRequest, ModelError, Unavailable
from gateway.triton import messages
from gateway.triton.failures import public_message, restriction
from gateway.triton.replica import Replica

FLAG = "--model-control-mode=explicit"
_INDEX_TIMEOUT = 10.0  # Triton lists its repositories anew, even those in S3
_UNLOAD_TIMEOUT = 30.0  # it returns at once, unless the model is still loading
_LOAD_TIMEOUT = 600.0
_NO_MODEL = "triton-gateway model control check"


class ControlOff(InvalidRequest):
    """Triton was started without model control."""


class NoAnswer(Unavailable):
    """The replica is lost or frozen."""


class Stage(enum.IntEnum):
    """How far a model is loaded. Of its versions, the highest counts."""

    NOT_LOADED = enum.auto()  # never since Triton started, or not with success
    UNLOADED = enum.auto()
    UNLOADING = enum.auto()
    LOADING = enum.auto()
    READY = enum.auto()


Index = dict[str, Stage]  # by the model's name


async def read_index(replica: Replica) -> Index:
    index: Index = {}
    for entry in (await _ask(replica, "RepositoryIndex", _INDEX_TIMEOUT)).models:
        otherwise = Stage.UNLOADED if entry.reason == "unloaded" else Stage.NOT_LOADED
        stage = Stage.__members__.get(entry.state, otherwise)
        index[entry.name] = max(stage, index.get(entry.name, stage))
    return index


async def load(replica: Replica, name: str) -> None:
    """Give only a name from the index. Triton 2.51 takes "../x" as a path, and runs its code."""
    await _ask(replica, "RepositoryModelLoad", _LOAD_TIMEOUT, model_name=name)


async def unload(replica: Replica, name: str, dependents: bool = False) -> None:
    """Returns at once. The requests inside Triton still finish."""
    more = {"parameters": {"unload_dependents": {"bool_param": True}}} if dependents else {}
    await _ask(replica, "RepositoryModelUnload", _UNLOAD_TIMEOUT, model_name=name, **more)


async def require_control(replica: Replica) -> None:
    """To unload a model that does not exist changes nothing, but needs model control."""
    await unload(replica, _NO_MODEL)


async def _ask(replica: Replica, method: str, timeout: float, **fields: object) -> Any:
    try:
        return await replica.ask(method, timeout, **fields)
    except grpc.aio.AioRpcError as error:
        raise _failure(error.code(), error.details() or "", timeout) from None


def _failure(status: grpc.StatusCode, text: str, timeout: float) -> GatewayError:
    if messages.CONTROL_OFF.search(text):
        return ControlOff(f"Triton has model control off; start it with {FLAG}")
    if restricted := restriction(text):
        return Unavailable(restricted)
    if status is grpc.StatusCode.DEADLINE_EXCEEDED:
        return NoAnswer(f"Triton did not answer within {timeout:.0f} s; read its log")
    if status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return NoAnswer("Triton did not answer; retry", detail=text)
    reason = public_message(text).rstrip(" ;")
    if messages.UNREADABLE_MODEL.search(text):
        reason += "; check its config.pbtxt, as Triton gives the cause only in its log"
    return ModelError(reason, detail=text)
