"""Errors in OpenAI's shape, with the gateway's own statuses and codes."""

import orjson

from gateway.errors import GatewayError, InvalidRequest

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class BadParameter(InvalidRequest):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthExceeded(BadParameter):
    """Some clients know this error by its code, and others by the words "prompt is too long"."""

    code = "context_length_exceeded"

    def __init__(self, param: str, why: str) -> None:
        super().__init__(param, f"the prompt is too long: {why}; shorten it")


def error_body(error: GatewayError, request_id: str) -> bytes:
    """OpenAI's clients take the request's id from its header."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    fields = {
        "message": _printable(error.message),
        "type": _TYPES.get(error.status, kind),
        "param": _printable(error.param) if isinstance(error, BadParameter) else None,
        "code": error.code,
    }
    return orjson.dumps({"error": fields})


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
