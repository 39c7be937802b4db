"""Runs one inference on one replica, inline or through shared memory."""

import asyncio
import functools
import math
from collections.abc import AsyncGenerator, Callable, Mapping
from time import monotonic
from typing import Any, Protocol, TypeVar

import grpc

from gateway.config.settings import MIB, Settings
from gateway.errors import GatewayError, ReplicaLost
from gateway.runtime.executor import CpuExecutor
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.tensors.offload import MANY, WORK_PER_STRING
from gateway.tensors.tensor import Reply, Request
from gateway.triton import failures, messages, wire
from gateway.triton.catalog import Counters
from gateway.triton.channels import Channel
from gateway.triton.confirm import Said, confirmed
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

    @property
    def explain_by(self) -> float:
        """Until when the text of an error is worth waiting for."""

    def about_to_send(self) -> list[tuple[str, str]]: ...

    def release(self) -> None: ...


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
        try:
            reply = await self._shared(replica, call, layout) if layout else None
            if reply is None:
                message = wire.to_message(call.request, call.model, call.version)
                response = await self._call(replica, call, message, call.request.size)
                reply = wire.from_message(response)
        except Said as said:
            raise await confirmed(said, replica, call.explain_by, call.release) from None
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
            self._metrics.shm_requests.add(call.model.name)
            if not call.probe:
                self._metrics.through_shm.add(call.model.name)
            read = functools.partial(wire.from_message, response, layout, slot)
            if (strings := wire.shared_strings(response, layout)) > MANY:
                return await self._executor.run(strings * WORK_PER_STRING, read)
            return await _run_copy(layout.size, read)
        except GatewayError:  # it was not sent, or its response is malformed
            finished = True
            raise
        except Said as said:
            finished = not isinstance(said.claim(), ReplicaLost | failures.MayStillRun)
            if messages.names_unknown_region(said.text, slot.region.name):
                self._shm.forget(replica, slot.region)  # Triton restarted; the model did not run
                return None
            small = messages.OUTPUT_TOO_LARGE.match(
                messages.own_words(said.text, call.request.id)[0]
            )
            if small and any(int(small["room"]) == room for _, room in layout.outputs.values()):
                self._planner(call.model).outgrown(layout)
                self._metrics.retries.add(call.model.name, "output_size")
                return None
            raise
        finally:
            self._shm.pool.release(slot, reusable=finished)

    async def _call(
        self, replica: Replica, call: InferenceCall, message: Any, inline_bytes: int = 0
    ) -> Any:
        channel = replica.channels.take(inline_bytes) or await _reconnect(replica)
        metadata = _metadata(call)
        before = channel.times_unready, monotonic(), replica.catalog.counters
        try:
            response = await channel.stub.ModelInfer(message, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            raise _said(error.code(), error.details() or "", call, channel, *before) from None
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
        before = channel.times_unready, monotonic(), replica.catalog.counters

        async def failure(status: Any, text: str) -> GatewayError:
            said = _said(status, text, call, channel, *before)
            return await confirmed(said, replica, math.inf, lambda: None)  # it may still run

        try:
            async for item in rpc:
                replica.answered_at, response = monotonic(), item.infer_response
                final = response.parameters["triton_final_response"].bool_param
                if item.error_message:
                    yield await failure(None, item.error_message)
                elif response.outputs or not final:
                    reply = wire.from_message(response)
                    reply.final = final
                    yield reply
                if final:
                    yield None
        except grpc.aio.AioRpcError as error:
            raise await failure(error.code(), error.details() or "") from None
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


def _said(
    status: Any,
    text: str,
    call: InferenceCall,
    channel: Channel,
    times_unready: int,
    sent_at: float,
    counters: Mapping[str, Counters],
) -> Said:
    """The last three are from when the call was sent."""
    connected = status is None or (channel.ready and channel.times_unready == times_unready)
    model, version, request = call.model, call.version, call.request
    return Said(status, text, model, version, request, channel, connected, sent_at, counters)


def _fill(slot: Slot, layout: Layout, request: Request) -> None:
    for tensor in request.inputs:
        if place := layout.inputs.get(tensor.name):
            slot.region.write(slot.offset + place[0], place[1], tensor.chunks)
    # A backend that writes less than it declares must not hand out an earlier caller's bytes.
    for offset, size in layout.outputs.values():
        slot.region.clear(slot.offset + offset, size)


async def _run_copy(size: int, copy: Callable[[], T]) -> T:
    return copy() if size < _COPY_IN_THREAD_BYTES else await asyncio.to_thread(copy)
