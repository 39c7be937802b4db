"""How an HTTP front end describes itself to the application."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.routing import BaseRoute

from gateway.frontends.http.exchange import ErrorBody
from gateway.frontends.http.inference import HttpInference


@dataclass(frozen=True)
class ErrorFormat:
    """The body of every error under a path, for an API whose clients expect their own."""

    prefix: str  # ends in a slash
    body: ErrorBody
    schema: str  # a name in `openapi_schemas`


@dataclass(frozen=True)
class HttpFrontend:
    router: APIRouter  # the routes other than inference
    inference: Sequence[type[HttpInference]] = ()
    paths_without_key: Collection[str] = ()
    # FastAPI never sees the inference routes, so their OpenAPI entries are written by hand.
    openapi_paths: Mapping[str, Any] = field(default_factory=dict)
    openapi_schemas: Mapping[str, Any] = field(default_factory=dict)
    errors: ErrorFormat | None = None
    # Tried after all other routes, so that one which a user adds to the app wins.
    fallback_routes: Sequence[BaseRoute] = ()
    # By path: what a GET with no valid key gets in place of the usual 401, if anything.
    pages_without_key: Mapping[str, Callable[[Request], Response | None]] = field(
        default_factory=dict
    )
