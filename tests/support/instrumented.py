"""A gateway under uvicorn whose settings a test can replace, and that notes what runs where."""

import struct
import sys
import threading

from fastapi import Request

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.config.sources import load_settings
from gateway.frontends.application import build_fastapi_app
from gateway.telemetry.logs import configure_logs
from gateway.tensors import tensor
from gateway.triton.cluster import Cluster
from tests.support.servers import Gateway

_counts = {"bytes_elements_on_the_loop": 0, "replica_walks_in_a_thread": 0}


class Instrumented(Gateway):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.command = [sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:create_app"]
        self.command += ["--port", str(self.port), "--no-access-log", "--timeout-keep-alive=300"]

    def replace_settings(self, headers=None, **changes):
        """The settings become those that it started with, plus `changes`."""
        self.http.post("/test/settings", json=changes, headers=headers).raise_for_status()

    def count(self, name):
        return self.http.get("/test/counts").json()[name]


def _on_the_loop():
    return threading.current_thread() is threading.main_thread()


class _LengthPrefix(struct.Struct):
    def unpack_from(self, *arguments):
        _counts["bytes_elements_on_the_loop"] += _on_the_loop()
        return super().unpack_from(*arguments)


class _Replicas:
    """Stands in for the attribute `Cluster.replicas`."""

    def __get__(self, cluster, _):
        _counts["replica_walks_in_a_thread"] += not _on_the_loop()
        return vars(cluster)["replicas"]

    def __set__(self, cluster, replicas):
        vars(cluster)["replicas"] = replicas


def create_app():
    tensor._LENGTH, Cluster.replicas = _LengthPrefix(tensor._LENGTH.format), _Replicas()
    first, _ = load_settings()
    configure_logs(first.log)
    settings = LiveSettings(first)
    app = build_fastapi_app(settings)

    @app.post("/test/settings")
    async def replace(request: Request):
        settings.current = Settings.model_validate(first.model_dump() | await request.json())

    @app.get("/test/counts")
    async def counts():
        return _counts

    return app
