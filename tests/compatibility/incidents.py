"""Takes one gateway through every kind of failure, and keeps what it replied and reported.

No step waits on a metric or an error's code, so a renamed one fails its own check, and at once.
"""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace

import httpx

from tests.compatibility.collector import collector
from tests.compatibility.record import FOLDER
from tests.support import repository as models
from tests.support.client import open_request
from tests.support.servers import Gateway, Triton, wait_for

X = {"X": [1]}
KEY = "Bearer first-key"
MAX_QUEUED = 4
# Triton holds a lone request back for a fuller batch, and by then it has expired.
EXPIRING = """max_batch_size: 8 dynamic_batching {
  max_queue_delay_microseconds: 50000 default_queue_policy { default_timeout_microseconds: 1 }
}"""
SPARE_MODELS = {
    "puppet": models.puppet(),
    "patient": models.puppet(),
    "impatient": models.puppet(),
    "expiring": models.puppet(EXPIRING),
}
ONE_AT_A_TIME = {"probe": "off", "max_inflight": 1, "hung_after_ms": 600_000}
SETTINGS = {
    "auth": {"api_keys_file": str(FOLDER / "keys.txt")},
    "limits": {
        "max_body_bytes": 6 * 10**6,
        "max_queued_bytes": 8 * 10**6,
        "max_queued_requests": MAX_QUEUED,
        "upload_timeout_ms": 2000,
    },
    "models": {
        "patient": ONE_AT_A_TIME,
        "impatient": {**ONE_AT_A_TIME, "max_queue_ms": 1},
        "expiring": {"probe": "off"},
        "puppet": {"probe": "off"},  # one that hung would keep requests from the model
    },
}


def run(triton, folder):
    """`triton` is left as it was; a spare one is made to hang, and then killed."""
    with (
        ThreadPoolExecutor(16) as pool,
        Triton(folder / "spare", SPARE_MODELS) as spare,
        collector() as (url, spans),
        Gateway(
            folder, triton, spare, env={"OTEL_EXPORTER_OTLP_ENDPOINT": url}, **SETTINGS
        ) as gateway,
    ):
        gateway.http.headers["Authorization"] = KEY
        wait_for(lambda: all(gateway.infer(name, X).is_success for name in ("patient", "puppet")))
        _successes(gateway)
        replies = _mistakes(gateway)
        uploads = [pool.submit(_announce_upload, gateway, 5 * 10**6) for _ in range(2)]
        replies["a deadline out of reach"] = _deadline_out_of_reach(gateway, pool)
        _until_lines_are_skipped(gateway)
        replies["a stalled upload"], replies["too many bytes"] = sorted(
            (upload.result() for upload in uploads), key=lambda reply: reply.status_code
        )
        _output_that_outgrows_its_slot(gateway)
        replies |= _hang_and_die(gateway, spare, pool)
        metrics = gateway.http.get("/metrics").text
    return SimpleNamespace(replies=replies, metrics=metrics, log=gateway.log_lines(), spans=spans)


def _successes(gateway):
    gateway.infer("puppet", X, {"X-Request-Id": "fine"})
    for action in ("infer", "generate", "generate_stream"):
        gateway.http.post(f"/v2/models/parameters/{action}", json={"inputs": []})


def _mistakes(gateway):
    return {
        "a bad value": gateway.infer("puppet", {"X": ["text"]}),
        "a wrong method": gateway.http.get("/infer"),
        "no key": gateway.infer("puppet", X, {"Authorization": ""}),
        "a change to the server": gateway.http.post("/v2/repository/models/puppet/unload"),
        "an unknown model": gateway.infer("nothing"),
        "an unknown route": gateway.http.get("/nothing"),
        "a large body": _announce_upload(gateway, 7 * 10**6),
        "a model that raises": gateway.infer("puppet", X, parameters={"fail": "as ordered"}),
        "a refusal by Triton's queue": gateway.infer("expiring", X),
        "a model's own NOT_FOUND on /infer": gateway.infer(
            "puppet", X, parameters={"status": "NOT_FOUND"}
        ),
        **{
            f"a model's own {status} on /v2": gateway.http.post(
                "/v2/models/puppet/generate", json={**X, "status": status}
            )
            for status in ("NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS")
        },
    }


def _announce_upload(gateway, length):
    """The reply to headers that no body follows."""
    headers = f"Authorization: {KEY}\r\n"
    with (
        open_request(gateway.port, b"", "/infer?model=puppet", length, headers) as connection,
        http.client.HTTPResponse(connection) as reply,
    ):
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def _deadline_out_of_reach(gateway, pool):
    """Too few callers to fill the queue. On a busy machine, the reason may be `cpu` at first."""
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            gateway.infer("patient", X, parameters={"sleep_ms": 50})

    def refusal():
        reply = gateway.infer("patient", X, timeout_ms=40)
        refused = reply.status_code not in (200, 504)
        return refused and gateway.metric("shed_total", reason="deadline") and reply

    callers = [pool.submit(keep_busy) for _ in range(MAX_QUEUED - 1)]
    try:
        return wait_for(refusal)
    finally:
        done.set()
        for caller in callers:
            caller.result()


def _until_lines_are_skipped(gateway):
    def logged():
        return gateway.infer("nothing").headers["x-request-id"] in gateway.log()

    wait_for(lambda: not logged(), every=0)
    wait_for(logged)


def _output_that_outgrows_its_slot(gateway):
    for positive in (40_000, 100_000):
        gateway.infer("signs", {"X": [1] * positive + [0] * (100_000 - positive)})


def _hang_and_die(gateway, spare, pool):
    def inside(model, name):
        return name in spare.control(model).lines()

    for model in ("patient", "impatient"):
        spare.control(model).set("hang")
    lost = pool.submit(gateway.infer, "patient", X, id="lost")
    body = {"model": "impatient", "inputs": X, "id": "abandoned"}
    headers = f"Authorization: {KEY}\r\nX-Request-Id: abandoned\r\n"
    with open_request(gateway.port, body, headers=headers):
        wait_for(lambda: inside("patient", "lost") and inside("impatient", "abandoned"))
        replies = {"a long wait": gateway.infer("impatient", X)}
    wait_for(lambda: "abandoned" in gateway.log())

    slow = {"inputs": {}, "parameters": {"stall_at": 0}}
    replies |= {
        "a short X-Timeout-Ms": gateway.infer("counter", headers={"X-Timeout-Ms": "200"}, **slow),
        "a short timeout_ms": gateway.infer("counter", timeout_ms=200, **slow),
        "a short ?timeout_ms": gateway.http.post("/infer?model=counter&timeout_ms=200", json=slow),
    }
    waiting = [pool.submit(gateway.infer, "patient", X) for _ in range(MAX_QUEUED + 1)]
    replies["a full queue"] = next(as_completed(waiting)).result()

    retried = _request_inside_spare(gateway, spare, pool)
    spare.stop()
    retried.result()
    replies["a killed replica"] = lost.result()
    wait_for(lambda: gateway.status("ready") != 200)
    replies["no replica"] = gateway.infer("patient", X)
    replies["not ready"] = gateway.http.get("/health/ready")
    return replies


def _request_inside_spare(gateway, spare, pool):
    """Both replicas have `puppet`, so it may take several requests."""

    def arrived():
        return "retried" in spare.control("puppet").lines()

    def send():
        future = pool.submit(gateway.infer, "puppet", X, id="retried")
        wait_for(lambda: future.done() or arrived(), every=0.005)
        return arrived() and future

    spare.control("puppet").set("hang")
    return wait_for(send)
