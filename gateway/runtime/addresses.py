"""Turns the `host` setting into an address to listen on."""

import socket
from typing import Any


def listen_address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """`host` may be an IPv6 address in brackets. If a name has several addresses, IPv4 wins."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda info: info[0])
    return family, address[:2]
