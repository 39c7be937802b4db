"""Registers this worker's regions with the replicas, and cleans up regions that have no owner."""

import asyncio
import contextlib
import time
import weakref
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import grpc

from gateway.config.live import LiveSettings
from gateway.runtime.background import BackgroundTasks
from gateway.runtime.notes import Notes
from gateway.telemetry.logs import fields, log
from gateway.telemetry.metrics import Metrics
from gateway.triton import messages
from gateway.triton.failures import NotSent
from gateway.triton.mirror import MirroredCluster
from gateway.triton.replica import Replica
from gateway.triton.shm import files
from gateway.triton.shm.pool import FALLBACK_MESSAGES, CannotShare, Pool, Slot
from gateway.triton.shm.region import Region

_SWEEP_EVERY = 2.0
_PAUSE_AFTER_REFUSAL = 60.0
_PAUSE_AFTER_SILENCE = 10.0
# What gRPC, a proxy or a stopping Triton says in place of an answer.
_NO_ANSWER = (
    messages.BROKEN_CONNECTION,
    messages.BROKEN_STREAM,
    messages.NOT_ACCEPTED,
    messages.STOPPING,
)


@dataclass
class _Registrations:
    """The regions registered with one Triton process. A restarted Triton has forgotten them."""

    epoch: int
    registered: weakref.WeakSet[Region] = field(default_factory=weakref.WeakSet)
    registering: asyncio.Lock = field(default_factory=asyncio.Lock)
    refusal: tuple[str, str] = ("", "")  # the reason, and Triton's words
    refused_until: float = 0.0
    silent_until: float = 0.0
    swept_at: int = 0  # /dev/shm's time of change when Triton was last seen to have no orphan
    problem: str = "not checked yet"  # for shm.mode: required; empty once shared memory has worked

    def raise_if_refused(self) -> None:
        if monotonic() < self.refused_until:
            raise CannotShare(*self.refusal)


