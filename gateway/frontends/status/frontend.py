"""What this front end adds to the application."""

from gateway.frontends.http.frontend import HttpFrontend
from gateway.frontends.status import health

FRONTEND = HttpFrontend(
    health.router,
    paths_without_key=[
        *(f"/health/{check}" for check in ("live", "ready", "deep", "triton")),
        *("/v2/health/live", "/v2/health/ready", "/metrics"),
    ],
)
