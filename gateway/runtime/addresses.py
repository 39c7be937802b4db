"""Turns the `host` setting into an address to listen on."""

import socket
from typing import Any


def listen_address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """An IPv6 address may have brackets. Of a name's addresses, an IPv4 one is preferred."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda info: info[0])
    return family, address[:2]
