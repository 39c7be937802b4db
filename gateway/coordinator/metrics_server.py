"""Serves /metrics on a port of its own."""

import asyncio
import gzip
import threading
from collections.abc import Callable, Coroutine
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.exposition import gzip_accepted

from gateway.errors import SetupError
from gateway.runtime.addresses import listen_address


def serve_metrics(scrape: Callable[[], Coroutine[None, None, bytes]], host: str, port: int) -> None:
    """In threads, until the process ends."""
    loop = asyncio.get_running_loop()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            text = asyncio.run_coroutine_threadsafe(scrape(), loop).result()
            self.send_response(200)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            if gzip_accepted(self.headers.get("Accept-Encoding", "")):
                text = gzip.compress(text, compresslevel=1)
                self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        allow_reuse_port = True  # gunicorn starts new workers before the old ones have stopped

        def handle_error(self, *_: object) -> None:
            """A scraper that stalls or hangs up is not worth a traceback."""

    try:
        Server.address_family, address = listen_address(host, port)
        server = Server(address, Handler)
    except OSError as error:
        raise SetupError(f"cannot listen on metrics.port {port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=[3600], daemon=True).start()
