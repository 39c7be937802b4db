"""Serves /metrics on a port of its own, which all workers share."""

import contextlib
import threading
from collections.abc import Iterator
from wsgiref.simple_server import WSGIRequestHandler

import prometheus_client as prometheus
from prometheus_client.exposition import ThreadingWSGIServer

from gateway.errors import SetupError
from gateway.runtime.addresses import listen_address
from gateway.telemetry.metrics import Metrics


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def metrics_server(metrics: Metrics, host: str, port: int) -> Iterator[None]:
    class Server(ThreadingWSGIServer):
        allow_reuse_port = True

        def handle_error(self, *_: object) -> None:
            """A scraper that stalls or hangs up is not worth a traceback."""

    try:
        Server.address_family, address = listen_address(host, port)
        server = Server(address, _Handler)
    except OSError as error:
        raise SetupError(f"cannot listen on metrics.port {port}: {error.strerror}") from None
    registry = prometheus.CollectorRegistry()
    registry.register(metrics)
    server.set_app(prometheus.make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
