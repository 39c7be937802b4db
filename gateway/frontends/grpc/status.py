"""How an error travels: as a call's status and trailing metadata, or as a message on a stream."""

from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from gateway.errors import GatewayError, ModelError
from gateway.frontends.grpc.codec import FINAL

# Percent-encoding can triple a message, and clients refuse trailers of over 8 KiB.
_MAX_MESSAGE_BYTES = 2000


def status_name(error: GatewayError) -> str:
    return (isinstance(error, ModelError) and error.model_status) or error.grpc_status


async def abort(rpc: Any, error: GatewayError, request_id: str) -> None:
    """Always raises, as gRPC requires of a handler that has sent an error."""
    message = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    metadata = _details(error, request_id)
    if "retry-after" in metadata:  # for a channel's own retry policy
        metadata["grpc-retry-pushback-ms"] = f"{metadata['retry-after']}000"
    await rpc.abort(grpc.StatusCode[status_name(error)], message, tuple(metadata.items()))


def stream_error(error: GatewayError, request_id: str, callers_id: str) -> bytes:
    """Ends one request. The stream goes on, so the details are parameters of the response."""
    message = service_pb2.ModelStreamInferResponse(error_message=error.message or error.code)
    response = message.infer_response
    response.id = callers_id
    response.parameters[FINAL].bool_param = True
    for key, value in {**_details(error, request_id), "status": status_name(error)}.items():
        response.parameters[key].string_param = value
    return bytes(message.SerializeToString())


def _details(error: GatewayError, request_id: str) -> dict[str, str]:
    details = {"code": error.code, "x-request-id": request_id}
    if seconds := error.retry_after_seconds:
        details["retry-after"] = str(seconds)
    return details
