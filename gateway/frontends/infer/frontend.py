"""What this front end adds to the application."""

from gateway.frontends.http.frontend import HttpFrontend
from gateway.frontends.infer import models, openapi
from gateway.frontends.infer.route import Infer

FRONTEND = HttpFrontend(
    models.router, [Infer], openapi_paths=openapi.PATHS, openapi_schemas=openapi.SCHEMAS
)
