"""Hands the headers in `forward_headers` to the model, as parameters of the request."""

import dataclasses
import re

from gateway.context import RequestContext
from gateway.errors import InvalidRequest, quoted
from gateway.pipeline.downstream import Downstream
from gateway.tensors.model import Model
from gateway.tensors.tensor import Request


def forward_headers(
    context: RequestContext, downstream: Downstream, model: Model, request: Request
) -> Request:
    names = context.settings.forward_headers
    for key in request.parameters:
        if key.strip().lower() in names:
            raise InvalidRequest(
                f"parameter {quoted(key)} may only come from the header of that name "
                "(forward_headers); take it out of the body"
            )
    if not context.settings.for_model(model.name).forward_headers:
        return request
    parameters = dict(request.parameters)
    for name in names:
        values = [value.strip() for value in downstream.header_values(name)]
        if values and not _holds_our_key(context, name, values):
            if model.cached:
                raise _cached(model, name)
            try:
                parameters[name] = b", ".join(values).decode()
            except UnicodeDecodeError:
                raise InvalidRequest(f"header {name} is not UTF-8; encode it so") from None
    return dataclasses.replace(request, parameters=parameters)


def _cached(model: Model, header: str) -> InvalidRequest:
    return InvalidRequest(
        f'header {header} cannot go to model "{model.name}" (forward_headers): Triton\'s response '
        "cache ignores it, and would give this answer to other callers; switch that cache off, or "
        f"set models.{model.name}.forward_headers: false if the model reads no header"
    )


def _holds_our_key(context: RequestContext, name: str, values: list[bytes]) -> bool:
    """Some clients repeat their key in a second header, such as X-Api-Key."""
    if not context.settings.needs_keys:
        return False
    key = context.caller.authorization.strip().partition(b" ")[2].strip()
    return name == "authorization" or any(
        re.search(rb"(?<![\w-])%b(?![\w-])" % re.escape(key), value)
        for value in values
        if key in value  # a pattern for each token would take a millisecond
    )
