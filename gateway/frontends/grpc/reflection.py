"""Server reflection, through which tools such as grpcurl learn the services' messages."""

from collections.abc import AsyncIterator
from typing import Any

from grpc_reflection.v1alpha import reflection, reflection_pb2

from gateway.errors import GatewayError
from gateway.frontends.grpc import protobuf, status
from gateway.frontends.grpc.call import Call, Shared
from gateway.frontends.grpc.inference import SERVICE

# The library has only v1alpha. The messages of v1 are the same on the wire.
NAMES = (reflection.SERVICE_NAME, "grpc.reflection.v1.ServerReflection")

_SERVICER = reflection.aio.ReflectionServicer(
    [SERVICE, "grpc.health.v1.Health", reflection.SERVICE_NAME]
)


async def describe(shared: Shared, messages: AsyncIterator[bytes], rpc: Any) -> None:
    """It needs a key, as the OpenAPI document does."""
    call, kind = Call(shared, rpc), reflection_pb2.ServerReflectionRequest
    requests = (protobuf.parse_small(kind, data) async for data in messages)
    try:
        shared.worker.keys.require(shared.settings.current, call.authorization)
        async for response in _SERVICER.ServerReflectionInfo(requests, rpc):
            await rpc.write(response.SerializeToString())
    except GatewayError as error:
        await status.abort(rpc, error, call.request_id)
