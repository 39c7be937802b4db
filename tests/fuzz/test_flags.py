"""A damaged time on the command line is read, or refused with a message."""

import random
import time
from argparse import ArgumentTypeError
from datetime import UTC, datetime

from gateway.replay.flags import _since
from gateway.tenants.keys_command import _expiry
from gateway.tenants.keys_file import read_date
from tests.support.damage import ROUNDS, refusals, splice

IN_TIMES = [*"-+:./ TZwh0\0\udcff\u0663\u017f", "9" * 9, "9" * 400, "0001", "9999", "+23:59", "24"]
IN_TIMES = [each.encode(errors="surrogateescape") for each in IN_TIMES]


def damaged(*valid):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        yield splice(rng.choice(valid), rng, IN_TIMES).decode(errors="surrogateescape")


def test_damaged_values_of_since():
    def read(text):
        assert -1e20 < _since(text) <= time.time()

    dates = b"2020-03-01 14:30:00.5 +02:00", b"2020/03/01", b"0001-01-02T00:00Z", b"@1600000000"
    texts = damaged(*dates, b"1h 30.5m ago", b"yesterday 9:30 utc", b"0:00")
    assert 0.5 < refusals(read, texts, ArgumentTypeError) < 1


def test_damaged_values_of_expires():
    def read(text):
        written = f"{_expiry(text):%Y-%m-%dT%H:%M:%SZ}"
        assert read_date(written) >= began

    began = datetime.now(UTC).replace(microsecond=0)
    texts = damaged(b"30d", b"12 h", b"2999-01-31", b"9999-12-31T12:00:00.5-02:00")
    assert 0.5 < refusals(read, texts, ArgumentTypeError) < 1
