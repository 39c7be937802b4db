"""The rule behind the first sentence, as a table."""

import numpy as np
import pytest

from gateway.config.settings import Settings
from gateway.frontends.status.outlook import (
    Lately,
    lately,
    outlook,
    overall,
    recovery_times,
    relapsed,
    since_recovery,
)
from gateway.telemetry.events import Event
from gateway.telemetry.recent import STEPS, Count, RecentTraffic, Series, TrafficCounts

KINDS = {
    ".": [],
    "e": [Count.ERRORS],
    "o": [Count.REFUSALS],
    "r": [Count.REFUSALS, Count.RATE_LIMITED],
    "i": [Count.INVALID],
}


def got(history, unmended=0):
    """Steps are divided by |, and the current one is last. Each letter is one request."""
    steps = np.zeros((STEPS, len(Count)))
    for step, requests in zip(steps[::-1], history.split("|")[::-1], strict=False):
        for request in requests:
            step[[Count.REQUESTS, *KINDS[request]]] += 1
    return lately(steps, 0, unmended)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], "ok"),
        ([("healthy", ""), ("unloaded", "")], "ok"),
        ([("healthy", "eeee|e"), ("healthy", "")], "degraded"),  # it is called every 2.5 s
        ([("healthy", "e|||e|||e|||"), ("healthy", "")], "degraded"),  # or every 30 s
        ([("healthy", "e" + "|" * 12 + "e|||"), ("healthy", "")], "degraded"),  # or every 2 min
        ([("healthy", "e...|....|.e..|....|..e.|....")], "degraded"),  # a trickle
        ([("healthy", "e|.|.|.|.|" * 3 + ".")], "degraded"),
        ([("healthy", "e|" + ".|" * 12 + "e|" + ".|" * 12 + ".")], "ok"),
        ([("healthy", "." * 999 + "||e||e||e")], "down"),  # a rush that went well hides nothing
        ([("healthy", "e" * 50 + "|||e")], "down"),
        ([("healthy", "e" * 50 + "|||.")], "ok"),  # nor does one answer bring back old errors
        ([("healthy", "e" * 50 + "|" + "." * 40 + "|...|e..")], "ok"),
        ([("healthy", "e" * 96)], "down"),
        ([("healthy", "eee" + "i" * 90)], "down"),
        ([("healthy", "i" * 90)], "ok"),
        ([("healthy", "e")], "ok"),
        ([("healthy", "ee.")], "ok"),
        ([("healthy", "eee" + "." * 40)], "ok"),
        ([("healthy", "eee" + "." * 20)], "degraded"),
        ([("healthy", "o" * 50 + ".")], "degraded"),
        ([("healthy", "o" * 50)], "down"),
        ([("healthy", "oe" * 25)], "down"),
        ([("healthy", "r" * 50)], "ok"),  # another tenant's
        ([("healthy", "r" * 50 + "eee")], "down"),
        ([("healthy", "e" * 50 + "|...|..")], "ok"),  # it has recovered
        ([("healthy", "e" * 50 + "||")], "ok"),  # its callers have left
        ([("degraded", "")], "degraded"),
        ([("hung", ""), ("healthy", "")], "degraded"),
        ([("hung", "....."), ("absent", ""), ("healthy", "eeeee")], "down"),
        ([("starting", ""), ("starting", "")], "starting"),
        ([("starting", ""), ("hung", "")], "down"),
        ([("starting", ""), ("healthy", "")], "ok"),
    ],
)
def test_the_rule(names, expected):
    outlooks = [outlook(state, got(history), state == "starting") for state, history in names]
    assert overall(outlooks, Lately()) == expected


@pytest.mark.parametrize(("own", "expected"), [("rrrr.", "degraded"), ("rrr" + "." * 40, "ok")])
def test_the_viewers_own_rate_counts(own, expected):
    assert overall([outlook("healthy", got(own))], got(own)) == expected


def test_requests_that_never_reached_a_name_count():
    assert overall([outlook("healthy", Lately())], got("ooo.")) == "degraded"


@pytest.mark.parametrize(
    ("history", "unmended", "stands"),
    [
        ("eeee||||||", 100, True),
        ("eeee||||||", 30, False),  # the model has changed its state since
        ("eeee||||||", 0, False),
        ("eeee|||.|||", 100, False),
        ("eeee.||||||", 100, False),
        ("oooo||||||", 100, False),
    ],
)
def test_errors_stand_while_nothing_has_worked_or_changed(history, unmended, stands):
    assert any(got(history, unmended)) == stands


def after_recovery(series, code, ready):
    """The steps of four requests, a minute apart, of which the last came at 1181."""
    table, counts = RecentTraffic(lambda: now), TrafficCounts()
    for now in 1001, 1061, 1121, 1181:
        counts.add_requests(Series("ann", *series), code, [now / 1000])
        table.add(counts.take())
    well_since = recovery_times(ready, Settings(aliases={"front": "a"}).aliases)
    return since_recovery(table.read(None), well_since, now).steps[0]


@pytest.mark.parametrize(
    ("series", "ready", "errors"),
    [
        (("", "a", "1"), [("a", "1", 0)], 4),
        (("", "a", "1"), [("a", "1", 1065)], 3),
        (("", "a", "1"), [("a", "1", 1185)], None),
        (("", "a", "1"), [("a", "1", 0), ("a", "1", 1185)], 4),  # another replica has started
        (("", "a", "1"), [("a", "1", 0), ("a", "2", 1185)], 4),
        (("", "a", ""), [("a", "2", 1185)], None),
        (("front", "", ""), [("a", "1", 1185)], None),  # no target could be chosen
        (("front", "", ""), [("b", "1", 1185)], 4),
    ],
)
def test_errors_from_before_a_recovery_are_forgotten(series, ready, errors):
    found = lately(after_recovery(series, "unavailable", ready)).errors
    assert (found and found.bad) == errors


@pytest.mark.parametrize(("code", "kept"), [("ok", 4), ("rate_limited", 4), ("overloaded", 1)])
def test_a_recovery_forgets_only_what_it_can_have_mended(code, kept):
    steps = after_recovery(("", "a", "1"), code, [("a", "1", 1185)])
    assert steps[:, Count.REQUESTS].sum() == kept


def test_how_long_it_has_been_so_grows():
    assert [got("..|" + "eee|" * n + "eee").errors.lasted for n in (0, 1, 4)] == [0, 10, 40]


@pytest.mark.parametrize(
    ("history", "is_doubted"),
    [("Aa", False), ("AaAa", True), ("AAa", False), ("AaBb", False), ("Aa....Aa", False)],
)
def test_a_recovery_is_doubted_after_two_outages_on_one_replica(history, is_doubted):
    """A letter is a minute. A capital falls sick on that replica, and a small one recovers."""
    events = [
        Event(60 * n, "health", "", "", each.isupper(), "m", "1", each.lower())
        for n, each in enumerate(history)
    ]
    assert relapsed(events, 60 * len(history)) == ({("m", "1")} if is_doubted else set())