class ShmRegistry:
    def __init__(
        self, settings: LiveSettings, cluster: MirroredCluster, notes: Notes, metrics: Metrics
    ) -> None:
        self._settings = settings
        self.pool = Pool(settings)
        self._cluster = cluster
        self._notes = notes
        self._metrics = metrics
        self._registrations: weakref.WeakKeyDictionary[Replica, _Registrations] = (
            weakref.WeakKeyDictionary()
        )
        self._background = BackgroundTasks()
        # Export each counter at 0, or Prometheus's rate() would miss its first increase.
        for reason in FALLBACK_MESSAGES:
            metrics.shm_fallbacks.add(reason, amount=0)

    async def start(self) -> None:
        await self._check_required()  # or a new worker would make a ready gateway unready
        self._background.repeat("shared memory", _SWEEP_EVERY, self._sweep, self.pool.shrank)
        self._background.repeat("shared memory", 0.5, self._check_required)

    async def close(self) -> None:
        await self._background.close()
        self.pool.close()
        await self._sweep()

    async def lease(self, replica: Replica, size: int) -> Slot | None:
        """None if the tensors must travel inline."""
        try:
            return await self._lease(replica, size)
        except NotSent:  # Triton is slow to register the region, but may still serve inference
            return None
        except CannotShare as refusal:
            self._metrics.shm_fallbacks.add(refusal.reason)
            details = fields(reason=refusal.reason, replica=replica.address, error=refusal.said)
            text = "not using shared memory for large tensors: %s"
            warn = partial(log.warning, text, str(refusal), extra=details)
            self._notes.add(("shm", refusal.reason), warn)
            return None

    def forget(self, replica: Replica, region: Region) -> None:
        self._registrations_at(replica).registered.discard(region)

    async def check(self, replica: Replica) -> str:
        """Why shared memory does not work with this replica; empty if it does."""
        try:
            self.pool.release(await self._lease(replica, self._settings.current.shm.min_bytes))
        except (CannotShare, NotSent) as error:
            return str(error)
        return ""

    def problem(self, replica: Replica) -> str:
        """Why `shm.mode: required` keeps this replica from being ready. Empty if it does not."""
        return self._registrations_at(replica).problem if self._required() else ""

    def _required(self) -> bool:
        return self._settings.current.shm.mode == "required"

    def _registrations_at(self, replica: Replica) -> _Registrations:
        registrations = self._registrations.get(replica)
        if registrations is None or registrations.epoch != replica.epoch:
            registrations = self._registrations[replica] = _Registrations(replica.epoch)
        return registrations

    async def _lease(self, replica: Replica, size: int) -> Slot:
        registrations = self._registrations_at(replica)
        registrations.raise_if_refused()
        slot = await self.pool.lease(size)
        try:
            if slot.region not in registrations.registered:
                _raise_if_silent(replica, registrations)
                async with registrations.registering:
                    await self._register(replica, registrations, slot.region)
        except BaseException as error:
            self.pool.release(slot)
            # After silence the region stays, or each request would make its own.
            if isinstance(error, CannotShare) and not any(
                slot.region in known.registered for known in self._registrations.values()
            ):
                self.pool.discard(slot.region)
            raise
        return slot

    async def _register(
        self, replica: Replica, registrations: _Registrations, region: Region
    ) -> None:
        # Requests that waited for another's registration take its outcome.
        if region in registrations.registered:
            return
        registrations.raise_if_refused()
        _raise_if_silent(replica, registrations)
        try:
            await replica.ask(
                "SystemSharedMemoryRegister",
                name=region.name,
                key=f"/{region.name}",
                byte_size=region.size,
            )
        except grpc.aio.AioRpcError as error:
            if _is_silence(error) or not replica.channels.next_ready():
                registrations.silent_until = monotonic() + _PAUSE_AFTER_SILENCE
                raise NotSent("Triton did not answer; retry") from None
            if error.code() is not grpc.StatusCode.ALREADY_EXISTS:
                registrations.refusal = _reason(error), error.details() or error.code().name
                registrations.refused_until = monotonic() + _PAUSE_AFTER_REFUSAL
                raise CannotShare(*registrations.refusal) from None
        registrations.registered.add(region)

    async def _check_required(self) -> None:
        for replica in self._cluster.live() if self._required() else ():
            registrations = self._registrations_at(replica)
            if registrations.problem:
                if problem := await self.check(replica):
                    say = partial(log.error, "not ready, as shm.mode is required: %s", problem)
                    self._notes.add(("shm required", problem), say)
                registrations.problem = problem

    async def _sweep(self) -> None:
        """A region whose file is gone has no owner, so any worker may unregister it from Triton."""
        if not files.FOLDER.is_dir():
            return
        self.pool.maintain()
        files.remove_orphans()
        changed_at = files.FOLDER.stat().st_mtime_ns
        settled = time.time_ns() - changed_at > 10**9  # the file system's clock is coarse
        for replica in self._cluster.live():
            registrations = self._registrations_at(replica)
            if registrations.swept_at != changed_at:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    if not await _unregister_orphans(replica) and settled:
                        registrations.swept_at = changed_at


async def _unregister_orphans(replica: Replica) -> bool:
    """Returns whether there were any. The next sweep must then look again.

    While a request uses a region, Triton refuses to unregister it. Since 26.04 it agrees, and does
    so later. No name is used twice, so neither can affect another region.
    """
    listed = (await replica.ask("SystemSharedMemoryStatus")).regions
    ours = [name for name in listed if name.startswith(files.local_prefix())]
    orphans = [name for name in ours if not (files.FOLDER / name).exists()]
    for name in orphans:
        with contextlib.suppress(grpc.aio.AioRpcError):
            await replica.ask("SystemSharedMemoryUnregister", name=name)
    return bool(orphans)


def _raise_if_silent(replica: Replica, registrations: _Registrations) -> None:
    if replica.control_is_late or monotonic() < registrations.silent_until:
        raise NotSent("Triton did not answer; retry")


def _is_silence(error: grpc.aio.AioRpcError) -> bool:
    """Any other error is a refusal. Triton gives some the status of a broken connection."""
    return error.code() is grpc.StatusCode.DEADLINE_EXCEEDED or any(
        words.search(error.details() or "") for words in _NO_ANSWER
    )


def _reason(refusal: grpc.aio.AioRpcError) -> str:
    """The key in FALLBACK_MESSAGES."""
    tried_to_open = refusal.code() is grpc.StatusCode.INTERNAL
    if not tried_to_open or messages.SHM_DISABLED.search(refusal.details() or ""):
        return "disabled"
    # Triton gives the same error for a missing file and for one that it may not open.
    return "no_permission" if files.triton_is_another_user() else "not_shared"
