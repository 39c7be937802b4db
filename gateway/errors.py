"""The gateway's errors, each with its HTTP status, gRPC status and code, and message helpers."""

import difflib
import json
import math
from collections.abc import Iterable

# In the message of an error whose text is withheld. The command `batch` knows it by these words.
SHARED_BATCH = "failed a batch that may have held other callers' requests"


class SetupError(Exception):
    """A fault in the settings or the machine, shown to the operator without a traceback."""


class GatewayError(Exception):
    """A failed request. `message` is for the caller; `detail` is for the log alone."""

    status, grpc_status, code = 500, "INTERNAL", "internal"
    shared = False  # it failed a batch of Triton's, and another request may have been the cause

    def __init__(self, message: str, *, detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.retry_after = 1.0
        self.more: dict[str, object] = {}  # further fields of its body

    def __reduce__(self) -> tuple[object, ...]:
        """For a copy or a pickle. The usual way calls `__init__`, whose arguments vary."""
        return Exception.__new__, (type(self), self.message), self.__dict__

    @property
    def retry_after_seconds(self) -> int | None:
        """For the Retry-After header. None if the status has none."""
        return max(math.ceil(self.retry_after), 1) if self.status in (429, 503) else None

    def body(self, request_id: str) -> bytes:
        fields = {"error": self.message, "code": self.code, "request_id": request_id}
        return json.dumps(fields | self.more).encode()


class Bug(GatewayError):
    def __init__(self, cause: Exception) -> None:
        super().__init__("the gateway has a bug; please report it, with the request id")
        self.__cause__ = cause


class InvalidRequest(GatewayError):
    status, grpc_status, code = 400, "INVALID_ARGUMENT", "invalid_request"


class Unauthorized(GatewayError):
    status, grpc_status, code = 401, "UNAUTHENTICATED", "unauthorized"


class Forbidden(GatewayError):
    status, grpc_status, code = 403, "PERMISSION_DENIED", "forbidden"


class NotFound(GatewayError):
    status, grpc_status, code = 404, "NOT_FOUND", "not_found"


class WrongMethod(InvalidRequest):
    status, grpc_status = 405, "UNIMPLEMENTED"


class SlowBody(GatewayError):
    status, grpc_status, code = 408, "DEADLINE_EXCEEDED", "slow_body"


class TooLarge(GatewayError):
    status, grpc_status, code = 413, "RESOURCE_EXHAUSTED", "too_large"


class Overloaded(GatewayError):
    status, grpc_status, code = 429, "RESOURCE_EXHAUSTED", "overloaded"

    def __init__(self, message: str, *, reason: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after


class RateLimited(GatewayError):
    status, grpc_status, code = 429, "RESOURCE_EXHAUSTED", "rate_limited"

    def __init__(self, message: str, *, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class HungUp(GatewayError):
    """The caller disconnected. This error is never sent; it exists for the metrics and the log."""

    status, grpc_status, code = 499, "CANCELLED", "cancelled"

    def __init__(self) -> None:
        super().__init__("the caller hung up")


class ModelError(GatewayError):
    status, grpc_status, code = 502, "INTERNAL", "model_error"
    model_status = ""  # the name of the gRPC status, if the model chose one


class ReplicaLost(GatewayError):
    status, grpc_status, code = 502, "UNAVAILABLE", "replica_lost"


class Unavailable(GatewayError):
    status, grpc_status, code = 503, "UNAVAILABLE", "unavailable"


class DeadlineExceeded(GatewayError):
    status, grpc_status, code = 504, "DEADLINE_EXCEEDED", "deadline_exceeded"


def quoted(text: str, limit: int = 80) -> str:
    """Truncates and escapes text from a user, so that it is safe to put in a message."""
    short = text if len(text) <= limit else text[:limit] + "..."
    return json.dumps(short.encode(errors="replace").decode(), ensure_ascii=False)


def nearest(name: str, choices: Iterable[str]) -> str:
    """A hint for an unknown name: the closest of `choices`, or else a list of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(name[:100].strip().casefold(), by_folded, n=1)
    if close:
        return f"did you mean {quoted(by_folded[close[0]])}?"
    names = sorted(by_folded.values())
    listed = ", ".join(map(quoted, names[:12])) + (", ..." if len(names) > 12 else "")
    return f"the choices are {listed}" if names else "there are none"
