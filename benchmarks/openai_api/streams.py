"""The gateway's CPU for each token of a streamed chat, and the time that it adds to the first.

The CPU time is that of the whole requests, with their templates. For the first token, one more
caller asks for a single one, in turn from the gateway and from Triton's own generate_stream.
"""

import contextlib
import http.client
import json
import selectors
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measure import cpu_seconds, met, print_table
from tests.support.client import open_request
from tests.support.servers import wait_for

STREAMS, TOKENS = 200, 100
QUESTION = "Describe the sea, as a sailor would to a child who has never seen it."
CHAT = "/v1/chat/completions"


def chat(tokens):
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": "engine", "messages": messages, "max_tokens": tokens, "stream": True}
    return json.dumps(request | {"stop": ["\nUser:"]})


def first_token_ms(connection, path, body):
    began = time.perf_counter()
    connection.request("POST", path, body)
    response = connection.getresponse()
    line = response.readline()
    took = time.perf_counter() - began
    if b"word" not in line + response.read():
        raise RuntimeError(f"{path} gave no token: {line!r}")
    return 1000 * took


def first_tokens(triton, gateway, goes_on):
    """The times at Triton's port, and at the gateway's."""
    generate = {"text_input": QUESTION, "stream": True, "sampling_parameters": '{"max_tokens": 1}'}
    sides = (
        (triton.http_port, "/v2/models/engine/generate_stream", json.dumps(generate)),
        (gateway.port, CHAT, chat(1)),
    )
    times = [], []
    with contextlib.ExitStack() as stack:
        connections = [http.client.HTTPConnection("127.0.0.1", side[0]) for side in sides]
        for connection in connections:
            stack.callback(connection.close)
        while goes_on():
            for found, connection, (_, path, body) in zip(times, connections, sides, strict=True):
                found.append(first_token_ms(connection, path, body))
                time.sleep(0.013)  # out of step with the model
    return times


def read_streams(port):
    """Opens them all, and checks each whole answer. Plain sockets leave the most CPU to others."""
    answers = []
    with selectors.DefaultSelector() as selector:
        for _ in range(STREAMS):
            connection = open_request(port, chat(TOKENS).encode(), CHAT)
            selector.register(connection, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            for (connection, _, _, answer), _ in selector.select():
                answer += (data := connection.recv(2**16))
                if not data or answer.endswith((b"\r\n0\r\n\r\n", b"}}")):
                    selector.unregister(connection).fileobj.close()
                    answers.append(answer)
    for answer in answers:
        if answer.count(b"word") != TOKENS or b"data: [DONE]" not in answer:
            raise RuntimeError(f"a stream was not whole: {answer[-300:]!r}")


def latency_row(title, direct, through):
    medians = [statistics.median(times) for times in (direct, through)]
    slowest = [statistics.quantiles(times, n=20)[-1] for times in (direct, through)]
    cells = [f"{a:.1f} ({b:.1f})" for a, b in zip(medians, slowest, strict=True)]
    return [title, *cells, f"{medians[1] - medians[0]:.1f}"]


def run(triton, gateway, options):
    def for_seconds(seconds):
        until = time.monotonic() + seconds
        return lambda: time.monotonic() < until

    def all_are_running():
        return gateway.metric("inflight_requests", model="engine") >= STREAMS

    first_tokens(triton, gateway, for_seconds(1))  # loads the tokenizer
    rows = [latency_row("None", *first_tokens(triton, gateway, for_seconds(4)))]
    with ProcessPoolExecutor(1) as pool:
        reading = pool.submit(read_streams, gateway.port)
        wait_for(all_are_running, every=0.2)
        rows.append(latency_row(STREAMS, *first_tokens(triton, gateway, for_seconds(3))))
        reading.result()

    family, rates, costs = gateway.family(), [], []
    for _ in range(options.rounds):
        began, cpu = time.monotonic(), cpu_seconds(family)
        read_streams(gateway.port)
        costs.append(1000 * (cpu_seconds(family) - cpu) / (STREAMS * TOKENS))
        rates.append(STREAMS * TOKENS / (time.monotonic() - began))
    cost = f"{statistics.median(costs):.3f} ({min(costs):.3f} to {max(costs):.3f})"
    print_table(
        ["Streams", "Tokens a second", "Gateway CPU for each token, ms", "Under 0.2 ms"],
        [[STREAMS, f"{statistics.median(rates):,.0f}", cost, met(statistics.median(costs) < 0.2)]],
        f"Streamed chat, {TOKENS} tokens in each answer",
    )
    head = ["Other streams", "Triton's port, ms", "The gateway, ms", "Added, ms"]
    print_table(head, rows, "Time to the first token: median (95th percentile)")
