"""The gRPC port under TLS, with several workers and replicas, under gunicorn, and at shutdown."""

import codecs
import contextlib
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import InferenceServerClient
from tritonclient.grpc import service_pb2 as pb

from tests.support.grpc_calls import (
    HEALTH_CHECK,
    GrpcGateway,
    Port,
    details,
    fails,
    floats,
    output,
    request,
)
from tests.support.repository import puppet
from tests.support.servers import COMMAND, Triton, free_port, wait_for

pytestmark = pytest.mark.slow

Health = health_pb2.HealthCheckResponse


def test_tls_and_spans(triton, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = {"cert_file": str(pem), "key_file": str(pem)}
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with GrpcGateway(tmp_path, triton, tls=tls, env=env) as gateway:
        with Port(gateway) as plain, fails("UNAVAILABLE"):
            plain.infer(request("parameters"))
        secure = {"ssl": True, "root_certificates": tmp_path / "ca.pem"}
        with InferenceServerClient(gateway.address, **secure) as client:
            parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            assert client.infer("parameters", [], headers=parent)
        wait_for(lambda: '"rpc.method": "ModelInfer"' in gateway.log())
        assert '"rpc.system.name": "grpc"' in gateway.log()
        assert '"rpc.status_code": "OK"' in gateway.log()
        assert "ab" * 16 in gateway.log() and "http." not in gateway.log()


def test_tls_files_may_begin_with_a_byte_order_mark(triton, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    tls = {}
    for name, pem in (("cert", issued.cert_chain_pems[0]), ("key", issued.private_key_pem)):
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + pem.bytes().replace(b"\n", b"\r\n"))
        tls[f"{name}_file"] = str(tmp_path / name)
    secure = {"ssl": True, "root_certificates": tmp_path / "ca.pem"}
    with (
        GrpcGateway(tmp_path, triton, tls=tls) as gateway,
        InferenceServerClient(gateway.address, **secure) as client,
    ):
        assert client.is_server_ready()


def test_one_connection_uses_every_replica_and_outlives_one(triton, tmp_path):
    with (
        Triton(tmp_path / "second", {"puppet": puppet()}) as second,
        GrpcGateway(tmp_path, triton, second, workers=2) as gateway,
        Port(gateway) as port,
    ):
        message = floats("puppet", [1], sleep_ms=5)
        wait_for(lambda: len({output(x, "PID")[0] for x in port.stream(*[message] * 20)}) == 2)
        second.stop()
        assert all(port.infer(message).outputs for _ in range(10))

        def listening(worker):
            return any(c.laddr.port == gateway.grpc_port for c in worker.net_connections())

        wait_for(lambda: sum(map(listening, gateway.workers())) == 2)


def test_without_a_triton_it_is_live_but_not_ready(tmp_path):
    gateway = GrpcGateway(tmp_path, f"127.0.0.1:{free_port()}").start(ready=False)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(Port(stack.push(gateway)))
        check = health_pb2_grpc.HealthStub(port.channel).Check
        assert check(health_pb2.HealthCheckRequest()).status == Health.NOT_SERVING
        assert check(health_pb2.HealthCheckRequest(service="liveness")).status == Health.SERVING
        with Port(gateway) as other, other.stalled(HEALTH_CHECK, 4):
            live = check(health_pb2.HealthCheckRequest(service="liveness"))
            assert live.status == Health.SERVING
        assert port.stub.ServerLive(pb.ServerLiveRequest()).live
        assert not port.stub.ServerReady(pb.ServerReadyRequest()).ready
        with fails("UNAVAILABLE", "unavailable") as trailers:
            port.infer(floats("puppet", [1]))
        assert trailers["retry-after"] == "1"


def test_a_port_in_use_stops_the_start():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        ports = [f"--port={free_port()}", f"--grpc-port={taken.getsockname()[1]}"]
        run = subprocess.run(
            [*COMMAND, "serve", *ports], capture_output=True, text=True, timeout=60
        )
    assert run.returncode == 1 and "choose another with --grpc-port" in run.stderr


def test_under_gunicorn_it_serves_and_drains(triton, tmp_path):
    gateway = GrpcGateway(tmp_path, triton)
    gateway.command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2"]
    gateway.command += ["-k", "uvicorn_worker.UvicornWorker", f"--bind=127.0.0.1:{gateway.port}"]
    gateway.command += ["gateway.app:create_app()"]
    with gateway, Port(gateway) as port:
        call = port.stub.ModelInfer.future(floats("puppet", [4], id="unicorn", sleep_ms=1000))
        wait_for(lambda: "unicorn" in triton.control("puppet").lines())
        assert gateway.stop() == 0
        assert output(call.result(), "Y") == [4]


def test_shutdown_finishes_what_was_accepted_and_says_what_was_not(triton, tmp_path):
    shutdown = {"delay_ms": 500, "timeout_ms": 2000}
    with (
        GrpcGateway(tmp_path, triton, shutdown=shutdown) as gateway,
        Port(gateway) as port,
        port.open_stream() as (_, idle),
        port.open_stream() as (send, busy),
    ):
        watch = health_pb2_grpc.HealthStub(port.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == Health.SERVING
        send(request("counter", id="ends", count=10, pause_ms=100))
        send(request("counter", id="endless", stall_at=0))
        next(busy)
        gateway.process.terminate()
        assert [each.status for each in watch] == [Health.NOT_SERVING]
        with fails("UNAVAILABLE", "unavailable", "did not run"):
            next(idle)
        rest = []
        with fails("UNAVAILABLE", "unavailable"):
            rest.extend(busy)
        assert [item.infer_response.id for item in rest] == ["ends"] * 9 + ["endless"]
        assert details(rest[-1])["code"] == "replica_lost"
        assert gateway.process.wait(30) == 0
    assert all(json.loads(line)["level"] != "error" for line in gateway.log().splitlines())


def test_busy_callers_move_to_another_gateway_without_an_error(triton, grpc_gateway, tmp_path):
    def call_until_done(port):
        while not done.is_set():
            port.infer(floats("signs", [1]), timeout=60)

    done = threading.Event()
    with GrpcGateway(tmp_path, triton) as first, ThreadPoolExecutor(16) as pool:
        both = SimpleNamespace(address=f"ipv4:{first.address},{grpc_gateway.address}")
        before = grpc_gateway.metric("requests_total", model="signs")
        with Port(both) as port:
            callers = [pool.submit(call_until_done, port) for _ in range(16)]
            try:
                wait_for(lambda: first.metric("requests_total") > 200)
                assert first.stop() == 0
                wait_for(lambda: grpc_gateway.metric("requests_total", model="signs") > before)
            finally:
                done.set()
            assert [caller.exception() for caller in callers] == [None] * 16
