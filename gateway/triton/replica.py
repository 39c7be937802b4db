"""One Triton server, polled to learn whether it is up and which models it has."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError, NotFound, Unavailable
from gateway.runtime.background import BackgroundTasks, cancel_all
from gateway.tensors.model import Model
from gateway.triton import messages, restrictions
from gateway.triton.catalog import Catalog
from gateway.triton.channels import Channel, Channels
from gateway.triton.config_checks import ConfigChecks
from gateway.triton.failures import public_message, restriction
from gateway.triton.statistics import StatisticsReader
from gateway.triton.wire import as_json

_POLL_EVERY = 0.5
_MIN_POLL_GAP = 0.1  # each request for an unknown model asks for a poll, so polls need a limit
_CONTROL_TIMEOUT = 3.0
# One thread of Triton's serves all calls but inference, so its statistics can be seconds late while
# it serves well. A poll therefore waits long, and meanwhile asks for a sign of life.
_POLL_TIMEOUT = 30.0
_POLL_IS_LATE_AFTER = 1.0
_PING_TIMEOUT = 2.0
_IS_LIVE_TIMEOUT = 0.5
_PING = service_pb2.ModelInferRequest(model_name="triton-gateway liveness check")


class Replica:
    def __init__(
        self, address: str, name: str, settings: LiveSettings, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.channels = Channels(
            address, name, settings.current.channels, settings.current.triton_tls
        )
        self.catalog = Catalog(self._read_config)
        self.statistics = StatisticsReader(self._ask_patiently)
        self.config_checks = ConfigChecks(self._check_config, monotonic)
        self.restrictions: restrictions.Restrictions = {}
        self.up = False
        self.problem = "not connected yet"
        self.frozen_since: float | None = None  # set while Triton is connected but does not answer
        self.epoch = 0  # how often the replica has come up; each time it may be a new process
        self.polled_at = 0.0  # when the last finished poll began
        self.polls = 0
        self.answered_at = 0.0  # when it last gave a response to an inference
        self.control_is_late = False
        self._settings = settings
        self._on_change = on_change
        self._wake = asyncio.Event()
        self._poll_ended = asyncio.Event()
        self._background = BackgroundTasks()
        self._background.repeat(_POLL_EVERY, self._poll, self._wake)

    def model(self, name: str, version: str = "") -> Model | None:
        versions = self.catalog.models.get(name)
        return versions.get(version) if versions else None

    async def refresh(self) -> None:
        asked = monotonic()
        self.statistics.expire_names()
        while self.polled_at < asked:
            self._wake.set()
            await self._poll_ended.wait()

    def mark_down(self, problem: str) -> None:
        self.problem = problem
        if self.up:
            self.up = False
            self._on_change()

    def recheck(self) -> None:
        self._wake.set()

    async def ask(self, method: str, timeout: float = _CONTROL_TIMEOUT, /, **fields: object) -> Any:
        """Makes a gRPC call other than inference. Raises grpc's own errors."""
        message = getattr(service_pb2, f"{method}Request")(**fields)
        stub = self.channels.next_for_control().stub
        return await getattr(stub, method)(message, timeout=timeout, metadata=self._metadata())

    async def is_live(self, channel: Channel) -> bool:
        """Whether Triton answers on the channel's present connection, and is not shutting down."""
        times_unready, message = channel.times_unready, service_pb2.ServerLiveRequest()
        try:
            reply = await channel.stub.ServerLive(
                message, timeout=_IS_LIVE_TIMEOUT, metadata=self._metadata()
            )
        except grpc.aio.AioRpcError:
            return False
        return bool(reply.live) and channel.ready and channel.times_unready == times_unready

    async def has_model(self, name: str, version: str) -> bool:
        """Asks the inference threads, as statistics can be late. No model accepts this input."""
        message = service_pb2.ModelInferRequest(model_name=name, model_version=version)
        message.inputs.add(name=_PING.model_name)
        stub = self.channels.next_for_control().stub
        try:
            await stub.ModelInfer(message, timeout=_PING_TIMEOUT, metadata=self._metadata())
        except grpc.aio.AioRpcError as error:
            answered = error.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
            return answered and not messages.names_unknown_model(error.details() or "", name)
        return True

    async def accepts_inference(self) -> bool:
        try:
            await self._ping()
        except grpc.aio.AioRpcError:
            return False
        return True

    async def ask_for_caller(self, method: str, **fields: object) -> Any:
        """Like `ask`, but it raises a GatewayError."""
        try:
            return await self.ask(method, **fields)
        except grpc.aio.AioRpcError as error:
            raise _control_failure(error) from None

    async def ask_json(self, method: str, **fields: object) -> dict[str, Any]:
        return as_json(await self.ask_for_caller(method, **fields))

    async def all_statistics(self, visible: Callable[[str], bool]) -> Any:
        """For a caller. Under --model-namespacing it holds the models that have unique names."""
        try:
            async with asyncio.timeout(_CONTROL_TIMEOUT):
                found = [each for each in await self.statistics.read() if visible(each.name)]
                return service_pb2.ModelStatisticsResponse(model_stats=found)
        except grpc.aio.AioRpcError as error:
            raise _control_failure(error) from None
        except TimeoutError:
            raise Unavailable("Triton did not answer; retry") from None

    async def close(self) -> None:
        await self._background.close()
        await self.config_checks.close()
        await self.channels.close()

    def _metadata(self) -> list[tuple[str, str]] | None:
        return [*self._settings.current.triton_metadata.items()] or None

    async def _ask_patiently(self, method: str, **fields: object) -> Any:
        return await self.ask(method, _POLL_TIMEOUT, **fields)

    async def _ask_without_secret(self, method: str, **fields: object) -> Any:
        """The rest of triton_metadata is sent, since a proxy on the way may need it."""
        secrets = restrictions.secrets_of(self._settings.current)
        rest = [each for each in self._metadata() or () if each[0] not in secrets]
        call = getattr(self.channels.next_for_control().stub, method)
        message = getattr(service_pb2, f"{method}Request")(**fields)
        return await call(message, timeout=_POLL_TIMEOUT, metadata=rest)

    async def _check_config(self, name: str) -> None:
        """Polls at once if Triton's config for this model is not the one in the catalog."""
        with contextlib.suppress(grpc.aio.AioRpcError):
            if await self.catalog.has_changed(name):
                await self.refresh()

    async def _poll(self) -> None:
        await asyncio.sleep(max(self.polled_at + _MIN_POLL_GAP - monotonic(), 0))
        began = monotonic()
        reading = asyncio.create_task(self._read_catalog())
        try:
            while not (await asyncio.wait([reading], timeout=_POLL_IS_LATE_AFTER))[0]:
                self.control_is_late = True
                await self._ping()
                self._on_change()
            self.control_is_late = False
            reading.result()
        except grpc.aio.AioRpcError as error:
            self._poll_failed(error, began)
        else:
            self.epoch += not self.up
            self.up, self.problem, self.frozen_since = True, "", None
            self.polls += 1
        finally:
            await cancel_all([reading])
            self.polled_at = began
            self._poll_ended.set()
            self._poll_ended = asyncio.Event()
        self._on_change()

    async def _read_catalog(self) -> None:
        if not self.up:
            self.statistics.forget()
        # This lists the ready models, shows their progress and proves the connection.
        asked_at = monotonic()
        stats = await self.statistics.read()
        if not self.up:
            self.catalog.forget_configs()
            # A ping with no secret shows that inference is open, in case a reload brings one.
            has_secret = restrictions.secrets_of(self._settings.current)
            self.restrictions = {} if has_secret else {restrictions.Protocol.INFERENCE: ""}
            await self._ping()
        await self._learn_restrictions()
        await self.catalog.update(stats)
        self.catalog.counted_at = asked_at

    async def _learn_restrictions(self) -> None:
        unknown = [each for each in restrictions.Protocol if each not in self.restrictions]
        if unknown and restrictions.guards_secret(self._settings.current):
            self.restrictions |= await restrictions.find_restrictions(
                self._ask_without_secret, unknown
            )

    async def _ping(self) -> None:
        """Raises if Triton's inference threads are silent, or do not let the gateway in.

        It asks for a model that does not exist. They refuse that at once, and no model runs.
        """
        sent_at, stub = monotonic(), self.channels.next_for_control().stub
        try:
            await stub.ModelInfer(_PING, timeout=_PING_TIMEOUT, metadata=self._metadata())
        except grpc.aio.AioRpcError as error:
            silent = (
                error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and self.answered_at < sent_at
            )
            if silent or restriction(error.details() or ""):
                raise
        self.answered_at, self.frozen_since = monotonic(), None

    def _poll_failed(self, error: Any, began: float) -> None:
        text = error.details() or error.code().name
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and self.channels.next_ready():
            if monotonic() - self.answered_at < _PING_TIMEOUT:
                return  # only the statistics have timed out
            self.frozen_since = self.frozen_since or began
            silence = _POLL_IS_LATE_AFTER + _PING_TIMEOUT
            self.mark_down(f"connected, but no answer for {silence:.0f} s")
        elif restricted := restriction(text):
            self.frozen_since = None
            self.mark_down(restricted)
        elif self.up and messages.ABOUT_A_MODEL.search(text):
            self._wake.set()
        else:
            self.frozen_since = None
            self.mark_down(text)
            if not self.channels.next_ready():
                # With no connection, a poll costs Triton nothing. Poll early to see it come back.
                self._wake.set()

    async def _read_config(self, name: str, version: str) -> Any | None:
        try:
            return (await self._ask_patiently("ModelConfig", name=name, version=version)).config
        except grpc.aio.AioRpcError as error:
            if isinstance(_control_failure(error), NotFound):
                return None
            raise


async def refresh(replicas: Iterable[Replica], timeout: float = 5.0) -> None:
    """Polls each now, and waits for that only so long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await asyncio.gather(*(replica.refresh() for replica in replicas))


def _control_failure(error: Any) -> GatewayError:
    text = error.details() or ""
    if messages.MODEL_NOT_LOADED.search(text):
        return NotFound(public_message(text))
    return Unavailable(restriction(text) or "Triton did not answer; retry", detail=text)
