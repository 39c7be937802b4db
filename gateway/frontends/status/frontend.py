"""What this front end adds to the application."""

from fastapi import APIRouter

from gateway.frontends.http.frontend import HttpFrontend
from gateway.frontends.status import docs, files, health, page

_router = APIRouter(routes=[*health.router.routes, *docs.router.routes, *files.router.routes])

FRONTEND = HttpFrontend(
    _router,
    paths_without_key=[
        *(f"/health/{check}" for check in ("live", "ready", "deep", "triton")),
        *("/v2/health/live", "/v2/health/ready"),
        *files.ASSETS,
    ],
    pages_without_key={"/": page.page_without_key, "/docs": docs.docs_without_key},
    fallback_routes=page.ROUTES,
    openapi_paths=page.OPENAPI_PATHS,
)
