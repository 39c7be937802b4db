"""Writing, sweeping and reading the folder, with no server."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gateway.capture.folder import list_files, sweep
from gateway.capture.writer import Writer
from gateway.config.capture import Capture
from gateway.errors import SetupError
from gateway.server.preflight import check_files
from tests.capture.rig import ids, records, row, run, size_of, write
from tests.support.settings import load_settings

RELEASED = Path(__file__).parents[1] / "compatibility/released/capture-1"
# Dies in the middle of a write that has already changed the file.
KILLED_WRITER = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE requests SET id = 'half written', requests = zeroblob(50000)")
os.kill(os.getpid(), 9)
"""


def test_what_version_1_wrote_still_opens():
    printed = run("requests", "--dir", RELEASED).stdout.splitlines()
    expected = (RELEASED / "requests.jsonl").read_text().splitlines()
    assert len(printed) == len(expected) > 5
    for found, wanted in zip(printed, expected, strict=True):
        assert json.loads(wanted).items() <= json.loads(found).items()


def test_a_newer_version_is_named(tmp_path):
    write(tmp_path, [row()])
    with contextlib.closing(sqlite3.connect(next(tmp_path.iterdir()))) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SetupError, match="version 2, and this release reads up to 1; upgrade"):
        records(tmp_path)


@pytest.mark.parametrize("umask", [0, 0o277])
def test_a_kill_damages_nothing_and_only_the_user_can_read(tmp_path, umask):
    folder, before = tmp_path / "new/deep?#%", os.umask(umask)
    try:
        write(folder, [row(str(n)) for n in range(50)])
        subprocess.run([sys.executable, "-c", KILLED_WRITER, next(folder.iterdir())])
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder.parent, folder)] == [0o700] * 2
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 2
    left = {path: path.read_bytes() for path in folder.iterdir()}
    assert ids(folder) == [str(n) for n in range(50)]
    assert {path: path.read_bytes() for path in folder.iterdir()} == left


@pytest.mark.slow
@pytest.mark.parametrize("values", [2, 250, 8000])
def test_the_size_holds_over_several_writers_and_the_oldest_go(tmp_path, values):
    limit, writers, count = 2**20, [Writer() for _ in range(3)], 0
    rows_at_once = max(20_000 // (8 * values + 200), 1)
    for turn in range(90):
        rows = [row(str(count + n), [0] * values) for n in range(rows_at_once)]
        count += rows_at_once
        write(tmp_path, rows, writers[turn % 3], workers=3, max_bytes=limit)
        assert size_of(tmp_path) <= limit
    kept = ids(tmp_path)
    assert size_of(tmp_path) > limit / 3
    assert "0" not in kept
    assert kept[-3 * rows_at_once :] == [str(n) for n in range(count - 3 * rows_at_once, count)]


def test_age_and_what_is_not_ours(tmp_path):
    folder, now = tmp_path / "capture", time.time()
    writer = write(folder, [row("old", time=now - 100)], keep_ms=200_000)
    write(folder, [row("new", time=now - 50)], writer, keep_ms=200_000)
    old, new = sorted(folder.iterdir())
    (outside := tmp_path / "outside").write_text("mine")
    others = [folder / name for name in ("notes.sqlite", f"{old.name}.bak", "capture-1.sqlite")]
    for path in others:
        path.write_bytes(bytes(2**18))
    (link := folder / old.name.replace(old.name[-12:-7], "00000")).symlink_to(outside)
    (inner := folder / "kept").mkdir()
    shutil.copy(old, inner)
    assert sweep(Capture(dir=folder, keep_ms=75_000, max_bytes=2**17))
    assert ids(folder) == ["new"]
    Path(f"{new}-journal").touch()
    assert not sweep(Capture(dir=folder, keep_ms=1000))
    assert set(folder.iterdir()) == {*others, link, inner}
    assert ids(inner) == ["old"]


def test_a_writer_goes_on_after_its_folder_is_removed_or_a_reader_stands_still(tmp_path):
    writer = write(folder := tmp_path / "capture", [row("a")])
    shutil.rmtree(folder)
    write(folder, [row("b")], writer)
    with contextlib.closing(sqlite3.connect(next(folder.iterdir()))) as stuck:
        stuck.executescript("BEGIN; SELECT * FROM requests")
        write(folder, [row("c")], writer)
    assert ids(folder) == ["b", "c"]


def test_filters_and_order_over_files(tmp_path):
    now = time.time()
    write(tmp_path, [row("c", time=now - 1, alias="n"), row("a", time=now - 3)]).finish()
    write(tmp_path, [row("b", time=now - 2, tenant="t", model="n", body_id="it's %")])
    (tmp_path / "capture-9000000000000-0000000000000000.sqlite").touch()  # only just made
    assert ids(tmp_path) == ["a", "b", "c"]
    assert ids(tmp_path, model="n") == ids(tmp_path, since=now - 2) == ["b", "c"]
    assert ids(tmp_path, tenant="t") == ids(tmp_path, id="it's %") == ["b"]
    assert ids(tmp_path, id="chatcmpl-a") == ["a"]
    assert ids(tmp_path, id="%") == ids(tmp_path, id="a", model="n") == []


def test_more_rows_and_files_than_are_read_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.capture.reader._ROWS_AT_ONCE", 3)
    monkeypatch.setattr("gateway.capture.reader._OPEN_FILES", 2)
    now = time.time()
    for file in range(4):
        write(tmp_path, [row("same", [n], time=now + n) for n in range(file, 28, 4)]).finish()
    for wanted in {}, {"id": "same"}:
        assert [each["inputs"]["X"][0] for each in records(tmp_path, **wanted)] == [*range(28)]


def test_a_changed_value_is_noticed_and_the_rest_is_printed(tmp_path):
    write(tmp_path, [row("a", [1234.5]), row("b")])
    path = Path(list_files(tmp_path)[0].path)
    path.write_bytes(path.read_bytes().replace(b"\x00\x50\x9a\x44", b"\x00\x51\x9a\x44", 1))
    done = run("requests", "--dir", tmp_path, code=1)
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == ["b"]
    assert f"some records of {path.name} cannot be read" in done.stderr


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("models: {m: {capture: 0.5}}", r"^bad setting capture: models.m.capture needs a folder"),
        ("{capture: {dir: c}, models: {m: {capture: 10}}}", "models.m.capture .* 1"),
        ("capture: {dir: c, max_bytes: 20}", "capture.max_bytes"),
        ("capture: {dir: ''}", "capture.dir"),
        ("{capture: {dir: }, models: {m: {capture: 1}}}", "capture.dir"),
        ("capture: {dir: gateway.yaml/c}", "gateway.yaml is not a folder"),
    ],
)
def test_bad_settings_stop_the_start(tmp_path, text, phrase):
    (config := tmp_path / "gateway.yaml").write_text(text)
    with pytest.raises(SetupError, match=phrase):
        check_files(load_settings({}, str(config))[0])
