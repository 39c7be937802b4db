"""Reads a request's body, within the limits on its size and its pace."""

import math
from time import monotonic

from gateway.admission.budget import Claim
from gateway.admission.workshop import Workshop
from gateway.api.exchange import Exchange
from gateway.call import Call
from gateway.errors import HungUp, TooLarge
from gateway.protocol import compression
from gateway.settings import Limits

_PROGRESS_BYTES = 64 * 1024  # less than this in upload_timeout_ms is a stall, too
_CRUMB_BYTES = 4096


def declared_length(exchange: Exchange, limits: Limits) -> int:
    length = exchange.count_header(b"content-length") or 0
    _check_size(length, limits)
    return length


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise TooLarge(
            f"the body is larger than {int(limits.max_body_bytes)} bytes (limits.max_body_bytes); "
            "send less in one request, or raise the limit"
        )


async def read_body(
    exchange: Exchange, call: Call, claim: Claim, limits: Limits, workshop: Workshop
) -> list[bytes]:
    """`claim` covers the declared length."""
    coding = exchange.header(b"content-encoding")
    coding = coding and compression.request_coding(coding)
    chunks: list[bytes] = []
    size = size_at_progress = 0

    def arrived(count: int) -> None:
        nonlocal size, size_at_progress
        size += count
        if size - size_at_progress >= _PROGRESS_BYTES:
            size_at_progress, call.stalls_at = size, monotonic() + limits.upload_timeout_ms / 1000

    exchange.body_begun = True
    if exchange.shortcut and exchange.shortcut.uploading:
        whole = await exchange.shortcut.read(claim.size, arrived)
        if whole is None:
            raise HungUp()
        chunks, size, exchange.body_read = [whole], len(whole), True
    while not exchange.body_read:
        message = await exchange.receive()
        if message["type"] == "http.disconnect":
            raise HungUp()
        exchange.body_read = not message.get("more_body")
        chunk = message.get("body", b"")
        if chunks and len(chunks[-1]) < _CRUMB_BYTES:  # or a list of crumbs outgrows its bytes
            chunks[-1] += chunk
        else:
            chunks.append(chunk)
        arrived(len(chunk))
        if size > claim.size:
            _check_size(size, limits)
            claim.grow(size)
    call.stalls_at = math.inf
    call.enter("decode")
    if coding:
        # Measured first, so that a bomb is refused without ever being held.
        limit = int(limits.max_body_bytes)
        size = await workshop.run(size * 20, compression.inflated_size, chunks, coding, limit)
        claim.grow(max(size, claim.size))
        return await workshop.run(size, lambda: list(compression.inflate(chunks, coding)))
    return chunks
