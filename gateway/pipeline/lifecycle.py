"""The life of one request: decode, admit, pick a replica, send, encode.

It comes here from api/front.py and api/infer.py, and goes on to dispatch/dispatcher.py,
dispatch/flights.py and triton/transport.py.
"""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from time import monotonic

from gateway.admission.budget import ByteClaim
from gateway.admission.controller import AdmissionController
from gateway.admission.cpu import CpuLoad
from gateway.admission.priority_queue import QueueEntry
from gateway.config.settings import Settings
from gateway.context import RequestContext
from gateway.errors import ModelError, TooLarge
from gateway.pipeline.codec import Codec, Encoded
from gateway.routing.router import Router
from gateway.routing.stream import StreamAttempt
from gateway.tensors import batches
from gateway.tensors.model import Model
from gateway.tensors.tensor import Reply
from gateway.triton.cluster import Cluster
from gateway.triton.transport import Job


class Inference:
    def __init__(
        self,
        settings: Settings,
        cluster: Cluster,
        admission: AdmissionController,
        router: Router,
        cpu: CpuLoad,
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._admission = admission
        self._router = router
        self._cpu = cpu
        self._encode_work: dict[str, int] = {}  # of each model's last JSON reply

    async def answer(
        self, context: RequestContext, model: Model, codec: Codec, claim: ByteClaim
    ) -> Encoded:
        job = await self._decode(context, model, codec, claim)
        if 0 < model.max_batch < job.request.rows:
            reply = await self._send_in_pieces(job, claim)
        else:
            reply = await self._send(job)
        return await self._encode(job, codec, reply, claim)

    async def stream(
        self, context: RequestContext, model: Model, codec: Codec, claim: ByteClaim
    ) -> AsyncGenerator[Encoded, None]:
        """The deadline bounds the wait for each response, not the whole."""
        if not model.decoupled:
            yield await self.answer(context, model, codec, claim)
            return
        attempt = await self._router.send(await self._decode(context, model, codec, claim))
        assert isinstance(attempt, StreamAttempt)
        try:
            reply = attempt.first.result()
            while reply:
                context.suspend()
                yield await self._cpu.encoding.run(codec.encode_work(reply), codec.encode, reply)
                context.renew()
                reply = await attempt.next()
        finally:
            attempt.abandon()

    async def find(self, context: RequestContext, name: str, version: str) -> Model:
        model = self._cluster.known(name, version) or await self._cluster.find(name, version)
        context.model = name
        if timeout_ms := self._settings.for_model(name).timeout_ms:
            context.default_timeout(timeout_ms / 1000)
        return model

    def screen(
        self, context: RequestContext, model: Model, decode_work: int, encode_work: int = 0
    ) -> None:
        """Refuses what admission would, before the cost of reading or decoding it is paid."""
        if not model.sequence_slots:  # it may be a later step, which is not to be refused
            self._cpu.screen(context.deadline - monotonic(), decode_work, encode_work)
            if (gate := self._admission.by_model.get(model.name)) and gate.queue:
                entry = QueueEntry(context.deadline, context.priority)
                self._admission.serving(model.name, entry).screen(entry)

    async def _decode(
        self, context: RequestContext, model: Model, codec: Codec, claim: ByteClaim
    ) -> Job:
        encode_work = 0 if codec.binary_reply else self._encode_work.get(model.name, 0)
        self.screen(context, model, codec.decode_work, encode_work)
        request = await self._cpu.decoding.run(codec.decode_work, codec.decode, model, context.id)
        if model.decoupled or model.sequence_slots:
            kind = "streams" if model.decoupled else "keeps state"
            model.check_batch(request.rows, f"it {kind}, so its batches cannot be split")
        claim.grow(max(claim.size, request.size))
        return Job(context, model, codec.version, request)

    async def _send(self, job: Job, committed: bool = False) -> Reply:
        attempt = await self._router.send(job, committed)
        try:
            reply = attempt.first.result()
            if reply and not (isinstance(attempt, StreamAttempt) and await attempt.next()):
                return reply
        finally:
            attempt.abandon()
        raise ModelError(
            "generate expects model to produce exactly 1 response; use generate_stream for a "
            "model that gives more or fewer"
        )

    async def _send_in_pieces(self, whole: Job, claim: ByteClaim) -> Reply:
        """A few pieces at a time, each at the back of the queue, so that others get their turn."""
        pieces = enumerate(batches.split(whole.request, whole.model))
        replies: dict[int, Reply] = {}
        limit = int(self._settings.limits.max_collected_bytes)

        async def send_some() -> None:
            for index, piece in pieces:
                job = dataclasses.replace(whole, request=piece)
                reply = replies[index] = await self._send(job, committed=index > 0)
                claim.settle(claim.size + reply.size)
                if (expected := reply.size * whole.request.rows // piece.rows) > limit:
                    raise TooLarge(
                        f"the outputs of this batch would take about {expected} bytes, and the "
                        f"limit is {limit} (limits.max_collected_bytes); send fewer items"
                    )

        at_once = 2 * whole.model.instances * max(len(self._cluster.holders(whole.model.name)), 1)
        senders = [asyncio.create_task(send_some()) for _ in range(at_once)]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()
        return batches.join([replies[i] for i in sorted(replies)], whole.model, whole.request.rows)

    async def _encode(self, job: Job, codec: Codec, reply: Reply, claim: ByteClaim) -> Encoded:
        job.context.enter("encode")
        claim.settle(max(claim.size, job.request.size + reply.size))
        work = codec.encode_work(reply)
        if not codec.binary_reply:
            self._encode_work[job.model.name] = work
        return await self._cpu.encoding.run(work, codec.encode, reply)
