"""The parts of a multipart form."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from gateway.errors import InvalidRequest, TooLarge, quoted
from gateway.tensors.files import Upload
from gateway.tensors.offload import require_thread, stop_if_abandoned

_MAX_PART_HEADERS = 16 * 1024
_FEED_BYTES = 64 * 1024


def read_parts(body: bytes, content_type: str, max_parts: int) -> dict[str, Upload]:
    require_thread()
    parts: dict[str, Upload] = {}
    headers, pieces = bytearray(), list[bytes]()

    def on_header_text(data: bytes, start: int, end: int) -> None:
        headers.extend(data[start:end])
        if len(headers) > _MAX_PART_HEADERS:
            raise TooLarge(f"a part's headers are longer than {_MAX_PART_HEADERS} bytes")

    def on_part_end() -> None:
        name, is_file = _disposition(bytes(headers))
        if name in parts:
            raise InvalidRequest(f"two parts are named {quoted(name)}; send one part an input")
        if len(parts) == max_parts:
            raise TooLarge(f"the form has more than {max_parts} parts (limits.max_parts)")
        parts[name] = Upload(b"".join(pieces), is_file)
        headers.clear()
        pieces.clear()

    ended: list[bool] = []
    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1][b"boundary"],
            {
                "on_header_field": on_header_text,
                "on_header_value": on_header_text,
                "on_header_end": lambda: on_header_text(b"\n", 0, 1),
                "on_part_data": lambda data, start, end: pieces.append(data[start:end]),
                "on_part_end": on_part_end,
                "on_end": lambda: ended.append(True),
            },
        )
        for start in range(0, len(body), _FEED_BYTES):
            stop_if_abandoned()
            parser.write(body[start : start + _FEED_BYTES])
    except (KeyError, ValueError, FormParserError):
        ended.clear()
    if not ended:
        raise InvalidRequest(
            "the body is not a whole multipart form with the boundary that Content-Type names; "
            "let the client set that header, as `curl -F NAME=@file` does"
        )
    return parts


def _disposition(headers: bytes) -> tuple[str, bool]:
    for line in headers.splitlines():
        if line.lower().startswith(b"content-disposition"):
            options = parse_options_header(line[len(b"content-disposition") :])[1]
            if b"name" in options:
                return options[b"name"].decode(errors="replace"), b"filename" in options
    raise InvalidRequest("a part of the form has no name; name each after its input")
