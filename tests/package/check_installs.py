"""The package as users install it, outside the checkout. `make check-package` runs this."""

import ast
import io
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from gateway.frontends.status.files import ASSETS
from tests.support import repository as models
from tests.support.client import assert_error, events
from tests.support.servers import Gateway, Triton, wait_for
from tests.support.signs import noise, split
from tests.text.samples import TEMPLATE, write_tokenizer

ROOT = Path(__file__).parents[2]
EXTRAS = ("local", "oidc", "otel", "redis", "text")
# Only once a setting asks.
LOADED_LATE = ("gateway/text/tokenizer.py", "gateway/text/template.py", "gateway/text/sandbox.py")
LOADED_LATE += ("gateway/tenants/jwks.py", "gateway/tenants/tokens.py")
BACKEND = "triton_python_backend_utils"  # Triton gives this module to its models
ONNX_BACKEND = "gateway/supervisor/onnxruntime/"
ORIGIN = "https://app.example"

pytestmark = pytest.mark.timeout(1200)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(folder, *arguments):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", *arguments)
    return folder / "bin"


def installed_gateway(tools, folder, command="serve", **options):
    gateway = Gateway(folder, **options)
    gateway.command = [tools / "triton-gateway", command]
    return gateway


def requirements(wheel, *extras):
    [package] = metadata.distributions(path=[str(wheel)])
    return [
        found
        for found in map(Requirement, package.requires)
        if not found.marker or any(found.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


def lowest_pin(requirement):
    bounds = [s.version for s in requirement.specifier if s.operator in (">=", "==", "~=")]
    assert len(bounds) == 1, f"{requirement} needs one lower bound"
    return f"{requirement.name}=={bounds[0]}"


def third_party_imports(source):
    """Each dotted name, and whether the module can be loaded without it."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if name.split(".")[0] not in {*sys.stdlib_module_names, "gateway", BACKEND}:
                yield name, node not in tree.body


def owners_of_modules():
    """By file and not by top-level name, which `google` and `opentelemetry` packages share."""
    owners = {}
    for package in metadata.distributions():
        name = canonicalize_name(package.name)
        for file in package.files or ():
            if file.suffix in (".py", ".so"):
                module = ".".join([*file.parts[:-1], file.name.split(".")[0]])
                owners[module.removesuffix(".__init__")] = name
    return owners


@pytest.fixture(scope="module", autouse=True)
def outside_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def newest(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("newest"), wheel)


@pytest.fixture(scope="module")
def lowest(wheel, tmp_path_factory):
    """Every declared package at its bound, so a bound that another package rules out fails."""
    pins = map(lowest_pin, requirements(wheel, *EXTRAS))
    whole = f"{wheel}[{','.join(EXTRAS)}]"
    return install(tmp_path_factory.mktemp("lowest"), "--only-binary=:all:", whole, *pins)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    sources = {"signs": models.SIGNS, "echo": models.ECHO, "counter": models.counter()}
    with Triton(tmp_path_factory.mktemp("triton"), sources) as server:
        yield server


@pytest.fixture(scope="module", params=["newest", "lowest"])
def gateway(request, triton, tmp_path_factory):
    env = {
        "GATEWAY_TRITON": triton.address,
        "GATEWAY_CORS__ORIGINS": f"{ORIGIN}, https://other.example",
        "GATEWAY_HEALTH__REQUIRED_MODELS": "signs, echo",
        "GATEWAY_LIMITS__MAX_PARTS": "2",
    }
    limits = {"max_parts": 50, "max_collected_bytes": "10KiB"}
    tools, folder = request.getfixturevalue(request.param), tmp_path_factory.mktemp("gateway")
    with installed_gateway(tools, folder, env=env, limits=limits) as server:
        yield server
    assert "Traceback" not in server.log() and "Warning" not in server.log()


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span.name for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_every_imported_package_is_declared(wheel):
    base, with_extras = (
        {canonicalize_name(found.name) for found in requirements(wheel, *extras)}
        for extras in ((), EXTRAS)
    )
    owners, undeclared = owners_of_modules(), set()
    with zipfile.ZipFile(wheel) as archive:
        sources = {n: archive.read(n).decode() for n in archive.namelist() if n.endswith(".py")}
    for file, source in sources.items():
        is_optional = f"import {BACKEND}" in source or file in LOADED_LATE
        runs_in_triton = file.startswith(ONNX_BACKEND)
        for name, is_lazy in third_party_imports(source):
            if runs_in_triton and f"{ONNX_BACKEND}{name.partition('.')[0]}.py" in sources:
                continue  # Triton puts that folder on the path
            while name not in owners and "." in name:
                name = name.rpartition(".")[0]
            package = owners.get(name, name)
            if package not in (with_extras if is_lazy or is_optional or runs_in_triton else base):
                undeclared.add(f"{package} in {file}")
    assert not undeclared, "\n".join(sorted(undeclared))


def test_the_wheel_alone_has_the_newest_numpy_and_no_triton(newest):
    installed = run(newest / "pip", "freeze")
    assert "numpy==2." in installed and "pytriton" not in installed
    refusal = subprocess.run([newest / "triton-gateway", "triton"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "`local` extra" in refusal.stderr


def test_json(gateway):
    inputs = {
        "BF16": [[0.1, "NaN"]],
        "FP16": [[0.1] * 500],
        "FP32": [[0.1, -2.5] * 20_000],  # long arrays have a parser of their own
        "UINT64": [[2**64 - 1]],
        "BYTES": [["é"]],
    }
    assert gateway.infer("echo", inputs).json()["outputs"] == inputs
    assert_error(gateway.http.post("/infer", content="{"), 400, "invalid_request")


def test_binary_goes_through_shared_memory_and_into_the_metrics(gateway):
    split(gateway, noise(0))
    assert gateway.metric("shm_requests_total", model="signs") > 0
    wait_for(lambda: gateway.metric("request_duration_seconds_count", model="signs") == 1)
    assert gateway.metric("request_duration_seconds_sum", model="signs") > 0


def test_a_file_in_a_form(gateway):
    np.save(file := io.BytesIO(), np.array([[1, -2]], np.int32))
    reply = gateway.http.post("/infer?model=echo", files={"INT32": file.getvalue()})
    assert reply.json()["outputs"] == {"INT32": [[1, -2]]}


def test_a_stream(gateway):
    reply = gateway.infer("counter", {}, {"Accept": "text/event-stream"}, parameters={"count": 2})
    *responses, end = events(reply.iter_lines())
    assert [data["outputs"]["N"] for _, data in responses] == [[0], [1]]
    assert end == ("done", {"responses": 2})


def test_the_v2_routes_describe_the_models(gateway, triton):
    for path in ("/v2/models/signs", "/v2/models/signs/config"):
        assert gateway.http.get(path).json() == triton.request("GET", path).json()
    [stats] = gateway.http.get("/v2/models/signs/stats").json()["model_stats"]
    assert stats["name"] == "signs"
    index = gateway.http.post("/v2/repository/index").json()
    assert {model["name"] for model in index} == {"signs", "echo", "counter"}


def test_health_and_the_routes_that_fastapi_serves(gateway):
    wait_for(lambda: gateway.status("deep") == 200)
    for path in ("/health/triton", "/v2", "/models", "/models/echo", "/docs", "/openapi.json"):
        assert gateway.http.get(path).status_code == 200, path
    assert gateway.http.get("/models/echo/openapi.json").json()["components"]["schemas"]["Inputs"]
    for path in ("/", "/status", *ASSETS):  # each of the page's files is in the wheel
        assert gateway.http.get(path).status_code == 200, path
    assert_error(gateway.http.get("/nowhere"), 404, "not_found")


def test_settings_come_from_variables_over_the_file(gateway):
    reply = gateway.http.get("/models", headers={"Origin": ORIGIN})
    assert reply.headers["access-control-allow-origin"] == ORIGIN
    reply = gateway.http.post("/infer?model=echo", files=dict.fromkeys("abc", b"1"))
    assert_error(reply, 413, "too_large", "more than 2 parts")
    reply = gateway.infer("counter", parameters={"count": 2, "padding": 10_000})
    assert_error(reply, 413, "too_large", "limits.max_collected_bytes")


def test_the_lowest_otel_extra_exports_spans(lowest, triton, collector, tmp_path):
    url, spans = collector
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
    with installed_gateway(lowest, tmp_path, env=env, triton=[triton.address]) as gateway:
        assert gateway.infer("echo", {"INT32": [[1]]}).is_success
    assert {"POST /infer", "triton"} <= set(spans), gateway.log()


def test_the_lowest_text_extra_loads_a_tokenizer_and_the_wheel_alone_names_it(
    lowest, newest, tmp_path
):
    tokenizer = write_tokenizer(tmp_path / "words", chat_template=TEMPLATE)
    (config := tmp_path / "gateway.yaml").write_text(f"models: {{m: {{tokenizer: {tokenizer}}}}}")
    run(lowest / "triton-gateway", "check", "--config", config)
    command = [newest / "triton-gateway", "serve", "--config", config]
    refusal = subprocess.run(command, capture_output=True, text=True)
    assert refusal.returncode == 1 and "`text` extra" in refusal.stderr


def test_the_lowest_local_extra_runs_the_demo(lowest, tmp_path):
    Image.new("RGB", (90, 40)).save(file := io.BytesIO(), "JPEG")
    with installed_gateway(lowest, tmp_path, "demo") as demo:
        reply = demo.http.post("/infer?model=image_summary", files={"IMAGE": file.getvalue()})
        assert reply.json()["outputs"]["SIZE"] == [90, 40]
        if "Starting without" in demo.log():
            # The demo takes a call that the hub's client lacks for a missing network, too.
            assert "TypeError" not in demo.log() and "AttributeError" not in demo.log()
            pytest.skip("the weights of `embed` cannot be fetched here")
        reply = demo.infer("embed", {"TEXT": ["a cat", "a kitten", "tax law"]})
        cat, kitten, tax_law = np.array(reply.json()["outputs"]["EMBEDDING"])
        assert cat @ kitten > 0.7 > 0.3 > cat @ tax_law


def test_the_demo_runs_from_a_git_url(tmp_path):
    # Older releases of pip refuse a URL without a host.
    tools = install(tmp_path / "venv", f"triton-gateway[local] @ git+file://localhost{ROOT}")
    with installed_gateway(tools, tmp_path / "demo", "demo") as demo:
        wait_for(lambda: "curl localhost" in demo.log())
        body = demo.log().split(" -d '")[1].split("'")[0]
        assert demo.http.post("/infer", content=body).json()["outputs"]
