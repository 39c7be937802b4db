"""`--since`, which sequences are whole, the report, and the buffer's limits."""

import asyncio
import threading
import time
from collections import Counter
from datetime import UTC, datetime

import pytest

from gateway.capture import recorder as recorder_module
from gateway.capture.reader import Filter, Reader
from gateway.capture.recorder import BUFFER_BYTES, Recorder
from gateway.capture.recording import Recording
from gateway.capture.schema import Flag
from gateway.capture.sweeper import Sweeper
from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.replay.report import Report
from gateway.replay.selection import NOT_WHOLE, Selection
from gateway.replay.since import read_since, write_time
from gateway.telemetry.metrics import Metrics
from gateway.tensors.compare import SAME, Comparison
from gateway.tensors.tensor import Reply, Request, Tensor
from tests.capture.rig import fail_test, ids, row, write

NOW = datetime(2026, 3, 10, 12, tzinfo=UTC)


@pytest.fixture
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("hours_ago", "texts"),
    [
        (1.5, ["90m", "1.5h", "1h30m", " 1 Hour 30 min ago ", "5400s", "-90m", "12:30"]),
        (168, ["7d", "1w", "7 days", "1772539200", "@1772539200.0", "1772539200000"]),
        (14, ["today", "2026-03-10", "2026/03/10", "0:00", "2026-03-10+02:00"]),
        (38, ["Yesterday", "2026-03-09 00:00", "2026-03-08t22:00:00.000z", "20260309"]),
        (27, ["yesterday 11:00", "2026-03-09 9:00 UTC", "2026-03-09 04:00:00 -0500"]),
    ],
)
def test_since_as_people_type_it(two_hours_east, hours_ago, texts):
    found = {text: (NOW.timestamp() - read_since(text, NOW)) / 3600 for text in texts}
    assert found == dict.fromkeys(texts, hours_ago)


@pytest.mark.parametrize("text", ["", "5", "2026", "3 months", "01/02/2026", "25:00", "2027-01-01"])
def test_a_since_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match=r"such as|in the future"):
        read_since(text, NOW)


def test_a_records_own_time_finds_it():
    for at in (1772539200.0, 1772539200.0009996, 1772539200.123):
        assert at - 0.002 < read_since(write_time(at), NOW) <= at


@pytest.mark.parametrize(
    ("steps", "wanted", "whole"),
    [
        ("<1 2 3>", {}, ["<1 2 3>"]),
        ("<1> <2 3> <4", {}, ["<1>", "<2 3>"]),
        ("<1 3>", {}, []),
        ("2 3> <4 5>", {}, ["<4 5>"]),
        ("<1 2 <3 4>", {}, ["<3 4>"]),
        ("<1 2 5 6>", {}, []),  # the end of one and the start of the next are lost
        ("<1! <2 3! 4>! 5>", {}, ["<2 5>"]),
        ("<1 7b 2 8b>", {}, ["<1 7b 2 8b>"]),
        ("<1 7b 2 9b>", {}, []),
        ("<1 2 3> <4 5>", {"id": "2"}, ["<1 2 3>"]),
        ("<1 2 3> <4 5>", {"since": 1}, ["<4 5>"]),
    ],
)
def test_a_sequence_is_whole_or_skipped(tmp_path, steps, wanted, whole):
    """< starts, > ends, ! was refused, and b came through another gateway."""
    now, rows = time.time(), []
    for at, step in enumerate(steps.split()):
        flags = Flag.STARTS * ("<" in step) | Flag.ENDS * (">" in step)
        number = int(step.strip("<>!b")) + ("b" in step) * 2**32
        fields = {"time": now + at, "sent": now + at, "status": 429 if "!" in step else 200}
        rows.append(row(step, flags=flags, sequence="7", step=number, **fields))
    write(tmp_path, [*rows, row("other", sequence="7", step=2, tenant="t", time=now + 1.5)])
    wanted = wanted | ({"since": now + 1} if "since" in wanted else {})
    with Reader(tmp_path, fail_test) as reader:
        selection = Selection(reader, Filter(**wanted))
        found = [" ".join(reader.read(p).row.id for p in each) for each in selection.sequences()]
    assert found == whole
    assert selection.total == len(" ".join(whole).split())
    if not wanted:
        assert selection.total + selection.skipped[NOT_WHOLE] == len(rows) + 1 - steps.count("!")


def test_the_report_names_the_furthest_and_never_rounds_up_to_all():
    report = Report(Counter())
    assert (report.passed, report.lines()) == (False, ["Nothing could be compared."])
    for number in range(100_000):
        report.time(number % 100, 7, 1, 2)
        report.compared("fine", SAME)
    assert report.passed
    for distance in range(20):
        report.compared(f"id{distance}", Comparison(False, distance, "why"))
    report.fail("bad", "model_error", "a\x1b[2Jb\nc")
    first, before, _, _, *named, error = report.lines()
    assert first == "Agreement: 100,000 of 100,021 requests (99.9%). Differing: 20. Errors: 1."
    assert before.startswith("Latency when captured: p50 49.0 ms, p99 98.0 ms.")
    assert named == [f"  id{n}: why (distance {n})" for n in range(19, 9, -1)]
    assert error.endswith(r"The first is bad: a\x1b[2Jb\nc")
    assert not report.passed


async def test_a_disk_that_hangs_fills_only_the_buffer(tmp_path, monkeypatch):
    metrics, disk_answers = Metrics(), threading.Event()
    recorder = Recorder(LiveSettings(Settings(capture={"dir": tmp_path})), metrics)
    write = recorder._writer.write
    monkeypatch.setattr(recorder._writer, "write", lambda *a: disk_answers.wait() and write(*a))
    monkeypatch.setattr(recorder_module, "BUFFER_BYTES", 2**20)
    monkeypatch.setattr(recorder_module, "_LAST_WRITE_SECONDS", 60)
    recorder.start()
    for number in range(20):
        recorder.add(row(str(number), [0] * 12_800))
        while not recorder._writing:
            await asyncio.sleep(0.01)
    assert metrics.captured.take() == {("gateway_captured_total", ("m", "dropped_buffer")): (10,)}
    disk_answers.set()
    await recorder.close()
    assert metrics.captured.take() == {("gateway_captured_total", ("m", "kept")): (10,)}
    assert (ids(tmp_path), recorder.held) == ([str(number) for number in range(10)], 0)


def test_streams_under_way_count_against_the_buffer():
    recorder = Recorder(LiveSettings(Settings()), Metrics())
    reply = Reply("1", [Tensor("Y", "UINT8", (2**20,), [bytes(2**20)])])
    streams = [Recording(recorder, 2**24, Flag.STREAM, Request([]), {}) for _ in range(8)]
    for _ in range(12):
        for stream in streams:
            stream.add_reply(reply)
            assert recorder.held <= BUFFER_BYTES
    assert Counter(stream.dropped for stream in streams) == {"": 5, "dropped_buffer": 3}
    for stream in streams:
        stream.take()
        stream.add_reply(reply)
    assert recorder.held == 0


async def test_a_folder_that_a_reload_has_left_is_still_swept(tmp_path, monkeypatch):
    write(tmp_path, [row()])
    settings = LiveSettings(Settings(capture={"dir": tmp_path, "keep_ms": 3_600_000}))
    await (sweeper := Sweeper(settings)).sweep()
    settings.current = Settings()
    await sweeper.sweep()
    assert ids(tmp_path) == ["a"]
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    await sweeper.sweep()
    assert not list(tmp_path.iterdir())
