"""ModelInfer, and the part of it that the requests of a stream share."""

import asyncio
import re
from time import monotonic
from typing import Any

from gateway.admission.budget import TINY
from gateway.context import RequestContext
from gateway.errors import DeadlineExceeded, GatewayError, HungUp, InvalidRequest, Overloaded
from gateway.frontends.grpc import protobuf, status
from gateway.frontends.grpc.call import Call, Shared
from gateway.frontends.grpc.codec import GrpcCodec
from gateway.frontends.grpc.download import Download
from gateway.frontends.http.headers import read_request_headers, server_timing
from gateway.pipeline import lifecycle
from gateway.pipeline.codec import Codec, Encoded
from gateway.pipeline.downstream import Downstream
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer

SERVICE = "inference.GRPCInferenceService"

_HTTP_ADVICE = re.compile(r"with (the X-Timeout-Ms header or timeout_ms|X-Timeout-Ms)$")


class NeedsStream(InvalidRequest):
    grpc_status = "UNIMPLEMENTED"  # as on Triton's own port


class GrpcInference(Downstream):
    def __init__(self, call: Call, request_id: str) -> None:
        shared = call.shared
        self.call = call
        caller = call.caller(request_id, call.peer)
        self.context = RequestContext(caller, shared.settings.current, shared.worker.budget)
        self._parse_work = 0

    def start(self) -> asyncio.Task[None]:
        """In a task of its own: gRPC cancels the handler's without telling the context why."""
        shared = self.call.shared
        return shared.requests.start(lifecycle.serve(shared.worker, self.context, self))

    def read_headers(self) -> tuple[str, str]:
        call, context = self.call, self.context
        if call.timeout is not None:
            left = call.expires_at - context.progress.arrived
            # A little early, so that the caller is told where the time went before it gives up.
            # A client may round its timeout up by 1%.
            margin = min(0.005 + call.timeout / 100, left / 20, 1.0)
            context.deadline.state(max(round(left - margin, 3), 0.001))
        read_request_headers(call, context)
        call.belongs_to(context.tenant.name)
        if refusal := call.shared.unread.refusal(context, call.connection):
            raise refusal
        call.shared.unread.requests[context] = call.connection
        return "", ""

    def header_values(self, name: str) -> list[bytes]:
        return self.call.values(name.encode())

    def body_size(self) -> int:
        return 0

    def parse_work(self, size: int) -> int:
        return self._parse_work

    def claim(self, data: bytes) -> list[Buffer]:
        self._parse_work = protobuf.size_without_raw(data)
        self.context.claim.grow(len(data))
        self.context.progress.enter("decode")
        return [data]

    def watch_for_hang_up(self) -> None:
        """The handler watches from the start."""

    def hang_up(self) -> None:
        """A client cancels its call when its deadline passes, which is not a hang-up."""
        call = self.call
        if call.timeout is not None and call.expires_at - monotonic() < call.timeout / 20:
            self.context.deadline.interrupt(DeadlineExceeded("the call's deadline passed"))
        else:
            self.context.deadline.interrupt(HungUp())

    def present(self, error: GatewayError) -> GatewayError:
        if isinstance(error, DeadlineExceeded | Overloaded):
            stated = b"x-timeout-ms" in self.call.headers
            advice = "with x-timeout-ms" if stated else "with the call's deadline"
            error.message = _HTTP_ADVICE.sub(advice, error.message)
        return error

    def span_attributes(self, error: GatewayError | None) -> dict[str, object]:
        service, _, method = self.route.partition("/")
        status = error.grpc_status if error else "OK"
        # The conventions have renamed these twice. Backends still look for the earlier names.
        found: dict[str, object] = {"rpc.system.name": "grpc", "rpc.status_code": status}
        found |= {"rpc.system": "grpc", "rpc.service": service, "rpc.method": method}
        found["rpc.response.status_code"] = status
        return found | ({"error.type": status} if error and error.status >= 500 else {})


class UnaryInference(GrpcInference):
    route = f"{SERVICE}/ModelInfer"

    def __init__(self, call: Call) -> None:
        super().__init__(call, call.request_id)
        self.outcome: asyncio.Future[list[Buffer] | GatewayError] = asyncio.Future()

    async def read_body(self) -> list[Buffer]:
        call, context, uploads = self.call, self.context, self.call.shared.uploads
        with call.upload():
            async with uploads.turn(call.peer, call.tenant, context.settings.limits):
                body = self.claim(await call.read(context.settings.limits))
        if context.claim.size <= protobuf.SMALL_MESSAGE and (group := call.shared.arrivals.join()):
            await group.wait()
        return body

    def parse(self, body: list[Buffer]) -> Codec:
        return GrpcCodec(bytes(body[0]), self.context.settings.limits.max_json_values)

    def wants_stream(self, model: Model) -> bool:
        if model.decoupled:
            raise NeedsStream(
                "ModelInfer RPC doesn't support models with decoupled transaction policy, and "
                f'model "{model.name}" has one; use ModelStreamInfer'
            )
        return False

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        self.call.shared.unread.requests.pop(self.context, None)
        if self.outcome.done():
            return
        if not reply:
            self.outcome.set_result(error or HungUp())
            return
        self.outcome.set_result(reply.chunks)
        if self.context.claim.total > TINY:
            # The handler's task ends once the reply is written. Until then its bytes stay claimed.
            written = asyncio.Event()
            self.call.handler.add_done_callback(lambda _: written.set())
            download = Download(self.call, written.set)
            with download.holding(self.context), download.writing(self.context, reply.size):
                await written.wait()


async def model_infer(shared: Shared, _: object, rpc: Any) -> bytes | None:
    inference = UnaryInference(Call(shared, rpc))
    context = inference.context
    shared.arrivals.inside += 1
    try:
        inference.start()
        outcome = await inference.outcome
        if shared.closing:
            await inference.call.hold_reply(shared.closing)
    except asyncio.CancelledError:
        inference.hang_up()
        raise
    finally:
        shared.arrivals.inside -= 1
    if isinstance(outcome, GatewayError):
        await status.abort(rpc, outcome, context.caller.request_id)
        return None
    timing = server_timing(context.progress.seconds)[1].decode()
    rpc.set_trailing_metadata(
        (("x-request-id", context.caller.request_id), ("server-timing", timing))
    )
    data = b"".join(outcome)
    outcome.clear()  # frees the tensors while gRPC sends their copy
    return data
