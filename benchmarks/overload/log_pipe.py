"""The load on a gateway whose log is not read, in the form of rows.py."""

import uvloop

from benchmarks.measure import print_table
from benchmarks.overload.score import Score
from benchmarks.overload.testbed import INSTANT, callers
from tests.support.log_pipe import LogPipe
from tests.support.servers import Gateway

RATE = 400
SECONDS = 18  # the lines fill the pipe at once, and the gateway's own bound after about 14 s


def log_pipe(testbed, title):
    """400 requests a second, each logged to a pipe that nobody reads"""
    seconds, found = max(testbed.seconds, SECONDS), {}
    with LogPipe(testbed.folder) as pipe:
        for name, prefix in ("a file", ()), ("the unread pipe", pipe.prefix):
            folder, log = testbed.folder / "logging", {"every_request": True}
            with Gateway(folder, testbed.triton, prefix=prefix, log=log) as gateway:
                load = callers(gateway.port, INSTANT, deadline=2)
                uvloop.run(load.poisson(RATE, seconds, testbed.seed))
                found[name] = Score([load], seconds), int(gateway.metric("log_lines_dropped_total"))
    rows = [
        [name, score.outcomes.total(), score.outcomes["ok"], f"{score.served_ms:.1f}", dropped]
        for name, (score, dropped) in found.items()
    ]
    print_table(["Log", "Requests", "Served", "Served p50, ms", "Lines dropped"], rows, title)
    score, dropped = found["the unread pipe"]
    unanswered = score.outcomes["abandoned"] + score.outcomes["broken"]
    yield "not answered", f"{unanswered} of {score.outcomes.total()}", "0", unanswered == 0
    yield "lines dropped and counted", str(dropped), "> 0", dropped > 0


ROWS = [log_pipe]
