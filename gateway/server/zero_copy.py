"""The ASGI extension of `serve`: quicker ways to read a body, see a hang-up and reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from gateway.errors import HungUp
from gateway.frontends.http.exchange import Headers
from gateway.tensors.tensor import Buffer


@dataclass(slots=True)
class LongBody:
    """The rest of a long body of known length, which need not pass through the HTTP parser."""

    cycle: RequestResponseCycle
    left: int
    space: memoryview | None = None  # where it is to land, once its request has asked for it
    on_progress: Callable[[int], None] = lambda _: None


class UvicornZeroCopy:
    """For one connection. It keeps `cycle`, uvicorn's record of the running request, true."""

    cycle: RequestResponseCycle
    upload: LongBody | None = None
    on_hang_up: Callable[[], None] | None = None

    def stands_for(self, send: object) -> bool:
        return send == self.cycle.send

    @property
    def uploading(self) -> bool:
        return self.upload is not None and self.upload.cycle is self.cycle

    async def fill(self, space: memoryview, on_progress: Callable[[int], None]) -> None:
        cycle, upload = self.cycle, self.upload
        assert upload
        cycle.message_event.set()  # so that this gives what has come so far, without waiting
        first = await cycle.receive()
        if first["type"] == "http.request":
            space[: -upload.left] = first["body"]
            upload.space, upload.on_progress = space[-upload.left :], on_progress
            try:
                await cycle.message_event.wait()
            finally:
                upload.space = None
        if upload.left:
            raise HungUp()

    def watch(self, on_hang_up: Callable[[], None] | None) -> None:
        self.on_hang_up = on_hang_up
        if on_hang_up and self.cycle.disconnected:
            on_hang_up()

    async def reply(self, status: int, headers: Headers, chunks: Sequence[Buffer]) -> None:
        cycle, flow = self.cycle, self.cycle.flow
        if flow.write_paused:
            await flow.drain()
        if cycle.disconnected:
            return
        cycle.response_started = True
        if not cycle.keep_alive:
            headers.append((b"connection", b"close"))
        lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
        cycle.transport.writelines([STATUS_LINE[status] + lines + b"\r\n\r\n", *chunks])
        if flow.write_paused:
            await flow.drain()
        cycle.response_complete = True
        if not cycle.keep_alive:
            cycle.transport.close()
        cycle.on_response()
