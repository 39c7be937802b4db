"""Gives the errors of FastAPI's routes the same body as all others."""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from gateway.errors import Bug, GatewayError, InvalidRequest, NotFound, WrongMethod, quoted
from gateway.frontends.http.headers import error_headers

HANDLED = (GatewayError, HTTPException, RequestValidationError, Exception)


async def handle_error(request: Request, found: Exception) -> Response:
    status, headers = getattr(found, "status_code", 0), getattr(found, "headers", None) or {}
    if isinstance(found, GatewayError):
        error, headers = found, {k.decode(): v.decode() for k, v in error_headers(found)}
    elif status == 404:
        error = NotFound(f"there is no route {quoted(request.scope['path'])}; /docs lists them")
    elif status == 405:
        error = WrongMethod(f"this route takes {headers.get('Allow')}, not {request.method}")
    elif isinstance(found, HTTPException | RequestValidationError):
        error = InvalidRequest("the request is malformed; see /docs")
    else:
        error = Bug(found)  # the server logs it
    body = request.state.exchange.error_body(error)
    return Response(body, error.status, headers, "application/json")
