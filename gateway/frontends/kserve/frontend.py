"""What this front end adds to the application."""

from gateway.frontends.http.frontend import HttpFrontend
from gateway.frontends.kserve import metadata, openapi
from gateway.frontends.kserve.routes import Generate, GenerateStream, V2Infer

FRONTEND = HttpFrontend(
    metadata.router,
    [V2Infer, Generate, GenerateStream],
    openapi_paths=openapi.PATHS,
    openapi_schemas=openapi.SCHEMAS,
)
