"""What is kept of one request, while it runs.

Whatever outlasts its own use is copied, since a slice would keep its whole body in memory.
"""

from gateway.capture.messages import NO_PARTS, Parts, reply_parts, request_parts
from gateway.capture.recorder import BUFFER_BYTES, NO_BUFFER, TOO_LARGE, Recorder
from gateway.capture.schema import Flag
from gateway.tensors.tensor import Parameters, Reply, Request

_OVERHEAD = 64  # of a message, in memory


class Recording:
    """A request and a lone reply are in memory to the end anyway, and are copied only then.

    Pieces and a stream's responses are copied as they pass, and count against the buffer.
    """

    dropped = ""  # the reason, once it is known that it will not be kept
    body_id = ""
    sequence, step, model_key = "", 0, ""
    _held = 0

    def __init__(
        self,
        recorder: Recorder,
        limit: int,
        flags: int,
        request: Request | None,
        parameters: Parameters,
    ) -> None:
        self.flags, self._recorder, self._limit = flags, recorder, limit
        self._request, self._parameters = request, parameters
        self.reply: Reply | None = None  # of a request that does not stream
        if flags & (Flag.PIECES | Flag.STREAM):
            # By their first row, or in a stream by their number.
            self._pieces: dict[int, bytes] = {}
            self._replies: dict[int, bytes] = {}

    def add_piece(self, first_row: int, request: Request) -> None:
        self._keep(self._pieces, first_row, request_parts(request, self._parameters))

    def add_reply(self, reply: Reply, first_row: int | None = None) -> None:
        """One of a stream's, or the model's own reply to a piece."""
        at = len(self._replies) if first_row is None else first_row
        self._keep(self._replies, at, reply_parts(reply))

    def end_stream(self) -> None:
        self.flags &= ~Flag.CUT

    def take(self) -> tuple[bytes, bytes]:
        """The requests and the replies, unless it is dropped. It then holds nothing more."""
        request, reply, self._request, self.reply = self._request, self.reply, None, None
        size, asked = request_parts(request, self._parameters) if request else NO_PARTS
        more, answered = reply_parts(reply) if reply else NO_PARTS
        if self.flags & (Flag.PIECES | Flag.STREAM):
            if reply:
                self.end_stream()
            if self.flags & Flag.PIECES:  # their joined reply is the gateway's own work
                asked, answered, more = [*_in_order(self._pieces)] or asked, [], 0
            if self.flags & Flag.STREAM or reply:
                answered = [*_in_order(self._replies), *answered]
            size += self._held
            self._release()
        if not self._has_room(size + more):
            return b"", b""
        return b"".join(asked), b"".join(answered)

    def _keep(self, messages: dict[int, bytes], at: int, message: Parts) -> None:
        size = message[0] + _OVERHEAD
        if self._request and self._has_room(size):  # a cancelled piece may come after the end
            messages[at] = b"".join(message[1])
            self._held += size
            self._recorder.held += size
        else:
            self._release()

    def _has_room(self, size: int) -> bool:
        if self.dropped:
            return False
        if self._held + size > self._limit:
            self.dropped = TOO_LARGE
        elif self._recorder.held + size > BUFFER_BYTES:
            self.dropped = NO_BUFFER
        return not self.dropped

    def _release(self) -> None:
        self._recorder.held -= self._held
        self._pieces, self._replies, self._held = {}, {}, 0


def _in_order(messages: dict[int, bytes]) -> list[bytes]:
    return [messages[at] for at in sorted(messages)]
