"""The ASGI application: `uvicorn --factory gateway.app:create_app`."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.config.sources import SettingsSource
from gateway.errors import SetupError
from gateway.frontends.application import build_fastapi_app
from gateway.runtime.link import AWAY_AFTER, Link
from gateway.runtime.rendezvous import connect, name_shared_by_workers
from gateway.runtime.setup import Setup, first_board, settings_on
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
    setup = Setup(source if source.can_change() else None)
    return build_fastapi_app(
        LiveSettings(first), lambda: Link(name_shared_by_workers(), first_board(setup, first))
    )


def _load(source: SettingsSource) -> tuple[Settings, list[str]]:
    try:
        settings, warnings = source.load()
        check_extras(settings)
    except SetupError:
        # gunicorn stops the whole server if one worker cannot start, so take the others' settings.
        with ThreadPoolExecutor(1) as thread:  # uvicorn calls this inside its event loop
            if in_use := thread.submit(asyncio.run, _settings_of_other_workers()).result():
                return in_use, []
        raise
    return settings, warnings


async def _settings_of_other_workers() -> Settings | None:
    if not (connection := connect(name := name_shared_by_workers())):
        return None
    with connection:
        link = Link(name)
        try:
            await asyncio.wait_for(link.join(), AWAY_AFTER)
        except TimeoutError:
            return None
        finally:
            await link.close()
    os.close(link.table)
    return settings_on(link.board)
