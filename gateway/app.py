"""The ASGI application: `uvicorn --factory gateway.app:create_app`."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.errors import SetupError
from gateway.frontends.application import build_fastapi_app
from gateway.runtime.published_settings import PublishedSettings
from gateway.runtime.state_dir import SharedStateDir
from gateway.server.config_follower import ConfigFollower
from gateway.server.preflight import check_extras
from gateway.telemetry.logs import configure_logs, log

__all__ = ["create_app"]


def create_app() -> FastAPI:
    """The gateway, configured by the `GATEWAY_*` variables."""
    source = SettingsSource()
    first, warnings = _load(source)
    configure_logs(first.log)
    for warning in warnings:
        log.warning(warning)
    settings = LiveSettings(first)
    app = build_fastapi_app(settings)
    start_worker = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        async with start_worker(app) as state:
            with ConfigFollower(source, settings.current, None):
                yield state

    app.router.lifespan_context = lifespan
    return app


def _load(source: SettingsSource) -> tuple[Settings, list[str]]:
    try:
        settings, warnings = source.load()
        check_extras(settings)
    except SetupError:
        # gunicorn stops the whole server if one worker cannot start, so take the others' settings.
        with contextlib.closing(SharedStateDir()) as state_dir:
            if in_use := PublishedSettings(state_dir).read():
                return in_use, []
        raise
    return settings, warnings
