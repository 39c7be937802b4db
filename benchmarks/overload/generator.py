"""A load generator on raw asyncio protocols, light enough to share cores with what it measures."""

import asyncio
import random
from dataclasses import dataclass
from time import monotonic

import httptools

MARK = 7.5  # the first value of every request, which the model returns
_EXPECTED = b'"data":[%.1f]' % MARK
_SHED = (429, 503)  # HAProxy refuses with 503


@dataclass(slots=True)
class Sample:
    due: float  # the scheduled start; latency counts from here even if the generator was late
    late: float = 0.0
    ended: float = 0.0
    outcome: str = ""  # ok, shed, abandoned, broken or a status

    @property
    def latency(self):
        return self.ended - self.due


def post(model, body, headers, route="infer"):
    lines = [f"POST /v2/models/{model}/{route} HTTP/1.1", "Host: bench"]
    lines += [f"{k}: {v}" for k, v in {"Content-Length": len(body), **headers}.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


class _Connection(asyncio.Protocol):
    def __init__(self, idle):
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._answer = None

    def connection_made(self, transport):
        self.transport = transport

    def send(self, request, timeout):
        loop = asyncio.get_running_loop()
        self._answer, self._body = loop.create_future(), b""
        self._timer = loop.call_later(timeout, self._give_up)
        self.transport.write(request)
        return self._answer

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        self._end(self._parser.get_status_code())
        # A refusal can arrive before the whole body is sent. Then stop sending, as curl does.
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self._idle.append(self)
        else:
            self.transport.abort()

    def _give_up(self):
        self._end("abandoned")
        self.transport.abort()

    def connection_lost(self, _):
        self._end("broken")

    def _end(self, status):
        if self._answer and not self._answer.done():
            self._timer.cancel()
            self._answer.set_result((status, self._body))


class Load:
    """Callers who all send the same request, and hang up after `timeout` seconds."""

    def __init__(self, port, request, timeout, expected=_EXPECTED):
        self._port, self._request, self._timeout, self._expected = port, request, timeout, expected
        self.idle = []
        self.samples = []

    async def poisson(self, rate, seconds, seed):
        """Open loop: no arrival waits for an answer."""
        rng, due = random.Random(seed), monotonic()
        self.began, end = due, due + seconds
        async with asyncio.TaskGroup() as group:
            while (due := due + rng.expovariate(rate)) < end:
                # uvloop's timers count whole milliseconds, and may be early.
                while (wait := due - monotonic()) > 0:
                    await asyncio.sleep(max(wait, 0.001))
                group.create_task(self.send_one(due))
        return self.finish()

    async def at_once(self, count):
        self.began = monotonic()
        await asyncio.gather(*(self.send_one(self.began) for _ in range(count)))
        return self.finish()

    async def closed_loop(self, clients, seconds):
        async def client():
            while monotonic() < self.began + seconds:
                if await self.send_one(monotonic()) != "ok":
                    await asyncio.sleep(1)  # the shortest wait that Retry-After asks for

        self.began = monotonic()
        await asyncio.gather(*(client() for _ in range(clients)))
        return self.finish()

    async def send_one(self, due):
        sample = Sample(due, late=monotonic() - due)
        try:
            connection = await self._connection(due + self._timeout)
            status, body = await connection.send(self._request, due + self._timeout - monotonic())
        except TimeoutError:
            status = "abandoned"
        except OSError:
            status = "broken"
        if status == 200 and self._expected not in body:
            raise RuntimeError(f"a wrong answer: {body[:300]!r}")
        sample.ended = monotonic()
        sample.outcome = "ok" if status == 200 else "shed" if status in _SHED else str(status)
        self.samples.append(sample)
        return sample.outcome

    async def _connection(self, give_up_at):
        while self.idle:
            if not (connection := self.idle.pop()).transport.is_closing():
                return connection
        async with asyncio.timeout(give_up_at - monotonic()):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(self.idle), "127.0.0.1", self._port
            )
        return connection

    def finish(self):
        while self.idle:
            self.idle.pop().transport.abort()
        return self
