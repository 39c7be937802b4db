"""What is kept of one request, while it runs.

Tensors are copied as they pass, since a slice would keep its whole body in memory.
"""

from gateway.capture.messages import pack_reply, pack_request
from gateway.capture.recorder import BUFFER_BYTES, NO_BUFFER, TOO_LARGE, Recorder
from gateway.capture.schema import Flag
from gateway.tensors.tensor import Parameters, Reply, Request

_OVERHEAD = 64  # of a message, in memory


class Recording:
    dropped = ""  # the reason, once it is known that it will not be kept
    body_id = ""
    sequence, step = "", 0

    def __init__(self, recorder: Recorder, limit: int, model_key: str, flags: int) -> None:
        self.model_key, self.flags = model_key, flags
        self._recorder, self._limit, self._size = recorder, limit, 0
        # By their first row if it runs in pieces, and otherwise by their number.
        self._requests: dict[int, bytes] = {}
        self._replies: dict[int, bytes] = {}

    def add_request(self, request: Request, parameters: Parameters, at: int = 0) -> None:
        if self._has_room(request.size):
            self._keep(self._requests, at, pack_request(request, parameters))

    def add_reply(self, reply: Reply, at: int | None = None) -> None:
        """One of a stream's, or the model's own reply to a piece."""
        if self._has_room(reply.size):
            self._keep(self._replies, len(self._replies) if at is None else at, pack_reply(reply))

    def add_last_reply(self, reply: Reply) -> None:
        """That of pieces is the gateway's own work, which no replay could be compared with."""
        if not self.flags & Flag.PIECES:
            self.add_reply(reply)
        self.mark_whole()

    def mark_whole(self) -> None:
        self.flags &= ~Flag.CUT

    def take(self) -> tuple[bytes, bytes]:
        """The requests and the replies. It gives back its part of the buffer, and keeps no more."""
        requests, replies = self._requests, self._replies
        self._recorder.held -= self._size
        self._requests, self._replies, self._size = {}, {}, 0
        self._limit = -1  # a piece that is being cancelled may still come by
        if self.flags & Flag.PIECES:
            requests = dict(sorted(requests.items()))
            replies = {} if self.flags & Flag.CUT else dict(sorted(replies.items()))
        return b"".join(requests.values()), b"".join(replies.values())

    def _keep(self, messages: dict[int, bytes], at: int, message: bytes) -> None:
        if self._has_room(size := len(message) + _OVERHEAD):
            messages[at] = message
            self._size += size
            self._recorder.held += size

    def _has_room(self, size: int) -> bool:
        if self.dropped:
            return False
        if self._size + size > self._limit:
            self.dropped = TOO_LARGE
        elif self._recorder.held + size > BUFFER_BYTES:
            self.dropped = NO_BUFFER
        else:
            return True
        self.take()
        return False
