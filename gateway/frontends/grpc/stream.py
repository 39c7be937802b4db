"""ModelStreamInfer. Each message is a request of its own, with its own key check and deadline."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from gateway.admission.budget import TINY
from gateway.context import RequestContext
from gateway.errors import GatewayError, HungUp, SlowBody, Unavailable
from gateway.frontends.grpc import protobuf, status
from gateway.frontends.grpc.call import Call, Shared, check_size
from gateway.frontends.grpc.codec import GrpcCodec
from gateway.frontends.grpc.download import Download
from gateway.frontends.grpc.inference import SERVICE, GrpcInference
from gateway.pipeline.codec import Codec, Encoded
from gateway.pipeline.steps.record import record
from gateway.runtime.fifo import FifoQueues
from gateway.tensors.model import Model
from gateway.tensors.tensor import Buffer
from gateway.triton.restrictions import Protocol

# Past either limit the stream reads no more, and flow control makes its sender wait.
MAX_REQUESTS = 256
_SHARE_OF_BYTES = 1 / 8  # of limits.max_queued_bytes

_RESPONSE = service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_SHUTTING_DOWN = (
    "the gateway is shutting down; the requests that it has not answered did not run: "
    "send them on a new stream"
)
_TOO_SLOW = (
    "the stream's responses were not read in time (limits.download_timeout_ms), or other requests "
    "needed their memory (limits.max_queued_bytes); read them while you send"
)


class StreamedInference(GrpcInference):
    route = f"{SERVICE}/ModelStreamInfer"

    def __init__(self, stream: "Stream", data: bytes, number: int) -> None:
        super().__init__(stream.call, f"{stream.call.request_id}.{number}")
        self._stream, self._data = stream, data
        self._codec: GrpcCodec | None = None
        # As on Triton, responses keep the order of their requests, except a decoupled model's.
        self._turn = stream.turns.join()
        self.placed = asyncio.Event()  # no later request can overtake this one in its sequence
        if len(data) <= protobuf.SMALL_MESSAGE and b"sequence_id" not in data:
            self.placed.set()

    def expected_reply(self) -> float:
        """The size of a large reply that will wait for its turn. 0 if it is small or not known."""
        forecast = self.context.forecast
        if not forecast or not forecast.needs_room or (self._codec and self._codec.decoupled):
            return 0
        return forecast.size if forecast.size < math.inf else 0

    def expected_bytes(self) -> float:
        claim = self.context.claim
        return claim.size + (claim.reply or self.expected_reply())

    async def read_body(self) -> list[Buffer]:
        check_size(self._data, self.context.settings.limits)
        return self.claim(self._data)

    def parse(self, body: list[Buffer]) -> Codec:
        max_fields = self.context.settings.limits.max_json_values
        self._codec = GrpcCodec(bytes(body[0]), max_fields, on_stream=True)
        return self._codec

    def wants_stream(self, model: Model) -> bool:
        self._data = b""
        self.placed.set()
        if model.decoupled:
            self._turn.leave()
            self._turn.first.set()
        return model.decoupled

    async def stream(self, responses: AsyncIterator[Encoded]) -> Encoded | None:
        async for response in responses:
            with self._stream.download.holding(self.context):
                await self._stream.write(self, _wrapped(response))
        codec = self._codec
        return (
            codec.empty_final() if codec and codec.wants_empty_final and not codec.ended else None
        )

    async def finish(self, reply: Encoded | None, error: GatewayError | None) -> None:
        self.call.shared.unread.requests.pop(self.context, None)
        callers_id = self._codec.id if self._codec else protobuf.request_id(self._data)
        self._data, stream = b"", self._stream
        self.placed.set()
        try:
            with contextlib.suppress(HungUp), stream.download.holding(self.context):
                await self._turn.first.wait()
                if reply:
                    await stream.write(self, _wrapped(reply))
                elif error and stream.ends_on_error:
                    stream.end(error, self.context.caller.request_id)
                elif error:
                    await stream.write(
                        self,
                        [status.stream_error(error, self.context.caller.request_id, callers_id)],
                    )
        finally:
            self._turn.leave()


def _wrapped(response: Encoded) -> list[Buffer]:
    return [protobuf.field_prefix(_RESPONSE, response.size), *response.chunks]


class Stream:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.turns = FifoQueues()
        self.download = Download(call, lambda: self.end(SlowBody(_TOO_SLOW), call.request_id))
        self.ends_on_error = call.header(b"triton_grpc_error").lower() == "true"
        self._requests: dict[asyncio.Task[None], StreamedInference] = {}
        self._large_replies = False  # some request has expected one
        self._one_ended = asyncio.Event()
        self._writing = asyncio.Lock()
        self._has_written = False
        self._failure: tuple[GatewayError, str] | None = None  # with the id of its request
        self._reader: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        call = self.call
        reader = self._reader = asyncio.create_task(self._read())
        draining = asyncio.create_task(call.shared.draining.wait())
        try:
            await asyncio.wait([reader, draining], return_when=asyncio.FIRST_COMPLETED)
            reader.cancel()
            while self._requests:
                await self._wait_for_one()
        finally:
            draining.cancel()
            failure = self._failure
            self.end(HungUp(), call.request_id)  # if gRPC has cancelled the call
        if failure:
            await status.abort(call.rpc, *failure)
        if not reader.done() or reader.cancelled():
            await status.abort(call.rpc, Unavailable(_SHUTTING_DOWN), call.request_id)
        reader.result()
        call.rpc.set_trailing_metadata((("x-request-id", call.request_id),))

    async def _read(self) -> None:
        try:
            for number in itertools.count(1):
                if not (request := await self._read_one(number)):
                    return
                await request.placed.wait()
        except GatewayError as error:
            _record_refusal(self.call, error)
            self.end(error, self.call.request_id)

    async def _read_one(self, number: int) -> StreamedInference | None:
        with self.call.upload(is_stream=True):
            while self._is_full():
                await self._wait_for_one()
            data = await self.call.next_message()
        if data is grpc.aio.EOF:
            return None
        if self._requests and next(reversed(self._requests.values())).expected_reply():
            self._large_replies = True
        request = StreamedInference(self, data, number)
        task = request.start()
        self._requests[task] = request
        task.add_done_callback(self._forget)
        return request

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._requests[task]
        self._one_ended.set()

    async def _wait_for_one(self) -> None:
        self._one_ended.clear()
        await self._one_ended.wait()

    def _is_full(self) -> bool:
        """Replies count before they come, since one slow request can hold up all that follow."""
        shared = self.call.shared
        limit = shared.settings.current.limits.max_queued_bytes * _SHARE_OF_BYTES
        return len(self._requests) >= MAX_REQUESTS or (
            (self._large_replies or shared.worker.budget.held > limit)
            and sum([each.expected_bytes() for each in self._requests.values()]) > limit
        )

    async def write(self, request: StreamedInference, chunks: list[Buffer]) -> None:
        async with self._writing:
            if self._failure:
                raise HungUp()
            data = b"".join(chunks)
            try:
                with self.download.writing(request.context, len(data)):
                    if not self._has_written and len(data) > TINY:
                        # If they went with a write that is stuck, the status could never follow.
                        await self.call.rpc.send_initial_metadata(())
                    self._has_written = True
                    await self.call.rpc.write(data)
            except grpc.aio.BaseError:
                self.end(HungUp(), self.call.request_id)
                raise HungUp() from None
            except asyncio.CancelledError:  # gRPC goes on writing, and takes no second message
                self.end(
                    Unavailable("the stream was cut off in a response"),
                    request.context.caller.request_id,
                )
                raise

    def end(self, error: GatewayError, request_id: str) -> None:
        """Gives up all requests, and ends the call with this status."""
        if self._failure:
            return
        self._failure = error, request_id
        if self._reader:
            self._reader.cancel()
        for task, request in self._requests.items():
            before = request.context.deadline.interruption
            request.hang_up()
            if (
                request.context.deadline.interruption is before
                and task is not asyncio.current_task()
            ):
                task.cancel()  # it has been recorded, and only waits to be written


def _record_refusal(call: Call, error: GatewayError) -> None:
    worker, settings = call.shared.worker, call.shared.settings.current
    record(
        worker,
        RequestContext(call.caller(call.request_id, call.peer), settings, worker.budget),
        error,
    )


async def model_stream_infer(shared: Shared, _: object, rpc: Any) -> None:
    call = Call(shared, rpc)
    try:
        tenant = await shared.worker.keys.require(shared.settings.current, call.authorization)
        call.belongs_to(tenant.name)
        call.access().require(Protocol.INFERENCE)
    except GatewayError as error:
        _record_refusal(call, error)
        await status.abort(rpc, error, call.request_id)
    await Stream(call).serve()
