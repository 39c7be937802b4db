"""One Triton server: what is known of it, and the calls to it other than inference."""

import abc
import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from gateway.config.live import LiveSettings
from gateway.errors import GatewayError, NotFound, Unavailable
from gateway.runtime.background import BackgroundTasks
from gateway.tensors.model import Model
from gateway.triton import messages, restrictions
from gateway.triton.catalog import Catalog
from gateway.triton.channels import Channel, Channels
from gateway.triton.failures import public_message, restriction
from gateway.triton.patient_calls import PatientCalls
from gateway.triton.statistics import StatisticsReader
from gateway.triton.wire import as_json

# One thread of Triton's serves all calls but inference, so its statistics can be seconds late while
# it serves well. A poll therefore waits long, and meanwhile asks for a sign of life.
POLL_TIMEOUT = 30.0
PING_TIMEOUT = 2.0
_CONTROL_TIMEOUT = 3.0
_IS_LIVE_TIMEOUT = 0.5
_JUST_NOW = 0.05
_PING = service_pb2.ModelInferRequest(model_name="triton-gateway liveness check")


class Replica(abc.ABC):
    """The coordinator has a `PolledReplica`, and each worker a `MirroredReplica`."""

    def __init__(self, address: str, target: str, channels: int, settings: LiveSettings) -> None:
        self.address, self.target = address, target
        host = target.rpartition(":")[0].strip("[]")
        self.channels = Channels(address, host, channels, settings.current.triton_tls)
        self.catalog = Catalog()
        # Its parts refer to it weakly, since an idle process seldom collects cycles.
        self._weak = weakref.proxy(self)
        self.statistics = StatisticsReader(partial(Replica.ask_patiently, self._weak))
        self.restrictions: restrictions.Restrictions = {}
        self.up = False
        self.problem = "not connected yet"
        self.frozen_since: float | None = None  # set while Triton is connected but does not answer
        self.epoch = 0  # how often the replica has come up; each time it may be a new process
        self.answered_at = 0.0  # when it last gave a response to an inference
        self.control_is_late = False
        self.ambiguous = frozenset[str]()  # the names that several of its repositories hold
        self._settings = settings
        self._calls = PatientCalls(partial(Replica._start, self._weak, "ModelInfer", _PING))
        self._background = BackgroundTasks()

    @abc.abstractmethod
    async def refresh(self) -> None:
        """Returns once a poll that began after this call has ended."""

    @abc.abstractmethod
    def recheck(self) -> None:
        """Brings the next poll forward."""

    @abc.abstractmethod
    def mark_down(self, problem: str) -> None: ...

    def model(self, name: str, version: str = "") -> Model | None:
        versions = self.catalog.models.get(name)
        return versions.get(version) if versions else None

    def cancel(self, call: asyncio.Task[None]) -> None:
        """Cancels the task of an inference, unless Triton is frozen: then once it has resumed."""
        if monotonic() - self.answered_at < _JUST_NOW:
            call.cancel()
        else:
            self._calls.cancel(call)

    async def ask(self, method: str, timeout: float = _CONTROL_TIMEOUT, /, **fields: object) -> Any:
        """Makes a gRPC call other than inference. Raises grpc's own errors."""
        return await self._call(method, getattr(service_pb2, f"{method}Request")(**fields), timeout)

    async def ask_patiently(self, method: str, **fields: object) -> Any:
        return await self.ask(method, POLL_TIMEOUT, **fields)

    async def is_live(self, channel: Channel) -> bool:
        """Whether Triton answers on the channel's present connection, and is not shutting down."""
        times_unready, message = channel.times_unready, service_pb2.ServerLiveRequest()
        try:
            reply = await self._call("ServerLive", message, _IS_LIVE_TIMEOUT, channel=channel)
        except grpc.aio.AioRpcError:
            return False
        return bool(reply.live) and channel.ready and channel.times_unready == times_unready

    async def has_model(self, name: str, version: str) -> bool:
        """Asks the inference threads, as statistics can be late. No model accepts this input."""
        message = service_pb2.ModelInferRequest(model_name=name, model_version=version)
        message.inputs.add(name=_PING.model_name)
        try:
            await self._call("ModelInfer", message, PING_TIMEOUT)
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
            raise control_failure(error) from None

    async def ask_json(self, method: str, **fields: object) -> dict[str, Any]:
        return as_json(await self.ask_for_caller(method, **fields))

    async def all_statistics(self, visible: Callable[[str], bool]) -> Any:
        """For a caller. Under --model-namespacing it holds the models that have unique names."""
        try:
            async with asyncio.timeout(_CONTROL_TIMEOUT):
                found = [each for each in await self.statistics.read() if visible(each.name)]
                return service_pb2.ModelStatisticsResponse(model_stats=found)
        except grpc.aio.AioRpcError as error:
            raise control_failure(error) from None
        except TimeoutError:
            raise Unavailable("Triton did not answer; retry") from None

    async def close(self) -> None:
        await self._background.close()
        await self._calls.close()
        await self.channels.close()

    async def _call(self, method: str, message: Any, timeout: float, **options: Any) -> Any:
        start = partial(self._start, method, message, **options)
        return await self._calls.call(start, timeout, bool(self.frozen_since))

    def _start(
        self, method: str, message: Any, channel: Channel | None = None, but: Iterable[str] = ()
    ) -> Any:
        """`but` are the keys of triton_metadata to leave out."""
        metadata = [e for e in self._settings.current.triton_metadata.items() if e[0] not in but]
        stub = (channel or self.channels.next_for_control()).stub
        return getattr(stub, method)(message, metadata=metadata or None)

    async def _ping(self) -> None:
        """Raises if Triton's inference threads are silent, or do not let the gateway in.

        It asks for a model that does not exist. They refuse that at once, and no model runs.
        """
        sent_at = monotonic()
        try:
            await self._call("ModelInfer", _PING, PING_TIMEOUT)
        except grpc.aio.AioRpcError as error:
            timed_out = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            if (timed_out and self.answered_at < sent_at) or restriction(error.details() or ""):
                raise
        self.answered_at = monotonic()


async def refresh(replicas: Iterable[Replica], timeout: float = 5.0) -> None:
    """Polls each now, and waits for that only so long."""
    with contextlib.suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(timeout):
            await asyncio.gather(*(replica.refresh() for replica in replicas))


def control_failure(error: Any) -> GatewayError:
    text = error.details() or ""
    if messages.MODEL_NOT_LOADED.search(text):
        return NotFound(public_message(text))
    return Unavailable(restriction(text) or "Triton did not answer; retry", detail=text)
