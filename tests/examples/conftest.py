import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

os.environ |= {"HAYSTACK_TELEMETRY_ENABLED": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "true"}

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = os.environ | {"GATEWAY_PORT": str(port), "MAKEFLAGS": "", "ARGS": ""}
    address = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, cwd=ROOT, env=env) as server:
        try:
            while not is_ready(address):
                assert server.poll() is None, "the gateway has exited"
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def url():
    """The gateway, started by the command in the guides."""
    with serving("make", "run-examples") as address:
        yield address


@pytest.fixture(scope="session")
def serve():
    """Starts a gateway on a model repository and a config file."""
    program = ROOT / os.environ.get("VENV", ".venv") / "bin/triton-gateway"
    return lambda models, config: serving(
        program, "serve", "--model-repository", models, "--config", config
    )


def is_ready(address):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health/ready"):
        return True
    return False
