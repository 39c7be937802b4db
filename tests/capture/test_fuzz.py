"""A damaged file gives its good records and a warning, or a message. It never gives a traceback."""

import contextlib
import random
import sqlite3
import zlib

import pytest

from gateway.capture.reader import Filter, Reader
from gateway.capture.schema import Row
from gateway.errors import SetupError
from gateway.replay.listing import as_line
from gateway.replay.selection import Selection
from tests.capture.rig import records
from tests.capture.test_files import RELEASED
from tests.support.damage import ROUNDS, SPLINTERS, splice

pytestmark = pytest.mark.slow

SAMPLE = next(RELEASED.glob("*.sqlite"))


def read_all(folder):
    with contextlib.suppress(SetupError), Reader(folder, lambda _: None) as reader:
        selection = Selection(reader, Filter())
        list(selection.sequences())
        return [as_line(each) for each in map(reader.read, reader.places()) if each]
    return []


def test_damaged_bytes(tmp_path):
    rng, whole, lost = random.Random(0), SAMPLE.read_bytes(), 0
    used = [at for at, byte in enumerate(whole) if byte]
    count = len(records(RELEASED))
    for _ in range(ROUNDS // 5):
        data = bytearray(whole)
        for at in rng.sample(used, rng.choice([1, 2, 20])):
            data[at] = rng.randrange(256)
        end = rng.randrange(len(data)) if rng.random() < 0.1 else None
        (tmp_path / SAMPLE.name).write_bytes(data[:end])
        lost += len(read_all(tmp_path)) < count
    assert lost > ROUNDS // 20


def test_damaged_columns_with_a_right_checksum(tmp_path):
    rng, path, count = random.Random(0), tmp_path / SAMPLE.name, len(records(RELEASED))
    odd = [None, -1, 2**63 - 1, 1e308, float("inf"), "", "x", b"\xff", 8, 16, 255]
    for _ in range(ROUNDS // 5):
        path.write_bytes(SAMPLE.read_bytes())
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.create_function("splice", 1, lambda data: splice(data, rng, SPLINTERS))
            database.create_function("crc", 2, lambda a, b: zlib.crc32(a + b))
            where, column = f"WHERE rowid = {rng.randint(1, count)}", rng.choice(Row._fields)
            if rng.random() < 0.6:
                column = rng.choice(["requests", "responses"])
                database.execute(f"UPDATE requests SET {column} = splice({column}) {where}")
                database.execute("UPDATE requests SET checksum = crc(requests, responses)")
            else:
                database.execute(f"UPDATE requests SET {column} = ? {where}", [rng.choice(odd)])
        assert len(read_all(tmp_path)) >= count - 1
