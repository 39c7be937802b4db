"""Reads a request's body, and refuses one that is too large or arrives too slowly."""

import asyncio
import functools
import io
import math
from collections.abc import Callable

import numpy as np
from starlette.types import Receive

from gateway.admission.budget import TINY
from gateway.admission.transfers import Transfer, Transfers
from gateway.config.settings import Limits
from gateway.context import RequestContext
from gateway.errors import HungUp, SlowBody, TooLarge
from gateway.frontends.http import compression
from gateway.frontends.http.exchange import HttpExchange
from gateway.runtime.executor import CpuExecutor
from gateway.tensors.tensor import Buffer

_PROGRESS_BYTES = 64 * 1024  # an upload has stalled if less arrives within upload_timeout_ms
_MIN_CHUNK_BYTES = 4096
_MAX_SMALL_BODY = 4096
_DROPPED = (
    "the upload was slow, and other requests needed its memory (limits.max_queued_bytes); "
    "send the body faster, or retry later"
)


def declared_length(exchange: HttpExchange) -> int:
    length = exchange.count_header(b"content-length") or 0
    _check_size(length, exchange.settings.limits)
    return length


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise TooLarge(
            f"the body is larger than {int(limits.max_body_bytes)} bytes (limits.max_body_bytes); "
            "send less in one request, or raise the limit"
        )


async def read_body(
    exchange: HttpExchange,
    context: RequestContext,
    transfers: Transfers,
    executor: CpuExecutor,
    binary: bool,
) -> list[Buffer]:
    """`context.claim` must already cover the declared length.

    `binary` says that the body holds binary tensors, and not only text for a parser.
    """
    claim, limits = context.claim, context.settings.limits
    coding = exchange.header(b"content-encoding")
    coding = coding and compression.request_coding(coding)
    declared, size, size_at_progress = claim.size, 0, 0

    def arrived(count: int) -> None:
        nonlocal size, size_at_progress
        size += count
        if size - size_at_progress >= _PROGRESS_BYTES:
            size_at_progress = size
            context.deadline.expect_upload_within(limits.upload_timeout_ms / 1000)
        if size > declared:
            _check_size(size, limits)
            claim.grow(size)

    exchange.body_begun = True
    context.deadline.expect_upload_within(limits.upload_timeout_ms / 1000)
    if 0 < declared <= TINY:
        chunks = await _read_chunks(exchange, arrived)
    else:
        drop = functools.partial(context.deadline.interrupt, SlowBody(_DROPPED))
        with transfers.watch(Transfer(claim, lambda: size, drop, declared, context.deadline.at)):
            if exchange.can_fill:
                chunks = [await _read_whole(exchange, arrived, binary)]
                exchange.body_read = True
            else:
                chunks = await _read_chunks(exchange, arrived)
    context.deadline.expect_upload_within(math.inf)
    context.progress.enter("decode")
    if coding:
        # Measure first, so that a decompression bomb is refused before it is held in memory.
        work, limit = claim.size * 20, int(limits.max_body_bytes)
        size = await executor.run(work, compression.inflated_size, chunks, coding, limit)
        claim.grow(size)
        return await executor.run(size, lambda: list[Buffer](compression.inflate(chunks, coding)))
    return chunks


async def _read_whole(
    exchange: HttpExchange, arrived: Callable[[int], None], binary: bool
) -> Buffer:
    size = declared_length(exchange)
    if binary:
        space = np.empty(size, np.uint8).data  # needs no zeroing: it is only read once it is full
        await exchange.fill(space, arrived)
        return space
    text = io.BytesIO(bytes(size))  # BytesIO lets us fill a bytes object and return it with no copy
    with text.getbuffer() as space:
        await exchange.fill(space, arrived)
    return text.getvalue()


async def _read_chunks(exchange: HttpExchange, arrived: Callable[[int], None]) -> list[Buffer]:
    chunks: list[Buffer] = []
    while not exchange.body_read:
        message = await exchange.receive()
        if message["type"] == "http.disconnect":
            raise HungUp()
        exchange.body_read = not message.get("more_body")
        chunk = message.get("body", b"")
        arrived(len(chunk))
        # Merge tiny chunks. Otherwise their Python objects would take more memory than their data.
        if chunks and len(chunks[-1]) < _MIN_CHUNK_BYTES:
            chunk = b"".join([chunks.pop(), chunk])
        chunks.append(chunk)
    return chunks


def joined(body: list[Buffer]) -> bytes:
    """The body in one piece. That piece replaces the others in the list, which frees them."""
    body[:] = [data := b"".join(body)]
    return data


async def read_small_body(receive: Receive, limits: Limits) -> bytes:
    """For a route other than inference, whose body holds only options."""
    body, more = b"", True
    try:
        async with asyncio.timeout(limits.upload_timeout_ms / 1000):
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise HungUp()
                body, more = body + message.get("body", b""), message.get("more_body", False)
                if len(body) > _MAX_SMALL_BODY:
                    raise TooLarge(f"this route takes a body of up to {_MAX_SMALL_BODY} bytes")
    except TimeoutError:
        raise SlowBody("the upload stalled (limits.upload_timeout_ms)") from None
    return body
