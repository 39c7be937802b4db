"""A frozen Triton gets no cancellation, which could crash it as it resumes."""

import contextlib
import socket
import threading

import pytest

from tests.health import faults, lifelike
from tests.support.repository import puppet
from tests.support.servers import Gateway, Triton, free_port, wait_for

pytestmark = pytest.mark.slow

_PREFACE, _HEADERS, _RST_STREAM = 24, 1, 3


class Tap:
    """Passes connections on, and notes the kind of each HTTP/2 frame that goes to Triton."""

    def __init__(self, triton):
        self.kinds, self.has_deadline = [], False
        self.listener = socket.create_server(("127.0.0.1", port := free_port()))
        self.address = f"127.0.0.1:{port}"
        threading.Thread(target=self._accept, args=[triton.grpc_port], daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", port))
                for copy, ends in (self._copy_frames, (near, far)), (self._copy, (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(65536):
                target.sendall(data)

    def _copy_frames(self, source, target):
        with contextlib.suppress(OSError), source, source.makefile("rb") as frames:
            target.sendall(frames.read(_PREFACE))
            while head := frames.read(9):
                target.sendall(head + (body := frames.read(int.from_bytes(head[:3]))))
                self.kinds.append(head[3])
                self.has_deadline |= head[3] == _HEADERS and b"grpc-timeout" in body


def test_calls_are_given_up_and_cancelled_only_once_it_answers_again(tmp_path):
    with Triton(tmp_path / "triton", {"vllm": lifelike.VLLM, "m": puppet()}) as triton:
        tap = Tap(triton)
        with tap.listener, Gateway(tmp_path, tap) as gateway:
            with lifelike.long_stream(gateway, "vllm") as events, lifelike.frozen(triton):
                tap.kinds.clear()
                assert gateway.http.get("/v2/models/m/stats").status_code == 503
                assert list(events)[-1][1]["code"] == "replica_lost"
                calls = tap.kinds.count(_HEADERS)
                wait_for(lambda: tap.kinds.count(_HEADERS) >= calls + 4)
                assert _RST_STREAM not in tap.kinds
            wait_for(lambda: _RST_STREAM in tap.kinds and not gateway.metric("inflight_requests"))
            wait_for(lambda: gateway.infer("m", faults.X).status_code == 200)
        assert not tap.has_deadline
