"""What this front end adds to the application."""

from fastapi import APIRouter

from gateway.frontends.http.frontend import HttpFrontend
from gateway.frontends.infer import model_openapi, models, openapi
from gateway.frontends.infer.route import Infer

_router = APIRouter(routes=[*models.router.routes, *model_openapi.router.routes])

FRONTEND = HttpFrontend(
    _router, [Infer], openapi_paths=openapi.PATHS, openapi_schemas=openapi.SCHEMAS
)
