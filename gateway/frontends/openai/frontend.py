"""What this front end adds to the application."""

from gateway.frontends.http.frontend import ErrorFormat, HttpFrontend
from gateway.frontends.openai import models, openapi
from gateway.frontends.openai.errors import error_body
from gateway.frontends.openai.routes import Chat, Completions, Embeddings, Rerank

ERRORS = ErrorFormat("/v1/", error_body, "OpenAIError")

FRONTEND = HttpFrontend(
    models.router,
    [Embeddings, Chat, Completions, Rerank],
    openapi_paths=openapi.PATHS,
    openapi_schemas=openapi.SCHEMAS,
    errors=ERRORS,
)
