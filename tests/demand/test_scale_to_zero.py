"""A gateway with no Triton, and one whose Triton comes and goes."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2 as pb

from tests.capture.rig import records
from tests.frontends.openai.setting import MODELS as TEXT_MODELS
from tests.support import repository as models
from tests.support.client import assert_error, open_request
from tests.support.grpc_calls import HEALTH_CHECK, GrpcGateway, Port, fails, floats, output, request
from tests.support.servers import Gateway, Triton, free_port, wait_for

pytestmark = pytest.mark.slow

X = {"X": [1]}
V2 = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
SOON = {"X-Timeout-Ms": "100"}


def nowhere():
    return f"127.0.0.1:{free_port()}"


def summary(gateway, **options):
    report = gateway.http.get("/status", **options).json()
    return report["state"], report["summary"]


def test_it_holds_every_front_end_and_serves_them_each_time_a_triton_comes(tmp_path):
    sources = {"puppet": models.puppet(), "counter": models.counter(), "total": models.total()}
    triton = Triton(tmp_path / "triton", sources | {"embed": TEXT_MODELS["embed"]})
    settings = {"scale_to_zero": True, "workers": 2, "aliases": {"price": "puppet"}}
    with (
        GrpcGateway(tmp_path, triton, **settings) as gateway,
        Port(gateway) as port,
        ThreadPoolExecutor(16) as pool,
    ):
        post = gateway.http.post
        assert gateway.metric("replicas_wanted") == 0 and "replicas_wanted{" in gateway.scrape()
        start = {"sequence_id": 7, "sequence_start": True, "sequence_end": True}
        over_http = [
            pool.submit(gateway.infer, "puppet", X),
            pool.submit(gateway.infer, "price", X),
            pool.submit(gateway.infer, "total", {"X": [[1]]}, parameters=start),
            pool.submit(post, "/v2/models/puppet/versions/1/infer", json=V2),
            pool.submit(post, "/v2/models/counter/generate_stream", json={}),
            pool.submit(post, "/v1/embeddings", json={"model": "embed", "input": "a"}),
        ]
        unary = pool.submit(port.infer, floats("puppet", [2]))
        stream = pool.submit(port.stream, request("counter", count=2))
        made_up = pool.submit(gateway.infer, "made-up", X)
        wait_for(lambda: gateway.metric("queued_requests") == 9)
        assert gateway.metric("replicas_wanted", model="") > 0 and "made-up" not in gateway.scrape()
        wait_for(lambda: "requests are waiting for a Triton" in summary(gateway)[1])

        triton.control("puppet").set("wait")
        triton.launch()
        try:
            wait_for(triton.control("puppet").pids)
            assert gateway.metric("replicas_wanted") > 0
            triton.control("puppet").clear("wait")
            while wait([*over_http, made_up], timeout=0.05).not_done:
                assert gateway.status("ready") == 200
            assert [each.result().status_code for each in over_http] == [200] * 6
            assert output(unary.result(), "Y") == [2]
            assert [output(each, "N") for each in stream.result()[:2]] == [[0], [1]]
            assert_error(made_up.result(), 404, "not_found")
            assert gateway.metric("replicas_wanted", model="") == 0

            triton.server().send_signal(signal.SIGTERM)
            answers = []
            while triton.process.poll() is None:
                assert gateway.status("ready") == 200
                answers.append(gateway.infer("puppet", X, SOON).status_code)
            assert 404 not in answers and answers[-1] == 504
        finally:
            triton.stop()

        again = pool.submit(gateway.infer, "puppet", X)
        wait_for(lambda: gateway.metric("queued_requests", model="puppet"))
        assert gateway.metric("replicas_wanted", model="puppet") >= 0.01
        with triton:
            assert again.result().status_code == 200
            wait_for(lambda: summary(gateway)[1].startswith("Working"))
    assert '"not ready:' not in gateway.log() and "Traceback" not in gateway.log()


def test_only_a_request_that_could_run_asks_for_a_triton(tmp_path):
    (tmp_path / "team").write_text("team-key")
    (tmp_path / "hasty").write_text("hasty-key")
    tenants = {
        "team": {"keys_file": "team", "models": ["m*"]},
        "hasty": {"keys_file": "hasty", "requests_per_second": 0.001},
    }
    team, hasty = ({"Authorization": f"Bearer {each}-key", **SOON} for each in ("team", "hasty"))
    no_address = "a" * 64 + ".test:8001"  # its label is too long, so no name server is asked
    with (
        GrpcGateway(
            tmp_path, no_address, nowhere(), scale_to_zero=True, tenants=tenants
        ) as gateway,
        Port(gateway) as port,
    ):
        serving = health_pb2.HealthCheckResponse(status="SERVING").SerializeToString()
        assert port.channel.unary_unary(HEALTH_CHECK)(b"") == serving
        assert port.stub.ServerReady(pb.ServerReadyRequest()).ready
        for path in ("/health/deep", "/models", "/v1/models", "/v2/models/m", "/v2/models/m/ready"):
            gateway.http.get(path, headers=team)
        assert gateway.infer("m", X).status_code == 401
        assert gateway.infer("other", X, team).status_code == 503
        assert gateway.infer("m", X, team | {"X-Priority": "low"}).status_code == 504
        assert (
            gateway.http.post("/v2/models/m/infer", content="{", headers=hasty).status_code == 400
        )
        assert_error(gateway.infer("m", X, hasty), 429, "rate_limited")
        lines = "".join(f"{name}: {value}\r\n" for name, value in team.items())
        with open_request(gateway.port, b"{", "/v2/models/m/infer", 99, lines) as stalled:
            assert b" 504 " in stalled.recv(100)
        assert gateway.metric("replicas_wanted") == 0
        state, sentence = summary(gateway, headers=team)
        assert state == "ok" and sentence.startswith("Scaled to zero")

        assert_error(gateway.infer("m", X, team), 504, "deadline_exceeded", "no Triton")
        assert gateway.metric("replicas_wanted", model="") == 0.01
        with fails("DEADLINE_EXCEEDED", "deadline_exceeded", "no Triton"):
            port.infer(floats("m", [1]), metadata=[(k.lower(), v) for k, v in team.items()])


def test_the_status_says_so_when_no_triton_comes(tmp_path):
    with Gateway(tmp_path, nowhere(), scale_to_zero=True) as gateway:
        for _ in range(3):
            assert gateway.infer("m", X, timeout_ms=20).status_code == 504
        said = "down", "Not working: no Triton came in time for the latest requests."
        wait_for(lambda: summary(gateway) == said)


def test_held_requests_keep_to_the_limits_and_a_hang_up_frees_its_place(tmp_path):
    limits = {"max_queued_requests": 2, "max_queued_bytes": "1MiB"}
    settings = {"limits": limits, "models": {"brief": {"timeout_ms": 50}}}
    with Gateway(tmp_path, nowhere(), scale_to_zero=True, **settings) as gateway:
        assert_error(gateway.infer("brief", X), 504, "deadline_exceeded", "of 50 ms")
        large = {"model": "m", "inputs": {"X": "x" * 600_000}}
        with open_request(gateway.port, large):
            wait_for(lambda: gateway.metric("queued_requests") == 1)
            assert_error(gateway.infer(**large), 429, "overloaded", "max_queued_bytes")
            with open_request(gateway.port, {"model": "n", "inputs": X}):
                wait_for(lambda: gateway.metric("queued_requests") == 2)
                assert_error(gateway.infer("o", X), 429, "overloaded", "max_queued_requests")
        wait_for(lambda: gateway.metric("queued_requests") + gateway.metric("queued_bytes") == 0)


def test_a_held_request_gives_way_to_one_that_matters_more(tmp_path):
    with (
        ThreadPoolExecutor() as pool,
        Gateway(
            tmp_path, nowhere(), scale_to_zero=True, limits={"max_queued_requests": 1}
        ) as gateway,
    ):
        low = pool.submit(gateway.infer, "m", X, {"X-Priority": "low"})
        wait_for(lambda: gateway.metric("queued_requests") == 1)
        with open_request(gateway.port, {"model": "m", "inputs": X}):
            assert_error(low.result(), 429, "overloaded", "max_queued_requests")
            assert_error(gateway.infer("m", X, {"X-Priority": "low"}), 429, "overloaded")
            assert gateway.metric("queued_requests") == 1


def test_a_worker_that_is_late_for_every_scrape_still_shows_its_demand(tmp_path):
    with Gateway(tmp_path, nowhere(), scale_to_zero=True, metrics={"port": free_port()}) as gateway:
        (worker,) = gateway.workers()

        def wanted_while_it_stalls():
            worker.suspend()
            try:
                return gateway.metric("replicas_wanted")
            finally:
                worker.resume()

        assert gateway.infer("m", X, SOON).status_code == 504
        wait_for(wanted_while_it_stalls, 20)


def test_a_request_that_waits_in_vain_is_captured(tmp_path):
    settings = {"aliases": {"price": "old"}, "capture": {"dir": "kept"}}
    settings["models"] = {"price": {"capture": 1}, "m": {"capture": 1}}
    with Gateway(tmp_path, nowhere(), scale_to_zero=True, **settings) as gateway:
        for name in ("price", "m", "made-up"):
            assert gateway.infer(name, X, SOON).status_code == 504
        assert "made-up" not in gateway.scrape()
    assert [each["model"] for each in records(tmp_path / "kept")] == ["old", "m"]


def test_requests_over_their_rate_are_no_demand_when_they_find_no_room_either(tmp_path):
    for name in ("team", "hasty"):
        (tmp_path / name).write_text(f"{name}-key")
    tenants = {
        "team": {"keys_file": "team"},
        "hasty": {"keys_file": "hasty", "requests_per_second": 0.001},
    }
    settings = {"tenants": tenants, "limits": {"max_queued_bytes": "256KiB"}}
    triton = Triton(tmp_path / "triton", {"puppet": models.puppet()})
    hasty, team = {"Authorization": "Bearer hasty-key"}, "Authorization: Bearer team-key\r\n"
    inputs = {"X": [1] * 4000}  # too large for the room that a full budget keeps
    with Gateway(tmp_path, triton, scale_to_zero=True, **settings) as gateway:
        with triton:
            gateway.infer("puppet", inputs, hasty, parameters={"sleep_ms": 300}).raise_for_status()
            wait_for(lambda: gateway.metric("replicas_wanted") not in (0, 0.01))  # its cost
        filling = {"model": "m", "inputs": {"X": "x" * 300_000}}
        with open_request(gateway.port, filling, headers=team):
            wait_for(lambda: gateway.metric("queued_requests") == 1)
            before = gateway.metric("replicas_wanted", model="puppet")
            for _ in range(10):
                assert_error(gateway.infer("puppet", inputs, hasty), 429, "overloaded")
            assert gateway.metric("replicas_wanted", model="puppet") <= before


def test_a_held_request_loads_its_model_on_demand_and_a_broken_one_is_still_unready(tmp_path):
    triton = Triton(
        tmp_path / "triton", {"puppet": models.puppet()}, "--model-control-mode=explicit"
    )
    settings = {"loading": {"on_demand": True}, "health": {"hung_after_ms": 1000}}
    with (
        Gateway(tmp_path, triton, scale_to_zero=True, **settings) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        held = pool.submit(gateway.infer, "puppet", X)
        wait_for(lambda: gateway.metric("queued_requests"))
        with triton:
            assert held.result().status_code == 200
            triton.control("puppet").set("hang")
            gateway.infer("puppet", X, SOON)
            wait_for(lambda: gateway.status("ready") == 503)
        wait_for(lambda: gateway.status("ready") == 200)
