"""Chooses the demo's gRPC port, where the user has named none."""

import contextlib
import socket

from gateway.config.settings import Settings
from gateway.runtime.addresses import listen_address

_USUAL = {8080: 8081}  # by HTTP port
# Far from 8080, because the next demo may be about to get `--port 8082`.
_SPARE = range(18081, 18181)


class DemoGrpcPort:
    """An adjustment of the settings. It gives the same port after a reload."""

    def __init__(self) -> None:
        self._port: int | None = None
        self._claim: socket.socket | None = None

    def __getstate__(self) -> dict[str, object]:
        """The coordinator gets the port, and the claim stays here."""
        return {"_port": self._port, "_claim": None}

    def __call__(self, settings: Settings) -> Settings:
        if settings.grpc_port:
            return settings
        if not self._port:
            choices = (_USUAL.get(settings.port), *_SPARE)
            ours = (settings.port, settings.metrics.port)
            free = (p for p in choices if p and p not in ours and self._take(settings.host, p))
            self._port = next(free, None)
        return settings.model_copy(update={"grpc_port": self._port})

    def _take(self, host: str, port: int) -> bool:
        """The workers listen seconds later, and would share the port with another demo's.

        So the UDP port of the same number serves as a lock between demos.
        """
        with contextlib.suppress(OSError, UnicodeError), contextlib.ExitStack() as stack:
            family, address = listen_address(host, port)
            claim = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            claim.bind(address)
            socket.create_server(address, family=family).close()
            self._claim = claim
            stack.pop_all()
            return True
        return False

    def close(self) -> None:
        if self._claim:
            self._claim.close()
