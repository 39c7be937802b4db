"""Runs one inference on one replica, inline or through shared memory."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable
from time import monotonic
from typing import Any, Protocol, TypeVar

import grpc

from gateway.config.settings import MIB, Settings
from gateway.errors import GatewayError, ReplicaLost, Unavailable
from gateway.runtime.executor import CpuExecutor
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.tensors.offload import MANY, WORK_PER_STRING
from gateway.tensors.tensor import Reply, Request
from gateway.triton import failures, messages, wire
from gateway.triton.channels import Channel
from gateway.triton.replica import Replica
from gateway.triton.shm.layout import Layout, Planner
from gateway.triton.shm.pool import Slot
from gateway.triton.shm.registry import ShmRegistry

T = TypeVar("T")

_COPY_IN_THREAD_BYTES = 32 * MIB


class InferenceCall(Protocol):
    """What the transport needs to know of an attempt."""

    settings: Settings
    model: Model
    version: str  # as the caller gave it: empty for the latest
    request: Request
    may_run_twice: bool
    force_shm: bool
    probe: bool

    def about_to_send(self) -> list[tuple[str, str]]: ...


class Transport:
    def __init__(self, shm: ShmRegistry, metrics: Metrics, executor: CpuExecutor) -> None:
        self._executor = executor
        self._shm = shm
        self._metrics = metrics
        self._planners: dict[str, Planner] = {}

    async def infer(self, replica: Replica, call: InferenceCall) -> Reply:
        """Do not cancel this for a caller. A cancelled call never shows when Triton finishes."""
        shm = call.settings.shm
        planner = None if shm.mode == "off" else self._planner(call.model)
        threshold = 1 if call.force_shm else shm.min_bytes
        layout = planner and planner.plan(call.request, threshold, _repeatable(call))
        reply = await self._shared(replica, call, layout) if layout else None
        if reply is None:
            message = wire.to_message(call.request, call.model, call.version)
            reply = wire.from_message(await self._call(replica, call, message, call.request.size))
        if planner:
            planner.learn(call.request.size, reply, shm.min_bytes)
        return reply

    def _planner(self, model: Model) -> Planner:
        planner = self._planners.get(model.key)
        if not planner or (planner.model is not model and planner.model.outputs != model.outputs):
            planner = self._planners[model.key] = Planner(model)
        return planner

    async def _shared(self, replica: Replica, call: InferenceCall, layout: Layout) -> Reply | None:
        """None if the request is to be sent inline after all."""
        slot = await self._shm.lease(replica, layout.size)
        if slot is None:
            return None
        finished = True
        try:
            await _run_copy(layout.size, lambda: _fill(slot, layout, call.request))
            message = wire.to_message(call.request, call.model, call.version, layout, slot)
            finished = False
            response = await self._call(replica, call, message)
            finished = True
            self._metrics.shm_requests(call.model.name).inc()
            if not call.probe:
                self._metrics.through_shm.add(call.model.name)
            read = functools.partial(wire.from_message, response, layout, slot)
            if (strings := wire.shared_strings(response, layout)) > MANY:
                return await self._executor.run(strings * WORK_PER_STRING, read)
            return await _run_copy(layout.size, read)
        except GatewayError as error:
            finished = not isinstance(error, ReplicaLost | failures.MayStillRun)
            if messages.names_unknown_region(error.detail, slot.region.name):
                self._shm.forget(replica, slot.region)  # Triton restarted; the model did not run
                return None
            if layout.outputs and messages.OUTPUT_TOO_LARGE.search(error.detail):
                self._planner(call.model).outgrown(layout)
                self._metrics.retries(call.model.name, "output_size").inc()
                return None
            raise
        finally:
            self._shm.pool.release(slot, reusable=finished)

    async def _call(
        self, replica: Replica, call: InferenceCall, message: Any, inline_bytes: int = 0
    ) -> Any:
        channel = replica.channels.take(inline_bytes) or await _reconnect(replica)
        metadata = _metadata(call)
        times_unready = channel.times_unready
        try:
            response = await channel.stub.ModelInfer(message, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            raise await _failure(error, replica, channel, times_unready, call) from None
        replica.answered_at = monotonic()
        return response

    async def stream(
        self, replica: Replica, call: InferenceCall
    ) -> AsyncGenerator[Reply | GatewayError | None, None]:
        """Yields the responses and the model's errors, then None. Closing it early cancels the RPC.

        Tensors go inline, because a decoupled model's responses would share one slot and overwrite
        each other.
        """
        message = wire.to_message(call.request, call.model, call.version)
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        channel = replica.channels.take(call.request.size) or await _reconnect(replica)
        metadata = _metadata(call)
        # The header triton_grpc_error would give errors a status. It is not sent, because it
        # crashes Triton releases from before 2026.
        rpc = channel.stub.ModelStreamInfer(iter([message]), metadata=metadata)
        times_unready = channel.times_unready
        try:
            async for item in rpc:
                replica.answered_at, response = monotonic(), item.infer_response
                final = response.parameters["triton_final_response"].bool_param
                if item.error_message:
                    yield await _explain(None, item.error_message, replica, channel, True, call)
                elif response.outputs or not final:
                    reply = wire.from_message(response)
                    reply.final = final
                    yield reply
                if final:
                    yield None
        except grpc.aio.AioRpcError as error:
            raise await _failure(error, replica, channel, times_unready, call) from None
        finally:
            rpc.cancel()


def _repeatable(call: InferenceCall) -> bool:
    """Only a probe is forced through shared memory, and repeating one does no harm."""
    return call.may_run_twice or call.force_shm


async def _reconnect(replica: Replica) -> Channel:
    channel = await replica.channels.reconnected() if replica.up else None
    if channel is None:
        replica.mark_down("the connection was lost")
        raise failures.NotSent("the connection to Triton is down; retry")
    return channel


def _metadata(call: InferenceCall) -> list[tuple[str, str]] | None:
    """The call must be sent right away."""
    return call.about_to_send() or None  # any metadata slows a small request by 7%


async def _failure(
    error: Any, replica: Replica, channel: Channel, times_unready: int, call: InferenceCall
) -> GatewayError:
    """`times_unready` is the channel's count from when the call was sent."""
    connected = channel.ready and channel.times_unready == times_unready
    return await _explain(error.code(), error.details() or "", replica, channel, connected, call)


async def _explain(
    status: Any, text: str, replica: Replica, channel: Channel, connected: bool, call: InferenceCall
) -> GatewayError:
    failure = failures.classify(status, text, call.model.name, connected)
    doubtful = connected and failures.may_be_the_models_words(failure, text)
    if doubtful and await replica.is_live(channel):
        return failures.model_error(status, text, call.model.name)
    if isinstance(failure, failures.NotSent) and messages.RESTRICTED.match(text):
        if await replica.accepts_inference():  # the model has called another Triton
            return failures.model_error(status, text, call.model.name)
        replica.mark_down(failure.message)
    if isinstance(failure, ReplicaLost | Unavailable | failures.ModelGone):
        replica.recheck()
    return failure


def _fill(slot: Slot, layout: Layout, request: Request) -> None:
    for tensor in request.inputs:
        if place := layout.inputs.get(tensor.name):
            slot.region.write(slot.offset + place[0], place[1], tensor.chunks)
    # A backend that writes less than it declares must not hand out an earlier caller's bytes.
    for offset, size in layout.outputs.values():
        slot.region.clear(slot.offset + offset, size)


async def _run_copy(size: int, copy: Callable[[], T]) -> T:
    return copy() if size < _COPY_IN_THREAD_BYTES else await asyncio.to_thread(copy)
