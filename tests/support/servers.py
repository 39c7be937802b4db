"""Real Tritons and gateways, as processes under a memory cap."""

import contextlib
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.metrics import require_known
from tests.support.repository import Control, write_repository

MEMORY_CAP = 4 * 2**30
# For a Triton with many models. Each starts 32 threads, whose stacks count against the cap.
FEW_THREADS = "--backend-config=python,thread-pool-size=2"
COMMAND = [sys.executable, "-m", "gateway"]
# The last would have each of some hundred processes compile the gateway anew.
_NOT_INHERITED = ("GATEWAY_", "OTEL_", "PYTHONDONTWRITEBYTECODE")

_claimed_ports = []


def wait_for(condition, timeout=60, every=0.05):
    """Returns the condition's first true value. The timeout is a backstop, not a measurement."""
    give_up_at = time.monotonic() + timeout
    while True:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        assert time.monotonic() < give_up_at, f"still not so after {timeout} s: {condition}"
        time.sleep(every)


def free_port():
    """Below the kernel's own range, and claimed against other test processes through UDP."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("0.0.0.0", port)).close()
        except OSError:
            claim.close()
        else:
            _claimed_ports.append(claim.detach())
            return port


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    def __init__(self, folder, command, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.command = [str(word) for word in command]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        self.env = {**inherited, "OPENBLAS_NUM_THREADS": "1", **(env or {})}
        self.process = None

    def launch(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        return self

    def wait_until(self, condition):
        def check():
            assert self.process.poll() is None, f"it exited:\n{self.log()}"
            return condition()

        try:
            return wait_for(check)
        except BaseException:
            self.stop()
            print(self.log())
            raise

    def log(self):
        """Without a line that is still being written."""
        text = (self.folder / "log").read_text(errors="replace")
        return text[: text.rfind("\n") + 1]

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self, how=signal.SIGTERM):
        """Returns the exit code."""
        self.process.send_signal(how)
        try:
            return self.process.wait(45)
        finally:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Triton(Server):
    def __init__(self, folder, models, *arguments, prefix=(), host="127.0.0.1", grpc_port=None):
        """`prefix` is a command to run it under."""
        self.repository = write_repository(folder, models)
        self.grpc_port, self.http_port = grpc_port or free_port(), free_port()
        self.address = f"{host}:{self.grpc_port}"
        self.url = f"http://{host}:{self.http_port}"
        ports = [f"--grpc-port={self.grpc_port}", f"--http-port={self.http_port}"]
        command = [*COMMAND, "triton", self.repository, "--host", host, "--", *ports]
        super().__init__(folder, [*prefix, *command, "--allow-metrics=false", *arguments])

    def start(self):
        self.launch()
        self.wait_until(lambda: self.request("GET", "/v2/health/live").is_success)
        return self

    def request(self, method, path, **options):
        return httpx.request(method, self.url + path, verify=False, timeout=60, **options)

    def control(self, model):
        return Control(self.repository, model)

    def regions(self):
        return [r["name"] for r in self.request("GET", "/v2/systemsharedmemory/status").json()]

    def server(self):
        """The tritonserver process itself, for signals."""
        return next(p for p in self.family() if is_running(p) and p.name() == "tritonserver")

    def stop(self, how=signal.SIGTERM):
        """Kills it: an orderly unload takes seconds, and a hung model's a minute."""
        if self.process.poll() is None:
            with contextlib.suppress(StopIteration, psutil.NoSuchProcess):
                self.server().kill()
                return self.process.wait(30)
        return super().stop(how)


class Gateway(Server):
    def __init__(self, folder, *tritons, arguments=("serve",), env=None, prefix=(), **settings):
        """`tritons` are Triton objects or addresses; `settings` go into its config file."""
        self.port = free_port()
        self.url = f"{'https' if 'tls' in settings else 'http'}://127.0.0.1:{self.port}"
        if tritons:
            settings["triton"] = [getattr(triton, "address", triton) for triton in tritons]
        tenants = settings.get("tenants", {}).values()
        if any("keys_file" in t for t in tenants) and not any(t.get("admin") for t in tenants):
            settings.setdefault("metrics", {"port": free_port()})  # no key could read /metrics
        self._first_settings = settings
        config = Path(folder, "gateway.yaml")
        env = {"GATEWAY_CONFIG": str(config), **(env or {})}
        super().__init__(folder, [*prefix, *COMMAND, *arguments], env)
        config.write_text(yaml.safe_dump({"port": self.port, **settings}))
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self.http = httpx.Client(base_url=self.url, timeout=90, verify=False, limits=limits)

    def start(self, ready=True):
        self.launch()
        self.wait_until(lambda: self.status("ready" if ready else "live") == 200)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()

    def status(self, check):
        return self.http.get(f"/health/{check}").status_code

    def infer(self, model, inputs=None, headers=None, **fields):
        body = {"model": model, "inputs": inputs or {}, **fields}
        return self.http.post("/infer", content=json.dumps(body), headers=headers)

    def scrape(self):
        """The text of /metrics: from metrics.port, or else with a key that may read it."""
        settings, url, headers = self._first_settings, "/metrics", {}
        shared = settings.get("auth", {}).get("api_keys_file")
        admins = [t for t in settings.get("tenants", {}).values() if t.get("admin")]
        if port := settings.get("metrics", {}).get("port"):
            url = f"http://127.0.0.1:{port}/metrics"
        elif file := (admins[0].get("keys_file", shared) if admins else shared):
            key = re.search(r"^\s*([^#\s]+)", (self.folder / file).read_text("utf-8-sig"), re.M)
            headers = {"Authorization": f"Bearer {key[1]}"}
        return self.http.get(url, headers=headers).raise_for_status().text

    def metric(self, name, /, **labels):
        """The sum of the samples of `gateway_<name>` that have these labels."""
        require_known(f"gateway_{name}", labels)
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == f"gateway_{name}" and labels.items() <= sample.labels.items()
        )

    def log_lines(self):
        return [json.loads(line) for line in self.log().splitlines() if line.startswith("{")]

    def coordinator(self):
        """None while there is none."""
        with contextlib.suppress(psutil.NoSuchProcess):
            running = (p for p in self.family() if is_running(p))
            return next((p for p in running if "gateway.coordinator" in p.cmdline()), None)

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [
            p for p in children if is_running(p) and "gateway.server.worker_main" in p.cmdline()
        ]
