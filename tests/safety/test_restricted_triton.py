"""With no keys, the gateway opens nothing that Triton would refuse the caller."""

import json
import os
import subprocess

import grpc
import pytest
import yaml
from tritonclient.grpc import service_pb2 as pb

from tests.frontends.infer.document import Document
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.grpc_calls import GrpcGateway, Port, fails, floats, output
from tests.support.servers import COMMAND, Gateway, Triton, free_port, wait_for
from tests.tenants.teams import as_tenant, with_keys

pytestmark = pytest.mark.slow

PROTOCOLS = ["health", "metadata", "inference", "model-config", "model-repository", "statistics"]
SECRETS = {f"triton-grpc-protocol-{each}": f"hush-{n}" for n, each in enumerate(PROTOCOLS)}
CONTROL = "--model-control-mode=explicit", "--load-model=plain"
X = {"X": [[1.0]]}
V2 = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
TEXT = {"model": "plain"}
# The protocol that each needs, and its status for a caller that may use it.
ROUTES = [
    ("health", "GET /v2/models/plain/ready", None, 200),
    ("metadata", "GET /v2", None, 200),
    ("metadata", "GET /v2/models/plain", None, 200),
    ("metadata", "GET /v2/models/nick", None, 200),
    ("model-config", "GET /v2/models/plain/config", None, 200),
    ("model-config", "GET /v2/models/nick/versions/1/config", None, 200),
    ("statistics", "GET /v2/models/stats", None, 200),
    ("statistics", "GET /v2/models/plain/stats", None, 200),
    ("model-repository", "POST /v2/repository/index", {}, 200),
    ("inference", "POST /infer", {"model": "plain", "inputs": X}, 200),
    ("inference", "POST /v2/models/plain/infer", V2, 200),
    ("inference", "POST /v2/models/plain/generate", {"X": [1]}, 200),
    ("inference", "POST /v2/models/plain/generate_stream", {"X": [1]}, 200),
    ("inference", "POST /v1/embeddings", {**TEXT, "input": "a"}, 400),
    ("inference", "POST /v1/rerank", {**TEXT, "query": "a", "documents": ["b"]}, 400),
    ("inference", "POST /v1/completions", {**TEXT, "prompt": "a"}, 400),
]
CALLS = {
    "ModelReady": pb.ModelReadyRequest(name="plain"),
    "ServerMetadata": pb.ServerMetadataRequest(),
    "ModelMetadata": pb.ModelMetadataRequest(name="plain"),
    "ModelConfig": pb.ModelConfigRequest(name="plain"),
    "ModelStatistics": pb.ModelStatisticsRequest(),
    "RepositoryIndex": pb.RepositoryIndexRequest(),
    "ModelInfer": floats("plain", [[1]]),
}
PAGES = ["/models", "/models/plain", "/models/plai", "/v1/models", "/v1/models/plain", "/status"]
PAGES += ["/status/example?model=plain", "/health/deep", "/health/ready", "/v2/models/plai/ready"]
PAGES += ["/models/plain/openapi.json", "/models/plai/openapi.json"]


