"""The check of `store`. It writes nothing, since `doctor` may run as another user."""

import os
from pathlib import Path

from gateway.doctor.report import Finding, Result
from gateway.loading.words import LOADS
from gateway.runtime.board import Board
from gateway.store.backend import StoreAway
from gateway.store.documents import open_store


async def examine_store(place: Path | str | None) -> list[Finding]:
    if isinstance(place, Path):
        nearest = next(each for each in (place, *place.parents) if os.path.exists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            found, fix = f"cannot write to {nearest}", "give it to the gateway's user"
            return [Finding("store", Result.FAILED, found, fix)]
        if nearest != place:
            return [Finding("store", Result.PASSED, f"the gateway will make {place}")]
    if not (store := open_store(place, Board())):
        return []
    try:
        await store.read(LOADS)
    except StoreAway as error:
        found, _, fix = str(error).partition("; ")
        fix = fix or "check its address and password, and that it is the primary"
        return [Finding("store", Result.FAILED, found, fix)]
    finally:
        await store.aclose()
    return [Finding("store", Result.PASSED, "answers")]
