"""gzip and deflate, for request bodies and for replies."""

import functools
import re
import zlib
from collections.abc import Iterator, Sequence

from gateway.errors import InvalidRequest, TooLarge, quoted
from gateway.tensors.offload import require_thread
from gateway.tensors.tensor import Buffer, cut

_WBITS = {"gzip": 31, "deflate": 15}
_EITHER_HEADER = 47
_STEP = 1024 * 1024
_SLICE = 256 * 1024
_WEIGHT = re.compile(r";\s*q\s*=\s*(\d+\.?\d*|\.\d+)")
# zlib is slower than a fast network, except on data that shrinks a lot. Most HTTP libraries list
# several codings unasked. A client that names only one has usually been told to, for a slow link.
_PAYS_UNASKED, _PAYS_IF_ASKED = 1 / 3, 0.7  # the compressed size, as a share of the whole
_TOO_SMALL_TO_PAY, _TOO_SMALL_TO_SAMPLE = 2048, 16 * 1024
_SAMPLES, _SAMPLE_BYTES = 4, 768


def request_coding(content_encoding: str) -> str:
    coding = content_encoding.lower().removeprefix("x-")
    if coding in ("", "identity"):
        return ""
    if coding not in _WBITS:
        raise InvalidRequest(
            f"Content-Encoding {quoted(content_encoding)} is not supported; use gzip or deflate"
        )
    return coding


@functools.lru_cache(32)  # a client sends the same header with every request
def reply_coding(accept_encoding: str) -> str:
    """The first of the offers with the highest weight. Empty for no compression."""
    best, most = "", 0.0
    for offer in accept_encoding.lower().split(","):
        coding = offer.partition(";")[0].strip()
        weight = float(stated[1]) if (stated := _WEIGHT.search(offer)) else 1.0
        if weight > most and (coding in _WBITS or coding == "identity"):
            best, most = coding, weight
    return best if best in _WBITS else ""


def inflate(chunks: Sequence[Buffer], coding: str) -> Iterator[bytes]:
    require_thread()  # zlib releases the GIL, so a thread leaves the event loop free
    stream = zlib.decompressobj(_EITHER_HEADER)
    try:
        for chunk in _slices(chunks):
            while not stream.unused_data and (piece := stream.decompress(chunk, _STEP)):
                yield piece
                chunk = stream.unconsumed_tail
        if stream.eof and not stream.unused_data:
            return
    except zlib.error:
        pass
    raise InvalidRequest(
        f"Content-Encoding says {coding}, but the body is not one whole {coding} stream; "
        "send it with --data-binary, or leave the header out"
    )


def _slices(chunks: Sequence[Buffer]) -> Iterator[Buffer]:
    """Keeps zlib's input short, because each step copies the input that it has not yet consumed."""
    for chunk in chunks:
        for start in range(0, len(chunk), _SLICE):
            yield memoryview(chunk)[start : start + _SLICE]


def inflated_size(chunks: Sequence[Buffer], coding: str, limit: int) -> int:
    size = 0
    for piece in inflate(chunks, coding):
        if (size := size + len(piece)) > limit:
            raise TooLarge(
                f"decompressed, the body is larger than {limit} bytes (limits.max_body_bytes); "
                "send less in one request, or raise the limit"
            )
    return size


def pays(chunks: Sequence[Buffer], size: int, accept_encoding: str) -> bool:
    """Whether a reply is worth compressing, judged by a few pieces spread over it."""
    asked = "," not in accept_encoding
    if size < (_TOO_SMALL_TO_SAMPLE if asked else _TOO_SMALL_TO_PAY):
        return asked
    count = _SAMPLES if size >= _TOO_SMALL_TO_SAMPLE else 1
    starts = [size * (2 * index + 1) // (2 * count) for index in range(count)]
    sample = b"".join([part for at in starts for part in cut(chunks, at, at + _SAMPLE_BYTES)])
    share = len(zlib.compress(sample, 1)) / len(sample)
    return share <= (_PAYS_IF_ASKED if asked else _PAYS_UNASKED)


def deflate(chunks: Sequence[Buffer], coding: str) -> list[Buffer]:
    require_thread()
    stream = zlib.compressobj(level=1, wbits=_WBITS[coding])
    return [*map(stream.compress, chunks), stream.flush()]