def without(*protocols):
    """The headers of a caller that has every other secret."""
    closed = {f"triton-grpc-protocol-{each}" for each in protocols}
    return {name: secret for name, secret in SECRETS.items() if name not in closed}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """Each protocol has a secret of its own, so a caller can lack any mix of them."""
    flags = [
        f"--grpc-restricted-protocol={each}:{each}={secret}"
        for each, secret in zip(PROTOCOLS, SECRETS.values(), strict=True)
    ]
    sources = dict.fromkeys(("plain", "dormant", "later"), models.puppet("max_batch_size: 77"))
    with Triton(tmp_path_factory.mktemp("triton"), sources, *CONTROL, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    settings = {"triton_metadata": SECRETS, "aliases": {"nick": "plain"}}
    settings |= {"loading": {"on_demand": True}, "log": {"level": "debug", "every_request": True}}
    with GrpcGateway(tmp_path_factory.mktemp("gateway"), triton, **settings) as server:
        wait_for(lambda: server.http.get("/models/plain", headers=SECRETS).is_success)
        yield server


@pytest.mark.parametrize("closed", PROTOCOLS)
def test_a_route_needs_the_secret_of_its_protocol_and_no_other(gateway, closed):
    header = f"triton-grpc-protocol-{closed}"
    for protocol, route, body, status in ROUTES:
        for wrong in {}, {header: "hush"}, {header: b"\xff"}:
            reply = gateway.http.request(*route.split(), json=body, headers=without(closed) | wrong)
            assert reply.status_code == (403 if protocol == closed else status), route
            if protocol == closed:
                assert all(word in reply.text for word in ("forbidden", header, "api_keys_file"))


@pytest.mark.parametrize("closed", PROTOCOLS)
def test_over_grpc_it_refuses_the_calls_that_triton_refuses(triton, gateway, closed):
    def refused(server, status):
        found = set()
        with Port(server) as port:
            for method, message in CALLS.items():
                try:
                    getattr(port.stub, method)(message, metadata=[*without(closed).items()])
                except grpc.RpcError as error:
                    assert error.code().name == status and f"protocol-{closed}" in error.details()
                    found.add(method)
        return found

    assert refused(gateway, "PERMISSION_DENIED") == refused(triton, "UNAVAILABLE") != set()


def test_a_stream_needs_the_secret(gateway):
    with Port(gateway) as port:
        [response] = port.stream(CALLS["ModelInfer"], metadata=[*SECRETS.items()])
        assert output(response, "Y") == [[1]]
        with fails("PERMISSION_DENIED", "forbidden", "protocol-inference"):
            port.stream(CALLS["ModelInfer"], metadata=[*without("inference").items()])


def test_the_health_statuses_need_no_secret(gateway):
    assert {gateway.status(check) for check in ("live", "ready", "deep", "triton")} == {200}
    with Port(gateway) as port:
        assert port.stub.ServerReady(pb.ServerReadyRequest()).ready
    assert "replicas" in gateway.http.get("/health/deep", headers=SECRETS).json()
    assert "replicas" not in gateway.http.get("/health/deep", headers=without("inference")).json()


def test_pages_leave_out_what_only_the_config_tells(gateway):
    def described(*closed):
        listed, one, status, example = (
            gateway.http.get(path, headers=without(*closed)).json()
            for path in ("/models", "/models/plain", "/status", "/status/example?model=plain")
        )
        listed, status = ({m["name"]: m for m in each["models"]} for each in (listed, status))
        assert listed["plain"].items() <= one.items()
        return one, status["plain"], example

    one, status, example = described("statistics", "metadata")
    assert one["max_batch_size"] == example["max_batch_size"] == 77 and status["why_not_merged"]

    one, status, example = described("model-config")
    assert one["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1, -1], "optional": None}]
    hidden = [one[key] for key in ("max_batch_size", "decoupled", "stateful", "why_not_merged")]
    hidden += [status["merged"], status["why_not_merged"], example["max_batch_size"]]
    assert set(hidden) == {None}
    headers = without("model-config")
    assert gateway.http.post("/infer", json=one["example"], headers=headers).is_success
    assert gateway.http.post("/infer", content=example["example"], headers=headers).is_success

    one, _, example = described("model-config", "metadata")
    assert (one["inputs"], one["outputs"], one["example"]) == (None, None, None)
    assert example["code"] == "forbidden"


def test_a_models_document_leaves_out_what_only_the_config_tells(gateway):
    def document(*closed):
        return Document(gateway, "plain", headers=without(*closed))

    assert document("metadata").schemas["Batch"]["properties"]["X"]["anyOf"][0]["maxItems"] == 77

    without_config = document("model-config")
    assert (
        "Batch" not in without_config.schemas and not without_config.schemas["Inputs"]["required"]
    )
    assert without_config.call({"inputs": X}).is_success
    assert not without_config.allows({"inputs": {"X": [["a"]]}})

    without_tensors = document("model-config", "metadata")
    assert without_tensors.call({"inputs": X}).is_success
    assert '"X"' not in json.dumps(without_tensors.whole)


def test_pages_name_only_the_models_that_the_caller_could_list(gateway):
    def named(pages, *closed):
        text = "".join(gateway.http.get(page, headers=without(*closed)).text for page in pages)
        text += gateway.infer("plai", X, without(*closed)).text
        text += gateway.http.get("/v2/models/dorman/stats", headers=without(*closed)).text
        return {name for name in ("plain", "dormant") if name in text}

    assert named(PAGES, "statistics") == {"plain", "dormant"}
    assert named(PAGES, "model-repository") == {"plain"}
    unnamed = [page for page in PAGES if "plain" not in page]
    assert named(unnamed, "model-repository", "statistics") == set()
    assert named(PAGES, *PROTOCOLS) == set()
    assert gateway.http.get("/status").json()["state"] == "ok"


def test_only_a_caller_that_may_load_causes_a_load(gateway):
    headers = without("model-repository")
    for name in "later", "none-such":
        assert_error(gateway.infer(name, X, headers), 403, "forbidden", "model-repository")
        own = "/models/{}", "/models/{}/openapi.json"
        for path in *own, "/v2/models/{}", "/v2/models/{}/config", "/v2/models/{}/ready":
            assert gateway.http.get(path.format(name), headers=headers).status_code == 403
    assert gateway.metric("model_loads_total") == 0
    assert gateway.infer("later", X, SECRETS).status_code == 200
    assert gateway.infer("later", X, headers).status_code == 200


def test_no_secret_is_shown(gateway):
    replies = [gateway.http.get(page, headers=h) for page in PAGES for h in (SECRETS, {})]
    replies += [gateway.infer("plain", X, headers) for headers in (SECRETS, without("inference"))]
    shown = [(reply.headers.raw, reply.text) for reply in replies]
    assert "hush" not in repr([shown, gateway.scrape(), gateway.log()])


def test_with_keys_a_key_opens_everything_and_the_secret_nothing(triton, tmp_path):
    settings = {"triton_metadata": SECRETS, "aliases": {"nick": "plain"}}
    with Gateway(tmp_path, triton, tenants=with_keys(tmp_path, search={}), **settings) as gateway:
        for _, route, body, status in ROUTES:
            for headers, expected in (as_tenant("search"), status), (SECRETS, 401):
                reply = gateway.http.request(*route.split(), json=body, headers=headers)
                assert reply.status_code == expected, route


def test_it_follows_a_reload_and_a_triton_that_comes_back_with_other_flags(tmp_path):
    def triton(protocols):
        flag = f"--grpc-restricted-protocol={protocols}:admin=hush"
        return Triton(tmp_path / "triton", {"plain": models.puppet()}, flag, grpc_port=port)

    def inference():
        return gateway.infer("plain", {"X": [1]}).status_code

    def metadata(headers=None):
        return gateway.http.get("/v2", headers=headers).status_code

    port, secret = free_port(), {"triton-grpc-protocol-admin": "hush"}
    config, token = tmp_path / "gateway.yaml", {"x-proxy-token": "for-a-proxy"}
    first = triton("metadata")
    with first, Gateway(tmp_path, first, triton_metadata=token) as gateway:
        assert (inference(), metadata()) == (200, 503)
        settings = yaml.safe_load(config.read_text()) | {"triton_metadata": token | secret}
        config.write_text(yaml.safe_dump(settings))
        wait_for(lambda: until(inference, 200) and until(metadata, 403, meanwhile=503))
        assert metadata(secret) == 200
        assert gateway.http.get("/models/plain").json()["max_batch_size"] == 0

        first.stop()
        wait_for(lambda: gateway.status("ready") == 503)
        second = triton("inference").launch()
        try:
            wait_for(lambda: until(inference, 403, meanwhile=503), every=0.01)
            assert metadata() == 200
        finally:
            second.stop()


def until(ask, wanted, meanwhile=None):
    status = ask()
    assert status in (wanted, meanwhile)
    return status == wanted


@pytest.mark.parametrize(
    "arguments",
    [
        "serve --model-repository . -- --http-restricted-api=logging,model-config:key=hush",
        "serve --model-repository . -- --http-restricted model-config:key=hush",
        "demo -- --http-restricted-api=model-config,health:key=hush"
        " --grpc-restricted-protocol=health:key=hush",
    ],
)
def test_it_does_not_start_a_triton_whose_closed_http_routes_it_would_open(tmp_path, arguments):
    command = [*COMMAND, *arguments.split()]
    env = {**os.environ, "GATEWAY_PORT": str(free_port())}
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=30)
    assert run.returncode == 1 and "hush" not in run.stderr
    assert "closes model-config only" in run.stderr and "auth.api_keys_file" in run.stderr


@pytest.mark.parametrize("cure", ["keys", "the same for gRPC"])
def test_it_starts_that_triton_with_either_cure(tmp_path, cure):
    repository = models.write_repository(tmp_path, {"plain": models.puppet()})
    arguments = ["serve", "--model-repository", repository, "--"]
    arguments.append("--http-restricted-api=model-config,logging:key=hush")
    if cure == "keys":
        settings, status = {"tenants": with_keys(tmp_path, search={})}, 401
    else:
        arguments.append("--grpc-restricted-protocol=model-config:key=hush")
        settings, status = {"triton_metadata": {"triton-grpc-protocol-key": "hush"}}, 403
    with Gateway(tmp_path, arguments=arguments, **settings) as gateway:
        assert gateway.http.get("/v2/models/plain/config").status_code == status
