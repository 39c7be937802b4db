"""Sends one request until it has an answer: through refusals, restarts and others' faults."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from gateway.batch.client import Client, Lost, NotSent, Reply
from gateway.batch.pacing import Turns
from gateway.batch.retries import LOST, Failure, Next, Retries
from gateway.batch.target import Target, escaped, refusal
from gateway.errors import SetupError, quoted

MAY_HAVE_RUN = "may_have_run"


def may_have_run(target: Target, why: str) -> Failure:
    return Failure(
        f"this may have run, and is not sent again, since {target.why_once} ({why})",
        MAY_HAVE_RUN,
    )


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    rows: int = 1
    content_type: str = "application/json"
    # Told True just before it is sent, and False once it is known not to have run.
    note_sent: Callable[[bool], Awaitable[None]] | None = None
    path: str = ""  # if it is not /infer
    headers: str = ""  # further lines


class Sender:
    def __init__(
        self,
        client: Client,
        target: Target,
        on_wait: Callable[[str], None],
        repeats_errors: bool = True,
    ) -> None:
        # Rows that go alone may still fill a batch in Triton. Without a retry, each is at risk.
        self.turns = Turns(target.max_batch * (target.retry and not target.merged))
        self._client, self._target, self._on_wait = client, target, on_wait
        self._name, self._repeats_errors = escaped(target.name), repeats_errors
        self._path = f"/infer?model={self._name}"
        self._path += f"&version={escaped(target.version)}" * bool(target.version)

    async def send(self, request: Request) -> dict[str, Any] | Failure:
        return (await self.exchange(request))[1]

    async def exchange(self, request: Request) -> tuple[Reply, dict[str, Any] | Failure]:
        """The caller takes a turn first, and this gives it back.

        The failure of a request with several rows says nothing of any one of them.
        """
        retries, turns = Retries(self._target, request.rows, self._repeats_errors), self.turns
        try:
            while True:
                reply, outcome = await self._try(request)
                if not isinstance(outcome, Failure):
                    turns.pace.answered(reply.seconds, turns.under_way)
                    return reply, outcome
                step = retries.after(outcome)
                if step in (Next.WAIT, Next.STOP) and request.note_sent:
                    await request.note_sent(False)
                if step is Next.STOP:
                    raise self._refusal(reply)
                if outcome.code == LOST:
                    await self._wait_for_gateway(outcome.message)
                elif outcome.is_refusal:  # it keeps its turn, so that no other is refused instead
                    turns.pace.refused()
                    self._on_wait(outcome.message)
                    await asyncio.sleep(retries.pause(outcome) * random.uniform(1, 1.25))
                if step is Next.ISOLATE:
                    turns.give_back()
                    await turns.take(isolated=True)
                elif step is Next.MAY_HAVE_RUN:
                    return reply, may_have_run(self._target, outcome.message)
                elif step not in (Next.WAIT, Next.REPEAT):
                    return reply, outcome
        finally:
            turns.give_back()

    def _refusal(self, reply: Reply) -> SetupError:
        if reply.status == 404 and (version := self._target.version):
            name = quoted(self._target.name)
            return SetupError(
                f"version {version} of {name} is gone; load it, with a version_policy that "
                "includes it, and run this again"
            )
        return refusal(reply)

    async def _try(self, request: Request) -> tuple[Reply, dict[str, Any] | Failure]:
        try:
            connection = await self._client.connect()
            if request.note_sent:
                await request.note_sent(True)
            path = request.path or self._path
            reply = await self._client.send(
                connection, path, request.body, request.content_type, request.headers
            )
        except NotSent as error:
            return Reply(), Failure(str(error), "unavailable", 503)
        except Lost as error:
            return Reply(), Failure(str(error), LOST)
        document, status = reply.json(), reply.status
        if status == 200 and ("outputs" in document or "responses" in document):
            return reply, document
        message = str(document.get("error", f"a proxy answered with status {status}"))
        code = str(document.get("code", "too_large" if status == 413 else LOST))
        return reply, Failure(message, code, status, reply.triton_seconds > 0, reply.retry_after)

    async def _wait_for_gateway(self, why: str) -> None:
        """Behind a proxy, each request to a gateway that is down would look like a lost one."""
        while True:
            with contextlib.suppress(NotSent, Lost):
                reply = await self._client.get(f"/models/{self._name}")
                if reply.status < 500 or "code" in reply.json():
                    return
            self._on_wait(why)
            await asyncio.sleep(0.5)
