"""Runs one inference on one replica, inline or through shared memory."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from gateway.config.settings import MIB
from gateway.context import RequestContext
from gateway.errors import GatewayError, ReplicaLost
from gateway.telemetry.metrics import Metrics
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply, Request
from gateway.triton import failures, wire
from gateway.triton.channels import Channel
from gateway.triton.replica import Replica
from gateway.triton.shm.layout import Layout, Planner
from gateway.triton.shm.pool import Slot
from gateway.triton.shm.registry import ShmRegistry

T = TypeVar("T")

_COPY_ON_THE_LOOP = 32 * MIB


@dataclass(slots=True)
class Job:
    context: RequestContext
    model: Model
    version: str  # as the caller asked: empty for the latest
    request: Request
    may_run_twice: bool = False
    probe: bool = False
    always_share: bool = False
    last_replica: str = ""


class Transport:
    def __init__(self, shm: ShmRegistry, metrics: Metrics) -> None:
        self._shm = shm
        self._metrics = metrics
        self._planners: dict[str, Planner] = {}

    async def infer(self, replica: Replica, job: Job) -> Reply:
        """Not for a caller to cancel: such a call never reports when Triton has finished."""
        planner = self._planner(job.model)
        layout = planner and planner.plan(job.request, job.may_run_twice, job.always_share)
        reply = await self._shared(replica, job, layout) if layout else None
        if reply is None:
            message = wire.to_message(job.request, job.model, job.version)
            reply = wire.from_message(await self._call(replica, job, message, job.request.size))
        if planner:
            planner.learn(job.request.size, reply)
        return reply

    def _planner(self, model: Model) -> Planner | None:
        planner = self._planners.get(model.name)
        if planner and (planner.model is model or planner.model.outputs == model.outputs):
            return planner
        if self._shm.settings.mode != "off":
            self._planners[model.name] = Planner(model, self._shm.settings.min_bytes)
        return self._planners.get(model.name)

    async def _shared(self, replica: Replica, job: Job, layout: Layout) -> Reply | None:
        """None if the request is to be sent inline after all."""
        slot = await self._shm.lease(replica, layout.size)
        if slot is None:
            return None
        finished = True
        try:
            await _copying(layout.size, lambda: _fill(slot, layout, job.request))
            message = wire.to_message(job.request, job.model, job.version, layout, slot)
            finished = False
            response = await self._call(replica, job, message)
            finished = True
            self._metrics.shm_requests(job.model.name).inc()
            return await _copying(layout.size, lambda: wire.from_message(response, layout, slot))
        except GatewayError as error:
            finished = not isinstance(error, ReplicaLost | failures.MayStillRun)
            if "Unable to find" in error.detail and slot.region.name in error.detail:
                self._shm.forget(replica, slot.region)  # Triton restarted; nothing ran
                return None
            if job.may_run_twice and layout.outputs and "should be at least" in error.detail:
                self._metrics.retries(job.model.name, "output_size").inc()
                return None
            raise
        finally:
            self._shm.pool.release(slot, reusable=finished)

    async def _call(self, replica: Replica, job: Job, message: Any, inline_bytes: int = 0) -> Any:
        channel = _channel(replica, job, inline_bytes)
        try:
            return await channel.stub.ModelInfer(message, metadata=_metadata(job))
        except grpc.aio.AioRpcError as error:
            raise _failure(error, replica, channel, job) from None

    async def stream(
        self, replica: Replica, job: Job
    ) -> AsyncGenerator[Reply | GatewayError | None, None]:
        """Responses, the model's errors, and None after the last. Closing it early cancels.

        Always inline, since a decoupled model's responses would overwrite each other in a slot.
        """
        message = wire.to_message(job.request, job.model, job.version)
        message.parameters["triton_enable_empty_final_response"].bool_param = True
        channel = _channel(replica, job, job.request.size)
        # The header triton_grpc_error would give errors a status, but crashes Triton until 2026.
        rpc = channel.stub.ModelStreamInfer(iter([message]), metadata=_metadata(job))
        try:
            async for item in rpc:
                response = item.infer_response
                final = response.parameters["triton_final_response"].bool_param
                if item.error_message:
                    yield failures.classify(None, item.error_message, job.model.name, True)
                elif response.outputs or not final:
                    yield wire.from_message(response)
                if final:
                    yield None
        except grpc.aio.AioRpcError as error:
            raise _failure(error, replica, channel, job) from None
        finally:
            rpc.cancel()


def _channel(replica: Replica, job: Job, inline_bytes: int) -> Channel:
    """The last stop before Triton."""
    if not job.probe:
        job.context.check()
    channel = replica.channels.take(inline_bytes)
    if channel is None:
        replica.mark_down("the connection was lost")
        raise failures.NotSent("the connection to Triton is down; retry")
    job.context.sent = True
    return channel


def _metadata(job: Job) -> list[tuple[str, str]] | None:
    """None for most requests: any at all costs 7% of a small one."""
    metadata = []
    if job.request.id != job.context.id:
        metadata.append(("x-request-id", job.context.id))
    if job.context.traceparent:
        metadata.append(("traceparent", job.context.traceparent))
    return metadata or None


def _failure(error: Any, replica: Replica, channel: Channel, job: Job) -> GatewayError:
    failure = failures.classify(error.code(), error.details() or "", job.model.name, channel.ready)
    if isinstance(failure, ReplicaLost | failures.Stopping | failures.ModelGone):
        replica.recheck()
    return failure


def _fill(slot: Slot, layout: Layout, request: Request) -> None:
    for tensor in request.inputs:
        if place := layout.inputs.get(tensor.name):
            slot.region.write(slot.offset + place[0], place[1], tensor.chunks)
    # A backend that writes less than it declares must not hand out an earlier caller's bytes.
    for offset, size in layout.outputs.values():
        slot.region.clear(slot.offset + offset, size)


async def _copying(size: int, copy: Callable[[], T]) -> T:
    return copy() if size < _COPY_ON_THE_LOOP else await asyncio.to_thread(copy)
