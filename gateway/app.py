"""The ASGI application: `uvicorn --factory gateway.app:create_app`."""

from fastapi import FastAPI

from gateway.config.live import LiveSettings
from gateway.config.sources import load_settings
from gateway.frontends.application import build_fastapi_app
from gateway.telemetry.logs import configure_logs, log

__all__ = ["create_app"]


def create_app() -> FastAPI:
    """The gateway, configured by the `GATEWAY_*` variables."""
    settings, warnings = load_settings()
    configure_logs(settings.log)
    for warning in warnings:
        log.warning(warning)
    return build_fastapi_app(LiveSettings(settings))
