import os
from pathlib import Path

import pytest

from gateway.config.live import LiveSettings
from gateway.config.settings import MIB, Settings
from gateway.triton.shm import files
from gateway.triton.shm.pool import CannotShare, Pool

SETTINGS = LiveSettings(Settings(shm={"max_bytes": 64 * MIB}))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FOLDER", tmp_path)
    return tmp_path


@pytest.fixture
def pool():
    pool = Pool(SETTINGS)
    yield pool
    pool.close()


async def test_slots_share_a_private_region_whose_pages_are_reserved(pool):
    first, second = await pool.lease(MIB), await pool.lease(MIB)
    assert first.region is second.region and first.offset != second.offset
    status = first.region.file.path.stat()
    assert status.st_mode & 0o777 == 0o600
    assert status.st_blocks * 512 >= status.st_size


async def test_a_tensor_larger_than_its_place_does_not_reach_the_next_slot(pool):
    first, second = await pool.lease(64), await pool.lease(64)
    with pytest.raises(ValueError, match="its place"):
        first.region.write(first.offset, 64, [b"a" * 60, b"a" * 60])
    assert bytes(second.region.copy(second.offset, 64)) == bytes(64)


async def test_clearing_spares_the_neighbours_and_what_was_copied_out(pool):
    region = (await pool.lease(192)).region
    region.write(0, 192, [b"a" * 192])
    copied = region.copy(64, 64)
    region.clear(64, 64)
    assert bytes(region.copy(0, 192)) == b"a" * 64 + bytes(64) + b"a" * 64
    assert bytes(copied) == b"a" * 64


async def test_a_removed_region_is_unmapped_though_something_still_refers_to_it(pool):
    slot, maps = await pool.lease(MIB), Path("/proc/self/maps")
    assert slot.region.name in maps.read_text()
    pool.release(slot, reusable=False)
    assert slot.region.name not in maps.read_text()


async def test_the_budget_is_for_all_workers_together(pool):
    other = Pool(SETTINGS)
    await other.lease(40 * MIB)
    with pytest.raises(CannotShare, match=r"shm\.max_bytes"):
        await pool.lease(30 * MIB)
    other.close()


async def test_memory_that_triton_may_still_write_is_never_used_again(pool):
    abandoned, neighbour = await pool.lease(MIB), await pool.lease(MIB)
    pool.release(abandoned, reusable=False)
    assert (await pool.lease(MIB)).region is not abandoned.region
    assert abandoned.region.file.path.exists()
    pool.release(neighbour)
    assert not abandoned.region.file.path.exists()


async def test_idle_regions_make_way_for_a_larger_one(pool, folder):
    pool.release(await pool.lease(40 * MIB))
    await pool.lease(50 * MIB)
    assert len(list(folder.iterdir())) == 1


async def test_a_sweep_removes_only_what_nobody_holds(pool, folder):
    live = (await pool.lease(MIB)).region.file.path
    dead = files.OwnedFile()
    os.ftruncate(dead.fd, 1)
    os.close(dead.fd)
    (folder / f"{dead.name}_backend").touch()
    (folder / "a-strangers").touch()
    files.remove_orphans()
    assert set(folder.iterdir()) == {live, folder / "a-strangers"}


async def test_no_folder_is_a_reason_and_no_crash(pool, folder):
    folder.rmdir()
    with pytest.raises(CannotShare) as refusal:
        await pool.lease(MIB)
    assert refusal.value.reason == "not_shared"
