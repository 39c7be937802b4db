"""Callers that send the traffic and check every answer."""

import asyncio
import json
import math
import os
import time
from collections import Counter, defaultdict
from time import monotonic

import httptools

from benchmarks.soak import text_traffic, traffic
from benchmarks.soak.client import Answer, Connection
from benchmarks.soak.traffic import stream_events, through_alias
from tests.tenants.teams import as_tenant
from tests.tenants.tokens import Signer, bearer

SIGNER = Signer()
KINDS = [*traffic.KINDS, *text_traffic.KINDS]
STATUSES = {
    "invalid_request": 400,
    "unauthorized": 401,
    "not_found": 404,
    "overloaded": 429,
    "model_error": 502,
    "replica_lost": 502,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
DEADLINES_MS = (50, 500, 2_000, 2_000, 5_000)
AMPLE_MS = 2_000  # a deadline that only a fault can make the gateway miss
PATIENT_MS = 30_000
GIVE_UP_SECONDS = 10  # wait this long past the deadline: a late answer shows where its time went
LIVENESS_SECONDS = 1  # the limit for answering a new connection, even while a worker is replaced
RECOVERY_SECONDS = 5  # how long the gateway may go on avoiding a Triton after its fault has ended


class Results:
    def __init__(self):
        self.outcomes = defaultdict(Counter)
        self.violations = defaultdict(list)
        self.latest = 0.0  # the most seconds by which any answer missed its deadline

    def violate(self, rule, detail):
        self.violations[rule].append(f"{time.strftime('%H:%M:%S', time.gmtime())} UTC {detail}")
        return "VIOLATION"


class Caller:
    def __init__(self, name, rng, faults, operator, results, grace):
        self._name, self._rng, self._faults, self._operator = name, rng, faults, operator
        tenant = str(rng.choice(["search", "batch"]))
        by_token = rng.random() < 0.5
        self._key = bearer(SIGNER.token(sub=name, team=tenant)) if by_token else as_tenant(tenant)
        self._results, self._grace = results, grace
        self._connection = None
        self._sent = 0
        self._due = math.inf  # until the request has been sent

    async def run(self, until):
        while monotonic() < until:
            kind, deadline_ms = self._rng.choice(KINDS), int(self._rng.choice(DEADLINES_MS))
            await self.call(kind, deadline_ms)
            if self._rng.random() < 0.05:  # reconnect at times, so that new workers get traffic
                self.hang_up()
            await asyncio.sleep(self._rng.exponential(0.05))
        self.hang_up()

    def hang_up(self):
        if self._connection:
            self._connection.close()
        self._connection = None

    async def call(self, kind, deadline_ms):
        case, answer = kind(self._rng), Answer()
        self._sent += 1
        request_id = f"{self._name}-{self._sent}"
        label = f"{request_id} ({kind.__name__}, {case.path}, {deadline_ms} ms)"
        outcome, self._due, began = None, math.inf, monotonic()
        try:
            if not self._connection:
                await self._connect(label)
            await self._exchange(case, answer, request_id, deadline_ms)
        except TimeoutError:
            outcome = "hung up"
            if case.hang_up_after is None or self._due == math.inf:
                outcome = self._results.violate("no answer", label)
        except OSError as error:
            outcome = "worker killed"
            if not self._connection.worker_was_killed:
                outcome = self._results.violate("a live worker broke off", f"{label}: {error!r}")
            elif self._faults.worker_killed_at > self._due + self._grace:
                outcome = self._results.violate("no answer", f"{label}: overdue before the kill")
        except httptools.HttpParserError as error:
            outcome = self._results.violate("not HTTP", f"{label}: {error!r}")
        if answer.complete or (_is_stream(answer) and stream_events(answer)):
            allowed = allowed_errors(case.responses, deadline_ms, self._faults, began)
            if case.unlisted and began < self._faults.taken_over_at:
                allowed.add("deadline_exceeded")
            checked = self._check_answer(case, answer, request_id, label, allowed)
            outcome = outcome or checked
        if kind is through_alias and outcome == "ok":
            self._check_target(json.loads(answer.body)["model"], began, label)
        if not answer.complete or case.withhold or answer.headers.get("Connection") == "close":
            self.hang_up()
        self._results.outcomes[kind.__name__][outcome] += 1
        return outcome

    def _check_target(self, target, began, label):
        faulted = any(self._faults.faulted(began - RECOVERY_SECONDS))
        faulted = faulted or began < self._faults.uncoordinated_until
        if not (faulted or self._operator.may_serve(target, began)):
            self._results.violate("a target with no weight served", f"{label}: {target}")

    async def _connect(self, label):
        """Returns once a worker has accepted the connection, so that a kill can be traced to it."""
        self._connection = Connection(self._faults.connections)
        answer = Answer()
        async with asyncio.timeout(GIVE_UP_SECONDS):
            await self._connection.open(self._faults.gateway.port)
            asked = monotonic()
            self._connection.send("GET", "/health/live", {})
            await self._connection.receive(answer)
        waited = answer.began - max(asked, self._faults.out_of_files_until)
        if answer.status != 200 or waited > LIVENESS_SECONDS:
            self._results.violate("liveness", f"{label}: {answer.status} after {waited:.1f} s")

    async def _exchange(self, case, answer, request_id, deadline_ms):
        headers = {**self._key, **case.headers}
        headers |= {"X-Request-Id": request_id, "X-Timeout-Ms": deadline_ms}
        self._due = monotonic() + deadline_ms / 1000
        self._connection.send("POST", case.path, headers, case.body, case.withhold)
        async with asyncio.timeout(case.hang_up_after or deadline_ms / 1000 + GIVE_UP_SECONDS):
            await self._connection.receive(answer)
        # The deadline does not cover the download of a finished answer.
        late = answer.began - self._due
        # For a decoupled model, the deadline starts again for each response and for the end.
        if _is_stream(answer):
            late = max(late, answer.longest_gap - deadline_ms / 1000)
        else:
            late -= case.responses * deadline_ms / 1000
        self._results.latest = max(self._results.latest, late)
        if late > self._grace:
            self._results.violate(
                "answered after the deadline",
                f"{request_id}: {answer.status}, {late * 1000:.0f} ms after {deadline_ms} ms; "
                f"{len(case.body)} bytes in, {len(answer.body)} out; "
                f"{answer.headers.get('Server-Timing')}; load {os.getloadavg()[0]:.1f}",
            )

    def _check_answer(self, case, answer, request_id, label, allowed):
        violate = self._results.violate
        detail = f"{label}: {answer.status} {bytes(answer.body[:300])!r}"
        if answer.headers.get("X-Request-Id") != request_id:
            return violate("another request's answer", detail)
        try:
            if answer.status != 200:
                error = json.loads(answer.body)
            elif not (case.is_right and case.is_right(answer)):
                return violate("wrong answer", detail)
            elif _is_stream(answer) and (last := stream_events(answer)[-1])[0] == "error":
                error = last[1]
            else:
                return "ok"
            if case.path.startswith("/v1/"):  # OpenAI's shape has no place for the id
                error = {**error["error"], "request_id": request_id}
            code = error["code"]
            if code == "internal":
                return violate("500", f"{label}: {error}")
            if error["request_id"] != request_id or answer.status not in (200, STATUSES[code]):
                return violate("malformed error", detail)
        except (ValueError, LookupError, TypeError) as error:
            return violate("unreadable answer", f"{detail}: {error!r}")
        if code == case.refusal:
            return "ok"
        return code if code in allowed else violate(f"{code} without cause", f"{label}: {error}")


class PatientCaller(Caller):
    """Sends one request of a slow kind after another."""

    def __init__(self, kind, *arguments):
        super().__init__(*arguments)
        self._kind = kind

    async def run(self, until):
        while monotonic() < until:
            await self.call(self._kind, 2 * PATIENT_MS)
            await asyncio.sleep(1)
        self.hang_up()


def allowed_errors(streams, deadline_ms, faults, began):
    """The error codes that faults can explain. While one replica is healthy, it must serve."""
    faulted = faults.faulted(began - RECOVERY_SECONDS)
    allowed = {"model_error"} if faults.poisoned_until > began else set()  # `check_log` counts them
    if any(faulted) or deadline_ms < AMPLE_MS:
        allowed |= {"overloaded", "deadline_exceeded"}
    if any(faulted) and streams:  # a stream that has begun cannot be moved
        allowed.add("replica_lost")
    if all(faulted):
        allowed |= {"unavailable", "replica_lost"}
    return allowed


def _is_stream(answer):
    return answer.headers.get("Content-Type", "").startswith("text/event-stream")
