import json
import logging

from gateway.telemetry.logs import JsonLines, TextLines, Throttle, fields


def test_a_flood_becomes_a_line_a_second_that_counts_the_rest():
    throttle = Throttle()
    admitted = [throttle.admit("overloaded", 100 + i / 1000) for i in range(5001)]
    lines = [skipped for skipped in admitted if skipped is not None]
    assert len(lines) == 15
    assert len(lines) + sum(lines) == len(admitted)
    assert throttle.admit("model_error", 105) == 0


def test_users_text_stays_on_its_line():
    text = 'a\n{"level": "error"}\x1b[2J'
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO", **fields(id=text)})
    assert TextLines().format(record).isprintable()
    assert JsonLines().format(record).isprintable()
    assert json.loads(JsonLines().format(record))["id"] == text
