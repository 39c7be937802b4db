"""Triton's flags that change its models, replies or statistics do so on both ports alike."""

import pytest

from tests.health.lifelike import WITH_CACHE
from tests.support.ports import Ports, entry
from tests.support.repository import ModelSource, both, ensemble, tensor
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = pytest.mark.slow

X = both("X", "INT32", [-1])
CACHED = "response_cache { enable: true }\n"
MODELS = {
    "cached": ModelSource("echo", X + CACHED),
    "cached_ensemble": ensemble(
        tensor("input", "X", "INT32", [-1]) + tensor("output", "Y", "INT32", [-1]) + CACHED,
        ("limited", {"X": "X"}, {"X": "Y"}),
    ),
    "limited": ModelSource(
        "echo",
        X
        + """instance_group { kind: KIND_CPU rate_limiter {
          priority: 2 resources { name: "memory" count: 2 global: true } } }""",
    ),
    "other_config": ModelSource("echo", both("UNUSED", "FP32", [1])),
    "broken": ModelSource("echo", "not a config"),
    "later": ModelSource("echo", X),
}
FLAGS = (
    *WITH_CACHE,
    "--id=mine",
    "--rate-limit=execution_count",
    "--rate-limit-resource=memory:2",
    "--model-config-name=small",
    "--disable-auto-complete-config",
    "--model-control-mode=explicit",
    *(f"--load-model={name}" for name in MODELS if name != "later"),
    "--exit-on-error=false",
    "--strict-readiness=false",
    "--grpc-infer-response-compression-level=high",
    "--grpc-infer-allocation-pool-size=0",
    "--buffer-manager-thread-count=2",
    "--pinned-memory-pool-byte-size=0",
)


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    triton = Triton(tmp_path_factory.mktemp("triton"), MODELS, *FLAGS)
    configs = triton.repository / "other_config/configs"
    configs.mkdir()
    (configs / "small.pbtxt").write_text(f'backend: "python" {X}')
    with triton, Gateway(tmp_path_factory.mktemp("gateway"), triton) as gateway:
        yield Ports(gateway, triton)


@pytest.mark.parametrize("model", ["cached", "cached_ensemble", "limited", "other_config"])
@pytest.mark.parametrize("length", [3, 40_000])  # the longer goes through shared memory
def test_requests_metadata_and_config(ports, model, length):
    x = entry("X", "INT32", list(range(length)))
    # An ensemble's reply has parameters only if it is not from the cache.
    first, _ = ports.infer(model, x)
    assert first.json()["outputs"] == ports.same(model, x)["outputs"]
    ports.same_json("GET", f"/v2/models/{model}")
    ports.same_json("GET", f"/v2/models/{model}/config")


@pytest.mark.parametrize("model", ["cached", "cached_ensemble"])
def test_both_ports_share_the_response_cache(ports, model):
    def hits():
        replies = ports.served("GET", f"/v2/models/{model}/stats")
        return min(
            r.json()["model_stats"][0]["inference_stats"]["cache_hit"]["count"] for r in replies
        )

    before = hits()
    ports.infer(model, entry("X", "INT32", [7, 7, 7, 7, 7]))
    wait_for(lambda: hits() > before)


def test_the_servers_name(ports):
    assert [reply.json()["name"] for reply in ports.served("GET", "/v2")] == ["mine", "mine"]


def test_models_that_are_broken_loaded_later_or_unloaded(ports):
    def agree(model, status):
        assert [r.status_code for r in ports.infer(model, entry("X", "INT32", [1]))] == [status] * 2
        for ready in (False, True):
            ports.same_json("POST", "/v2/repository/index", json={"ready": ready})

    agree("broken", 404)
    agree("later", 404)
    ports.triton.request("POST", "/v2/repository/models/later/load").raise_for_status()
    agree("later", 200)
    ports.triton.request("POST", "/v2/repository/models/later/unload").raise_for_status()
    wait_for(lambda: "unloaded" in ports.triton.request("POST", "/v2/repository/index").text)
    agree("later", 404)


def test_connections_that_triton_closes_for_their_age(tmp_path):
    with (
        Triton(tmp_path / "t", {"m": MODELS["later"]}, "--grpc-max-connection-age=200") as triton,
        Gateway(tmp_path / "g", triton, channels=1) as gateway,
    ):
        (worker,), connections = gateway.workers(), set()

        def served_over_several_connections():
            reply = gateway.infer("m", {"X": [1]})
            assert reply.status_code == 200, reply.text
            to_triton = [c for c in worker.net_connections() if triton.grpc_port in c.raddr]
            connections.update(c.laddr for c in to_triton)
            return len(connections) > 5

        wait_for(served_over_several_connections, every=0.01)
