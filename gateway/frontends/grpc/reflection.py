"""Server reflection, through which tools such as grpcurl learn the services' messages."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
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


async def _requests(call: Call) -> AsyncIterator[Any]:
    while True:
        with call.upload(is_stream=True):
            data = await call.next_message()
        if data is grpc.aio.EOF:
            return
        yield protobuf.parse_small(reflection_pb2.ServerReflectionRequest, data)


async def describe(shared: Shared, _: object, rpc: Any) -> None:
    """It needs a key, as the OpenAPI document does."""
    call = Call(shared, rpc)
    try:
        tenant = await shared.worker.keys.require(shared.settings.current, call.authorization)
        call.belongs_to(tenant.name)
        async for response in _SERVICER.ServerReflectionInfo(_requests(call), rpc):
            await rpc.write(response.SerializeToString())
    except GatewayError as error:
        await status.abort(rpc, error, call.request_id)
