"""Hands the headers in `forward_headers` to the model, as parameters of the request."""

import re

from gateway.context import RequestContext
from gateway.errors import InvalidRequest, quoted
from gateway.pipeline.downstream import Downstream
from gateway.tensors.tensor import Request


def forward_headers(context: RequestContext, downstream: Downstream, request: Request) -> None:
    names = context.settings.forward_headers
    for key in request.parameters:
        if key.strip().lower() in names:
            raise InvalidRequest(
                f"parameter {quoted(key)} may only come from the header of that name "
                "(forward_headers); take it out of the body"
            )
    for name in names:
        values = [value.strip() for value in downstream.header_values(name)]
        if values and not _holds_our_key(context, name, values):
            try:
                request.parameters[name] = b", ".join(values).decode()
            except UnicodeDecodeError:
                raise InvalidRequest(f"header {name} is not UTF-8; encode it so") from None


def _holds_our_key(context: RequestContext, name: str, values: list[bytes]) -> bool:
    """Some clients repeat their key in a second header, such as X-Api-Key."""
    if not context.settings.needs_keys:
        return False
    key = context.authorization.strip().partition(b" ")[2].strip()
    word = re.compile(rb"(?<![\w-])%b(?![\w-])" % re.escape(key))
    return name == "authorization" or any(map(word.search, values))
