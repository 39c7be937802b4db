"""The ASGI extension of `serve`: it reads long bodies, reports hang-ups and joins writes."""

from collections.abc import Callable
from dataclasses import dataclass

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from gateway.errors import HungUp
from gateway.server.cork import CorkedTransport


@dataclass(slots=True)
class LongBody:
    """The rest of a long body of known length, which need not pass through the HTTP parser."""

    cycle: RequestResponseCycle
    left: int
    space: memoryview | None = None  # where it goes, once the request has called `fill`
    on_progress: Callable[[int], None] = lambda _: None


class UvicornZeroCopy:
    """One for each connection. `cycle` is uvicorn's record of the request that is running."""

    cycle: RequestResponseCycle
    writes: CorkedTransport
    upload: LongBody | None = None
    on_hang_up: Callable[[], None] | None = None

    @property
    def uploading(self) -> bool:
        return self.upload is not None and self.upload.cycle is self.cycle

    async def fill(self, space: memoryview, on_progress: Callable[[int], None]) -> None:
        cycle, upload = self.cycle, self.upload
        assert upload
        cycle.message_event.set()  # makes `receive` return what has come so far, at once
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
