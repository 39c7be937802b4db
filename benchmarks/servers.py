"""What the benchmarks start besides the tests' Triton and gateway: models and peers."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support.repository import tensor
from tests.support.servers import Server, free_port

_HAPROXY = """
global
    maxconn 4000
    nbthread 1
defaults
    mode http
    option abortonclose
    http-reuse always
    timeout connect 1s
    timeout client 60s
    timeout server 60s
    timeout queue {queue_ms}ms
listen triton
    bind 127.0.0.1:{port}
    monitor-uri /health/live
    balance leastconn
    default-server maxconn {maxconn}
"""


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="gateway-bench-") as folder:
        yield Path(folder)


def program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or sys.exit(f"Install {name}")


def add_model(triton, name, code, x_dims, y_dims, more=""):
    """`code` is a file in models/, without .py."""
    folder = triton.repository / name
    (folder / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).parent / f"models/{code}.py", folder / "1/model.py")
    tensors = tensor("input", "X", "FP32", x_dims) + tensor("output", "Y", "FP32", y_dims)
    head = 'backend: "python" instance_group { kind: KIND_CPU }\n'
    (folder / "config.pbtxt").write_text(head + tensors + more)


class Peer(Server):
    def __init__(self, folder, command, port, env=None):
        super().__init__(folder, command, env)
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def start(self):
        self.launch()
        self.wait_until(lambda: httpx.get(f"{self.url}/health/live", verify=False).is_success)
        return self


def proxy(folder, triton, kind):
    """`kind` is plain or bare."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", f"benchmarks.throughput.{kind}_proxy:app"]
    command += ["--port", port, "--no-access-log", "--app-dir", Path(__file__).parents[1]]
    return Peer(folder, command, port, {"TRITON": triton.address})


def haproxy(folder, *tritons, **tuning):
    port, config = free_port(), folder / "haproxy.cfg"
    peer = Peer(folder, [program("haproxy"), "-db", "-f", config], port)
    servers = [f"    server t{each.http_port} 127.0.0.1:{each.http_port}\n" for each in tritons]
    config.write_text(_HAPROXY.format(port=port, **tuning) + "".join(servers))
    return peer


def other_release(checkout):
    """The environment in which a gateway runs the code of another checkout."""
    return {"PYTHONPATH": str(checkout.resolve()), "PYTHONSAFEPATH": "1"}
