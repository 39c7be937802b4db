import asyncio
import http.client
import json

import aiohttp
import pytest

from tests.support.client import assert_error, events, open_request
from tests.support.servers import Gateway, wait_for

SSE = {"Accept": "text/event-stream"}
SSE_LINE = "Accept: text/event-stream\r\n"


@pytest.fixture(scope="module")
def tuned(triton, tmp_path_factory):
    settings = {
        "heartbeat_ms": 50,
        "models": {"counter": {"cancel": False}},
        "limits": {"max_collected_bytes": 10_000},
    }
    with Gateway(tmp_path_factory.mktemp("tuned"), triton, **settings) as server:
        yield server


def stream(gateway, parameters, **fields):
    return gateway.infer("counter", headers=SSE, parameters=parameters, **fields)


def test_each_response_is_an_event_and_the_end_is_marked(gateway):
    reply = stream(gateway, {"count": 2, "tag": "a\n\nb"}, id="s")
    head = {"id": "s", "model": "counter", "version": "1"}
    assert list(events(reply.iter_lines())) == [
        (None, {**head, "outputs": {"N": [0], "TAG": ["a\n\nb"]}}),
        (None, {**head, "outputs": {"N": [1], "TAG": ["a\n\nb"]}}),
        ("done", {"responses": 2}),
    ]
    assert reply.headers["x-accel-buffering"] == "no"
    assert list(events(stream(gateway, {"count": 0}).iter_lines())) == [("done", {"responses": 0})]


def test_without_that_header_they_are_collected_up_to_a_limit(gateway, tuned):
    responses = gateway.infer("counter_in", {"COUNT": 3}).json()["responses"]
    assert [response["outputs"]["N"] for response in responses] == [[0], [1], [2]]
    assert gateway.infer("counter_in", {"COUNT": 0}).json() == {"responses": []}
    reply = tuned.infer("counter_in", {"COUNT": 10**6})
    assert_error(reply, 413, "too_large", "limits.max_collected_bytes")


def test_routes_that_take_one_response_say_so(gateway):
    reply = gateway.http.post("/v2/models/counter/infer", json={})
    assert_error(reply, 400, "invalid_request", "decoupled")
    reply = gateway.http.post("/v2/models/counter/generate", json={"count": 2})
    assert_error(reply, 502, "model_error", "exactly 1 response")


def test_an_early_error_has_its_status_and_a_later_one_is_the_last_event(gateway):
    assert_error(stream(gateway, {"priority": "high"}), 400, "invalid_request", "priority")
    assert_error(stream(gateway, {"fail_at": 0}), 502, "model_error", "as ordered")
    *good, (name, error) = events(stream(gateway, {"count": 5, "fail_at": 2}).iter_lines())
    assert (len(good), name, error["code"]) == (2, "error", "model_error")
    assert error.keys() == {"error", "code", "request_id"}


def test_the_deadline_bounds_each_gap_and_not_the_whole_or_the_callers_reading(gateway):
    body = {"model": "counter", "parameters": {"count": 30, "padding": 500_000}, "timeout_ms": 1500}
    with (
        open_request(gateway.port, body, headers=SSE_LINE) as connection,
        http.client.HTTPResponse(connection) as unread,
    ):
        unread.begin()
        reply = stream(gateway, {"count": 20, "pause_ms": 100}, timeout_ms=1500)
        assert list(events(reply.iter_lines()))[-1] == ("done", {"responses": 20})
        assert list(events(unread.read().decode().splitlines()))[-1] == ("done", {"responses": 30})
    assert_error(stream(gateway, {"pause_ms": 1000}, timeout_ms=100), 504, "deadline_exceeded")
    reply = stream(gateway, {"count": 2, "stall_at": 1}, timeout_ms=1000)
    assert [data.get("code") for _, data in events(reply.iter_lines())] == [
        None,
        "deadline_exceeded",
    ]


def test_an_idle_stream_carries_heartbeats(tuned):
    assert "\n\n: heartbeat\n\n" in stream(tuned, {"count": 2, "pause_ms": 500}).text


def test_hanging_up_cancels_unless_the_model_is_set_not_to(triton, gateway, tuned):
    for server, count, ending in ((gateway, 10**6, "cancelled"), (tuned, 100, "finished")):
        body = {"model": "counter", "id": ending, "parameters": {"count": count, "pause_ms": 10}}
        with open_request(server.port, body, headers=SSE_LINE) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda line=f"{ending}:{ending}": line in triton.control("counter").lines())
        wait_for(lambda server=server: server.metric("inflight_requests") == 0)


def test_a_slow_reader_costs_bounded_memory_and_keeps_its_permit(triton, gateway):
    (worker,) = gateway.workers()
    before = worker.memory_info().rss
    body = {"model": "counter", "id": "slow", "parameters": {"count": 2000, "padding": 100_000}}
    with open_request(gateway.port, body, headers=SSE_LINE):
        wait_for(lambda: "slow:finished" in triton.control("counter").lines())
        assert stream(gateway, {"count": 3}).text.count("data:") == 4
        assert gateway.metric("inflight_requests", model="counter") >= 1
        assert worker.memory_info().rss - before < 60 * 2**20  # of 200 MB
    wait_for(lambda: gateway.metric("inflight_requests") == 0)


def test_an_unread_reply_counts_against_the_budget(gateway):
    body = {"model": "counter", "parameters": {"count": 30, "padding": 500_000}}
    with open_request(gateway.port, body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert gateway.metric("queued_bytes") > 30 * 500_000
    wait_for(lambda: gateway.metric("queued_bytes") == 0)


async def many_streams(url, model, count):
    async def client(session, number):
        for index in range(count):
            tag, dropped = f"{number}-{index}", index % 5 == 4
            body = {"model": model, "parameters": {"tag": tag, "pause_ms": dropped * 3}}
            body["parameters"]["count"] = 6
            body["inputs"] = {"COUNT": 6} if model == "counter_in" else {}
            seen = []
            async with session.post(f"{url}/infer", json=body, headers=SSE) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: "):
                        seen.append(json.loads(line[6:]).get("outputs", "end"))
                    if dropped and len(seen) == 3:
                        reply.close()
                        break
            expected = [{"N": [n], "TAG": [tag]} for n in range(6)]
            assert seen == (expected[:3] if dropped else [*expected, "end"])

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session, number) for number in range(10)))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["counter", "counter_in"])
def test_a_thousand_streams_with_every_fifth_dropped(triton, gateway, model):
    (worker,) = gateway.workers()
    asyncio.run(many_streams(gateway.url, model, 10))
    wait_for(lambda: gateway.metric("inflight_requests") == 0)
    tasks, memory = gateway.metric("event_loop_tasks"), worker.memory_info().rss
    asyncio.run(many_streams(gateway.url, model, 100))
    wait_for(lambda: gateway.metric("inflight_requests") == gateway.metric("queued_bytes") == 0)
    wait_for(lambda: gateway.metric("event_loop_tasks") <= tasks)
    assert worker.memory_info().rss - memory < 16 * 2**20
    assert triton.process.poll() is None and gateway.status("ready") == 200
