"""The same bytes go to Triton's own port and to the gateway."""

import http.client
import json
import socket

import pytest

from tests.support.client import SharedFile, events
from tests.support.servers import Gateway, wait_for

PATH = "/v2/models/puppet/infer"
STREAM = "/v2/models/counter/generate_stream"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
EXPECT = "Expect: 100-continue\r\n"
KEEP_ALIVE = "Connection: keep-alive\r\n"


def body(x=7, **fields):
    tensor = {"name": "X", "datatype": "FP32", "shape": [1], "data": [x]}
    return json.dumps({"inputs": [tensor], **fields})


def post(content=None, headers="", target=PATH, version="1.1"):
    content = content or body()
    head = f"POST {target} HTTP/{version}\r\nHost: t\r\nContent-Length: {len(content)}\r\n"
    return f"{head}{headers}\r\n{content}"


def chunked(headers="", trailers="", extension=""):
    chunks = "".join(f"{len(part):x}{extension}\r\n{part}\r\n" for part in (body()[:9], body()[9:]))
    head = f"POST {PATH} HTTP/1.1\r\nHost: t\r\nTransfer-Encoding: chunked\r\n"
    return f"{head}{headers}\r\n{chunks}0\r\n{trailers}\r\n"


class Caller:
    def __init__(self, port, text=""):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self._replies = SharedFile(self.socket)
        self.send(text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.release()
        self.socket.close()

    def send(self, text):
        self.socket.sendall(text.encode())

    def send_and_half_close(self, text):
        """In one packet, so that no delay of this process can part the two."""
        self.socket.sendall(text.encode(), socket.MSG_MORE)
        self.socket.shutdown(socket.SHUT_WR)

    def reply(self):
        reply = http.client.HTTPResponse(self._replies)
        reply.begin()
        return reply

    def answer(self):
        """The value of Y, or else the status."""
        reply = self.reply()
        content = json.loads(reply.read() or "{}")
        outputs = {output["name"]: output.get("data") for output in content.get("outputs", ())}
        return (outputs.get("Y") or [reply.status])[0]

    def rest(self):
        return self._replies.read()


@pytest.fixture(params=["triton", "gateway"])
def port(request, triton, gateway):
    return triton.http_port if request.param == "triton" else gateway.port


ON_BOTH = {
    "expect": post(headers=EXPECT),
    "HTTP/1.0": post(version="1.0"),
    "chunks": chunked(),
    "trailer": chunked(trailers="X-Checksum: 1\r\n"),
    "a trailer is no header": chunked(trailers="Content-Encoding: gzip\r\nX-Timeout-Ms: x\r\n"),
    "h2c": post(headers=H2C),
    "h2c and chunks": chunked(H2C),
    "h2c and expect": post(headers=H2C + EXPECT),
    "absolute target": post(target=f"http://t:80{PATH}?a=b"),
    "odd query": post(target=PATH + '?a={"b"|%zz}'),
    "no host": post().replace("Host: t\r\n", ""),
    "two spaces": post().replace("POST ", "POST  "),
    "empty and UTF-8 headers": post(headers="A:\r\nB: é\r\n"),
    "a C string": post(body() + "\0"),
    "bytes after close": post(headers="Connection: close\r\n") + "stray",
}
ONLY_HERE = {
    "leading CRLF": "\r\n" + post(),
    "chunk extension": chunked(extension=";a=b"),
}
ONLY_ON_TRITON = {
    "two lengths": post(headers=f"Content-Length: {len(body())}\r\n"),
    "length and chunks": chunked(f"Content-Length: {len(body())}\r\n"),
    "length and identity": post(headers="Transfer-Encoding: identity\r\n"),
    "space before a colon": post(headers="A : b\r\n"),
    "control character": post(headers="A: \x01\r\n"),
    "unescaped URL": post(target=f"{PATH}?a=é"),
    "HTTP/1.2": post(version="1.2"),
}


@pytest.mark.parametrize("name", ON_BOTH)
def test_what_triton_answers_is_answered(port, name):
    with Caller(port, ON_BOTH[name]) as caller:
        assert caller.answer() == 7


@pytest.mark.parametrize("name", ONLY_HERE)
def test_so_is_other_valid_http(gateway, name):
    with Caller(gateway.port, ONLY_HERE[name]) as caller:
        assert caller.answer() == 7


@pytest.mark.parametrize("name", ONLY_ON_TRITON)
def test_invalid_http_is_refused_with_its_cause_though_triton_takes_it(triton, gateway, name):
    with Caller(triton.http_port, ONLY_ON_TRITON[name]) as caller:
        assert caller.answer() == 7
    with Caller(gateway.port, ONLY_ON_TRITON[name]) as caller:
        reply = caller.reply()
        assert reply.status == 400
        assert "not a valid HTTP/1.1 request: " in json.loads(reply.read())["error"]


SMUGGLED = "GET /v2/health/live HTTP/1.1\r\n\r\n"
AMBIGUOUS = {
    "chunks and then length": chunked("Content-Length: 0\r\n"),
    "chunks, length and h2c": chunked(H2C + "Content-Length: 0\r\n"),
    "length and an empty coding": post(headers="Transfer-Encoding:\r\n"),
    "chunks in HTTP/1.0": chunked(KEEP_ALIVE).replace("HTTP/1.1", "HTTP/1.0"),
    "chunks twice": chunked("Transfer-Encoding: chunked\r\n"),
    "another coding first": chunked().replace("chunked", "gzip, chunked"),
    "another coding last": chunked(H2C).replace("chunked", "chunked, identity"),
    "folded coding": chunked().replace(": chunked", ": x\r\n chunked"),
    "folded length": post().replace("Length: ", "Length: 0\r\n "),
    "signed length": post().replace("Length: ", "Length: +"),
    "list of lengths": post().replace("Length: ", "Length: 0, "),
    "length past 64 bits": post().replace("Length: ", "Length: 184467440737095516"),
    "bare LF in the head": post(headers="A: b\nC: d\r\n"),
    "bare LF ends the head": "GET /v2 HTTP/1.1\r\nA: b\r\n\n",
    "bare CR in the head": post(headers="A: b\rC: d\r\n"),
    "bare LF in an extension": chunked(extension=";a\nb"),
    "bare LF after a chunk": chunked().replace("\r\n0\r\n", "\n0\r\n"),
    "bare LF ends the chunks": chunked()[:-2] + "\n",
    "chunk longer than its size": chunked().replace("\r\n9\r\n", "\r\n8\r\n"),
    "prefixed chunk size": chunked().replace("\r\n9\r\n", "\r\n0x9\r\n"),
    "HTTP/0.9": "GET /v2\r\n\r\n",
    "HTTP/2.0": post(version="2.0"),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_nothing_is_read_after_a_request_whose_end_is_in_doubt(gateway, name):
    with Caller(gateway.port, AMBIGUOUS[name] + SMUGGLED) as caller:
        assert [caller.answer(), caller.rest()] == [400, b""]


@pytest.mark.parametrize("target", ["/nowhere", "/v2/models/absent/infer"])
def test_nor_after_one_that_got_no_leave_to_send_its_body(gateway, target):
    with Caller(gateway.port, post(SMUGGLED, EXPECT, target).removesuffix(SMUGGLED)) as caller:
        assert caller.answer() == 404
        caller.send(SMUGGLED * 2)
        assert caller.rest() == b""


@pytest.mark.parametrize(
    "first",
    [
        post(headers=H2C),
        post(headers=KEEP_ALIVE, version="1.0"),
        post() + "\r\n",
        post(target="/v2/health/live").replace("POST", "GET"),
    ],
    ids=["h2c", "HTTP/1.0 keep-alive", "trailing CRLF", "GET with a body"],
)
def test_the_connection_serves_another_request(gateway, first):
    with Caller(gateway.port, first) as caller:
        reply = caller.reply()
        assert (reply.status, reply.will_close) == (200, False)
        assert ("1.0" in first) == (reply.headers["Connection"] == "keep-alive")
        reply.read()
        caller.send(post(body(8)))
        assert caller.answer() == 8


@pytest.mark.parametrize(
    "text", [post(version="1.0"), post("{}", KEEP_ALIVE, STREAM, "1.0")], ids=["plain", "stream"]
)
def test_any_other_http_1_0_connection_is_closed(gateway, text):
    with Caller(gateway.port, text) as caller:
        assert caller.reply().headers["Connection"] == "close"
        assert caller.rest()


def test_a_stream_to_an_http_1_0_caller_has_no_chunks(gateway):
    with Caller(gateway.port, post('{"count": 3}', target=STREAM, version="1.0")) as caller:
        head, _, content = caller.rest().decode().partition("\r\n\r\n")
    assert "transfer-encoding" not in head and "\r" not in content
    assert [data["N"] for _, data in events(content.split("\n"))] == [0, 1, 2]


def test_pipelined_requests_are_answered_in_order(gateway):
    slow = post(body(1, parameters={"sleep_ms": 100}))
    with Caller(gateway.port, slow + post(body(2), H2C) + chunked() + post(body(4))) as caller:
        assert [caller.answer() for _ in range(4)] == [1, 2, 7, 4]


@pytest.mark.parametrize("stray", ["\0", "}", "stray\r\n\r\n"])
def test_a_request_is_answered_before_the_stray_bytes_after_it(port, stray):
    with Caller(port, post() + stray) as caller:
        assert caller.answer() == 7


@pytest.mark.parametrize(
    ("bad", "status"),
    [
        ("\x01" * 1_000_000, 400),
        (chunked().replace("\r\n0\r\n", "\r\nz\r\n"), 400),
        ("CONNECT t:80 HTTP/1.1\r\n\r\n", 400),
        (post(headers=f"A: {'a' * 70_000}\r\n"), 413),
    ],
    ids=["long", "broken chunk", "CONNECT", "long head"],
)
@pytest.mark.parametrize("good", [0, 1, 3])
def test_what_is_no_request_is_refused_in_its_turn(gateway, good, bad, status):
    logged = len(gateway.log())
    with Caller(gateway.port, "".join(post(body(x)) for x in range(good)) + bad) as caller:
        assert [caller.answer() for _ in range(good + 1)] == [*range(good), status]
        assert caller.rest() == b""
    assert "Traceback" not in gateway.log()[logged:]


@pytest.mark.parametrize("half_close", [False, True])
def test_neither_stray_bytes_nor_a_half_close_cut_a_stream_short(gateway, half_close):
    with Caller(gateway.port, post('{"count": 5, "pause_ms": 50}', target=STREAM)) as caller:
        reply = caller.reply()
        (caller.send_and_half_close if half_close else caller.send)("\0")
        assert [data["N"] for _, data in events(reply.read().decode().split("\n"))] == [*range(5)]


@pytest.mark.parametrize("sleep_ms", [0, 600])
def test_a_caller_that_half_closes_is_answered(port, sleep_ms):
    with Caller(port) as caller:
        caller.send_and_half_close(post(body(parameters={"sleep_ms": sleep_ms})) + post(body(8)))
        assert [caller.answer(), caller.answer(), caller.rest()] == [7, 8, b""]


def test_also_with_a_stream_a_long_reply_or_half_a_request_more(gateway):
    with Caller(gateway.port) as caller:
        stream = post('{"count": 3, "padding": 2000000}', target=STREAM)
        caller.send_and_half_close(stream + post() + post()[:-5])
        assert len(list(events(caller.reply().read().decode().split("\n")))) == 3
        assert [caller.answer(), caller.rest()] == [7, b""]


@pytest.fixture
def hung(triton, gateway):
    control = triton.control("puppet")
    control.set("hang")
    yield control
    control.clear("hang")
    wait_for(lambda: gateway.infer("puppet", {"X": [1]}).status_code == 200)


def test_also_while_its_request_runs(gateway, hung):
    with Caller(gateway.port, post(body(id="late"))) as caller:
        wait_for(lambda: "late" in hung.lines())
        caller.socket.shutdown(socket.SHUT_WR)
        assert caller.socket.recv(1, socket.MSG_PEEK) == b"H"  # the first probe
        hung.clear("hang")
        assert [caller.answer(), caller.rest()] == [7, b""]


@pytest.mark.parametrize("half_close_first", [False, True])
def test_a_hang_up_is_still_noticed_before_there_is_a_reply(gateway, hung, half_close_first):
    def cancelled():
        return gateway.metric("requests_total", model="puppet", code="cancelled")

    before, name = cancelled(), f"leaves-{half_close_first}"
    with Caller(gateway.port) as caller:
        (caller.send_and_half_close if half_close_first else caller.send)(post(body(id=name)))
        wait_for(lambda: name in hung.lines())
        assert cancelled() == before
    wait_for(lambda: cancelled() == before + 1, timeout=8)  # before the model counts as hung


def test_and_in_a_stream_that_has_gone_quiet(triton, tmp_path):
    content = '{"id": "quiet", "count": 2, "stall_at": 1}'
    with Gateway(tmp_path, triton, heartbeat_ms=600_000) as gateway:  # a write would show it too
        with Caller(gateway.port, post(content, target=STREAM)) as caller:
            assert caller.reply().read1().startswith(b"data: ")
        wait_for(lambda: "quiet:cancelled" in triton.control("counter").lines(), timeout=30)
