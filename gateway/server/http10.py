"""Keep-alive for HTTP/1.0 callers that ask for it, as `ab -k` does. uvicorn always closes."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


def keep_alive(cycle: RequestResponseCycle) -> None:
    """Such a caller needs the reply to say that the connection stays open, and to give a length."""
    send = cycle.send

    async def send_and_confirm(message: Any) -> None:
        if message["type"] == "http.response.start":
            headers = message.get("headers", [])
            names = {name for name, _ in headers}
            cycle.keep_alive &= b"content-length" in names and b"connection" not in names
            if cycle.keep_alive:
                message = {**message, "headers": [*headers, (b"connection", b"keep-alive")]}
        await send(message)

    cycle.keep_alive = True
    cycle.send = send_and_confirm  # type: ignore[method-assign]
