"""The calls that need no key: Triton's liveness and readiness, and grpc.health.v1."""

import asyncio
from typing import Any

from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from gateway.errors import GatewayError, NotFound, quoted
from gateway.frontends.grpc import protobuf, status
from gateway.frontends.grpc.call import Call, Shared
from gateway.frontends.grpc.inference import SERVICE

LIVENESS = "liveness"  # a service name for a liveness probe, which must not follow Triton

_Response = health_pb2.HealthCheckResponse
_WATCH_EVERY = 0.25
# Anyone may send these messages, and each may be as large as a request. So only a few are read at
# once, and they must hurry when another call waits. A call that still gets no turn, or loses it, is
# answered for the whole server.
_READS_AT_ONCE, _WAIT_FOR_A_TURN, _HURRY = 4, 0.25, 0.1


class Health:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)
        self._unhurried: set[asyncio.Timeout] = set()

    async def server_live(self, _: object, rpc: Any) -> bytes:
        return bytes(service_pb2.ServerLiveResponse(live=True).SerializeToString())

    async def server_ready(self, _: object, rpc: Any) -> bytes:
        ready = not await self._shared.worker.health.why_not_ready_now()
        return bytes(service_pb2.ServerReadyResponse(ready=ready).SerializeToString())

    async def check(self, _: object, rpc: Any) -> bytes:
        call = Call(self._shared, rpc)
        state = await self._state(service := await self._read_service(call))
        if state == _Response.SERVICE_UNKNOWN:
            message = f'there is no service {quoted(service)}; ask for "" or "{LIVENESS}"'
            await status.abort(rpc, NotFound(message), call.request_id)
        return bytes(_Response(status=state).SerializeToString())

    async def watch(self, _: object, rpc: Any) -> None:
        call = Call(self._shared, rpc)
        service, said = await self._read_service(call), None
        while True:
            if (state := await self._state(service)) != said:
                await rpc.write(_Response(status=state).SerializeToString())
                said = state
            # Only the end of the call stops a read that has lost its turn.
            if self._shared.draining.is_set() or (call.reading and not call.reading.done()):
                return
            await asyncio.sleep(_WATCH_EVERY)

    async def _state(self, service: str) -> Any:
        if service not in ("", SERVICE, LIVENESS):
            return _Response.SERVICE_UNKNOWN
        problem = service != LIVENESS and await self._shared.worker.health.why_not_ready_now()
        return _Response.NOT_SERVING if problem else _Response.SERVING

    async def _read_service(self, call: Call) -> str:
        while self._turns.locked() and self._unhurried:
            self._unhurried.pop().reschedule(asyncio.get_running_loop().time() + _HURRY)
        try:
            async with asyncio.timeout(_WAIT_FOR_A_TURN):
                await self._turns.acquire()
        except TimeoutError:
            return ""
        try:
            data = await self._read(call)
            return str(protobuf.parse_small(health_pb2.HealthCheckRequest, data).service)
        except TimeoutError:
            return ""
        except GatewayError as error:
            await status.abort(call.rpc, error, call.request_id)
            raise
        finally:
            self._turns.release()

    async def _read(self, call: Call) -> bytes:
        async with asyncio.timeout(None) as hurry:
            self._unhurried.add(hurry)
            try:
                return await call.read_in_time(self._shared.settings.current.limits)
            finally:
                self._unhurried.discard(hurry)
