"""A worker's shared-memory regions: created on demand, within a budget, and removed when idle."""

import asyncio
import errno
import math
import os
from dataclasses import dataclass
from time import monotonic

from gateway.config.live import LiveSettings
from gateway.config.settings import MIB
from gateway.triton.shm import files
from gateway.triton.shm.region import Region

# The fraction of /dev/shm that the gateway may use. Triton's Python backend needs room there too,
# for about a whole batch's inputs and outputs, and fails without it.
_SHARE = 1 / 4
_IDLE = 30.0
_MAX_REGIONS = 64
_PAUSE_WHEN_FULL = 0.25

FALLBACK_MESSAGES = {
    "not_shared": "Triton cannot open the gateway's files in /dev/shm; run both on one host, with "
    "one /dev/shm and as one user (or see shm.file_mode), or set shm.mode: off",
    "disabled": "Triton has client shared memory switched off; start it with "
    "--allow-client-shm=true, or set triton_metadata if it is restricted, or set shm.mode: off",
    "no_permission": "Triton and the gateway may not open the same files in /dev/shm; run both "
    'as one user, or set shm.file_mode: "0660" and give them one group',
    "no_room": "the gateway's share of /dev/shm (a quarter, up to shm.max_bytes) is used up; "
    "make /dev/shm larger (Docker's --shm-size) or raise shm.max_bytes",
}


class CannotShare(Exception):
    def __init__(self, reason: str, said: str = "") -> None:
        super().__init__(FALLBACK_MESSAGES[reason])
        self.reason = reason
        self.said = said  # Triton's own words, if it was Triton that refused


@dataclass(frozen=True, slots=True)
class Slot:
    region: Region
    offset: int


class Pool:
    def __init__(self, settings: LiveSettings) -> None:
        self.regions: list[Region] = []
        self.shrank = asyncio.Event()
        self._settings = settings
        self._growing = asyncio.Lock()
        self._refused = (math.inf, 0.0, "")  # the last size that was refused, when and why

    async def lease(self, size: int) -> Slot:
        if slot := self._find(size):
            return slot
        async with self._growing:
            if slot := self._find(size):
                return slot
            refused_size, refused_at, reason = self._refused
            if size >= refused_size and monotonic() - refused_at < _PAUSE_WHEN_FULL:
                raise CannotShare(reason)
            self.trim(idle=0)  # any empty region is too small, or `_find` would have used it
            try:
                if len(self.regions) >= _MAX_REGIONS:
                    raise CannotShare("no_room")
                region = await asyncio.to_thread(self._create, size)
            except CannotShare as refusal:
                self._refused = size, monotonic(), refusal.reason
                raise
            self.regions.append(region)
            return Slot(region, region.slots.take(size) or 0)

    def release(self, slot: Slot, reusable: bool = True) -> None:
        """A slot is not reusable if Triton never answered: it may write there at any time."""
        region = slot.region
        region.last_used = monotonic()
        region.slots.free(slot.offset)
        if region.retired or not reusable:
            self.discard(region)

    def discard(self, region: Region) -> None:
        """Stops allocating from the region, and removes it once its last slot is released."""
        region.retired = True
        if not region.slots.used:
            self._remove(region)

    def trim(self, idle: float) -> None:
        for region in list(self.regions):
            if not region.slots.used and monotonic() - region.last_used >= idle:
                self._remove(region)

    def maintain(self) -> None:
        if self.regions:
            self.trim(idle=0 if self._room() < 0 else _IDLE)

    def close(self) -> None:
        for region in list(self.regions):
            self._remove(region)

    def _find(self, size: int) -> Slot | None:
        for region in self.regions:
            if not region.retired and (offset := region.slots.take(size)) is not None:
                return Slot(region, offset)
        return None

    def _remove(self, region: Region) -> None:
        if region in self.regions:
            self.regions.remove(region)
            region.remove()
            self.shrank.set()

    def _room(self) -> float:
        """What is left of the budget that all workers share."""
        held, disk = files.bytes_held(), os.statvfs(files.FOLDER)
        share = (held + disk.f_bavail * disk.f_frsize) * _SHARE
        return min(share, self._settings.current.shm.max_bytes) - held

    def _create(self, needed: int) -> Region:
        try:
            room = self._room()
            if needed > room:
                raise CannotShare("no_room")
            # Make room for further slots too, but leave most of the budget to other workers.
            size = max(needed, int(min(max(4 * needed, 4 * MIB), 64 * MIB, room / 8)))
            file = files.OwnedFile(self._settings.current.shm.file_mode)
            try:
                os.ftruncate(file.fd, size)  # from here on, other workers count it
                if files.bytes_held() > self._settings.current.shm.max_bytes:
                    raise CannotShare("no_room")
                region = Region(file, size)
                if self._room() < 0:
                    raise CannotShare("no_room")
            except BaseException:
                file.remove()
                raise
        except OSError as error:
            reasons = {errno.ENOENT: "not_shared", errno.EACCES: "no_permission"}
            reasons[errno.EROFS] = "no_permission"
            raise CannotShare(reasons.get(error.errno or 0, "no_room")) from None
        return region
