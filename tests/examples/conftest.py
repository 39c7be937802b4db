import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def url():
    """The gateway, started by the command in the guides."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = os.environ | {"GATEWAY_PORT": str(port), "MAKEFLAGS": "", "ARGS": ""}
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(["make", "run-examples"], cwd=ROOT, env=env) as server:
        try:
            while not is_ready(address):
                assert server.poll() is None, "make run-examples has exited"
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


def is_ready(address):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health/ready"):
        return True
    return False
