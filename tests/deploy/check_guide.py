"""Follows docs/deployment.md, from `helm install` to two teams and an autoscaled model.

No kubelet runs, so the pods that the API server holds are started as plain processes.
"""

import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest
import redis

from tests.deploy.chart import PROGRAMS, PodContainer, expand
from tests.deploy.stack import HTTP, ROOT, new_address, run
from tests.docs.reader import blocks, exchanges
from tests.support.servers import Server, free_port, wait_for

pytestmark = pytest.mark.timeout(400)

GATEWAY, TRITON, VALKEY = (f"triton-gateway{part}" for part in ("", "-triton", "-valkey"))


@contextmanager
def serving(folder, command, url):
    server = Server(folder, command).launch()
    try:
        server.wait_until(lambda: HTTP.get(url).is_success)
        yield server
    finally:
        server.stop(signal.SIGKILL)


def token(issuer, user, **claims):
    HTTP.put(f"{issuer}/users/{user}", json=claims).raise_for_status()
    client = {"client_id": "triton", "redirect_uri": "http://localhost/"}
    query = client | {"response_type": "code", "scope": "openid"}
    sent_to = HTTP.post(f"{issuer}/oauth2/authorize", params=query, data={"sub": user})
    [code] = parse_qs(urlsplit(sent_to.headers["location"]).query)["code"]
    form = client | {"grant_type": "authorization_code", "code": code, "client_secret": "any"}
    return HTTP.post(f"{issuer}/oauth2/token", data=form).json()["id_token"]


class Reader:
    def __init__(self, cluster, folder, issuer):
        self.cluster, self.folder, self.issuer = cluster, folder, issuer
        self.hosts = {name: new_address() for name in (GATEWAY, TRITON, VALKEY)}
        self.env = cluster.env | {"PATH": PROGRAMS}
        self.env["SEARCH_TOKEN"] = token(issuer, "sam", groups=["staff", "ml-search"])
        self.env["ANALYTICS_TOKEN"] = token(issuer, "ann", groups=["ml-analytics"])
        self._blocks = iter(blocks("deployment.md"))
        (folder / "deploy").symlink_to(ROOT / "deploy")

    def shell(self, command):
        command = command.replace("curl localhost", f"curl --noproxy '*' {self.hosts[GATEWAY]}")
        return run("bash", "-ec", command, cwd=self.folder, env=self.env)

    def read_on(self):
        """Saves the files and runs the commands, up to the next block of requests."""
        for language, text in self._blocks:
            if language == "console":
                self.objects, self._requests = self.cluster.objects("default"), text
                return
            if language == "yaml":
                name = re.match(r"# (\S+)", text)[1]
                (self.folder / name).write_text(
                    text.replace("https://login.example.com", self.issuer)
                )
            elif not text.startswith(("docker", "kubectl port-forward")):
                self.shell(text.replace(" --wait", "").replace(".venv/bin/", ""))

    def send_requests(self):
        for command, shown in exchanges(self._requests):
            pattern = ".*".join(map(re.escape, shown.strip().replace('": ', '":').split("…")))
            printed = self.shell(command)
            assert re.fullmatch(pattern, printed.strip().replace('": ', '":')), (command, printed)

    def container(self, name):
        # The examples then start without the model that needs a download.
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(self.folder / "no-weights")}
        return PodContainer(self.objects, name, self.folder, self.hosts, offline)

    @contextmanager
    def gateway(self):
        gateway = self.container("gateway").start()
        try:
            gateway.wait_until(lambda: gateway.probe("readiness"))
            yield gateway
        finally:
            gateway.process.terminate()
            gateway.stop(signal.SIGINT)  # a second signal ends the delay

    @contextmanager
    def valkey(self):
        valkey = self.container("valkey")
        valkey.command += ["--bind", valkey.address]
        password = expand("$(VALKEY_PASSWORD)", valkey.env)
        with redis.Redis(valkey.address, password=password) as client:
            valkey.launch().wait_until(lambda: "Ready to accept" in valkey.log())
            try:
                yield client
            finally:
                valkey.stop()

    @contextmanager
    def demand(self):
        """Gives a function that asks KEDA's question of a Prometheus that scrapes the gateway."""
        [service] = [name for name in self.objects.all("Service") if name.endswith("-metrics")]
        target = {"targets": [f"{self.hosts[GATEWAY]}:8082"]}
        target["labels"] = {"namespace": "default", "service": service}  # as the Operator adds
        job = {"job_name": GATEWAY, "scrape_interval": "500ms", "static_configs": [target]}
        config, address = self.folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
        config.write_text(json.dumps({"scrape_configs": [job]}))
        command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
        command += [f"--storage.tsdb.path={self.folder}/series"]
        [trigger] = self.objects.one("ScaledObject")["spec"]["triggers"]

        def ask():
            question = {"query": trigger["metadata"]["query"]}
            found = HTTP.get(f"http://{address}/api/v1/query", params=question).json()["data"]
            return [float(each["value"][1]) for each in found["result"]]

        with serving(self.folder / "prometheus", command, f"http://{address}/-/ready"):
            yield ask


def test_from_helm_install_to_two_teams_and_an_autoscaled_model(cluster, tmp_path):
    port = free_port()
    issuer = f"http://localhost:{port}"
    provider = [sys.executable, "-m", "oidc_provider_mock", f"--port={port}"]
    with ExitStack() as running:
        running.enter_context(serving(tmp_path / "provider", provider, f"{issuer}/jwks"))
        reader = Reader(cluster, tmp_path, issuer)

        reader.read_on()
        with reader.container("triton"):
            with reader.gateway():
                reader.send_requests()
            reader.read_on()
            valkey = running.enter_context(reader.valkey())
            with reader.gateway():
                reader.send_requests()

        reader.read_on()
        demand = running.enter_context(reader.demand())
        assert demand() == []  # which KEDA takes for an error, and so it stops no Triton
        with reader.gateway(), ThreadPoolExecutor() as pool:
            wait_for(lambda: demand() == [0])
            request = pool.submit(reader.send_requests)
            wait_for(lambda: demand() > [0])
            assert not request.done()
            with reader.container("triton"):
                request.result()
            wait_for(valkey.keys)  # the analytics team's rate

    [gpu] = [text for _, text in blocks("deployment.md") if text.startswith("# gpu.yaml")]
    (tmp_path / "gpu.yaml").write_text(gpu)
    reader.shell(f"helm upgrade {GATEWAY} deploy/chart --reuse-values -f gpu.yaml")
    triton = cluster.objects("default").container("triton")[2]
    assert triton["resources"]["limits"]["nvidia.com/gpu"] == "1"
