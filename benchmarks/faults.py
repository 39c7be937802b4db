"""Breaks real models and Tritons under a gateway with default settings, and times its reaction."""

import argparse
import contextlib
import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import met, print_machine, print_table
from benchmarks.servers import scratch
from tests.health import lifelike
from tests.health.faults import X, callers, is_in, wait_for_state
from tests.health.lifelike import BAD_SIGNAL, BATCHING, SIGNAL, checked, generate
from tests.support.repository import write_model
from tests.support.servers import Gateway, Triton, wait_for


def tritons(folder, models, *arguments, count=1):
    return [Triton(folder / f"triton{n}", models, *arguments) for n in range(count)]


@contextlib.contextmanager
def serving(folder, replicas):
    with contextlib.ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(replica)
        yield stack.enter_context(Gateway(folder / "gateway", *replicas))


def offer(call, rate, seconds):
    """The statuses of calls that are made at a steady rate, however slowly they are answered."""
    began, calls = time.monotonic(), []
    with ThreadPoolExecutor(64) as pool:
        for n in range(round(rate * seconds)):
            time.sleep(max(began + n / rate - time.monotonic(), 0))
            calls.append(pool.submit(call))
    return [each.result().status_code for each in calls]


@contextlib.contextmanager
def in_background(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(function, *arguments)


def watching(gateway):
    return callers(1, lambda: gateway.status("ready"), pause=0.1)


def seconds_until(condition, limit):
    began = time.monotonic()
    try:
        wait_for(condition, limit, every=0.1)
    except AssertionError:
        return math.inf
    return time.monotonic() - began


def within(what, condition, target):
    seconds = seconds_until(condition, 2 * target)
    measured = f"{seconds:.1f} s" if seconds < math.inf else f"over {2 * target} s"
    return what, measured, f"{target} s", seconds <= target


def turns_unready(gateway, target):
    return within("time to unready", lambda: gateway.status("ready") == 503, target)


def share(what, statuses, target=100):
    good = statuses.count(200)
    percent = 100 * good / len(statuses)
    return what, f"{percent:.1f}% ({good} of {len(statuses)})", f"{target}%", percent >= target


def equal(what, measured, target):
    return what, measured, target, measured == target


def long_generation(folder):
    """One 18 s generation on a model with two instances"""
    models = {"alone": lifelike.llm(), "shared": lifelike.llm(), "chat": lifelike.llm(prefix="u")}
    with (
        serving(folder, tritons(folder, models)) as gateway,
        watching(gateway) as ready,
        ThreadPoolExecutor() as pool,
    ):
        long = [pool.submit(generate, gateway, m, 18 * lifelike.TOKENS_A_SECOND) for m in models]
        # Other callers come late, because their requests would show that the model is alive.
        time.sleep(12)
        others = offer(lambda: generate(gateway, "shared", 1), 5, 5)
        others += [each.result().status_code for each in long]
    yield share("ready", ready)
    yield share("served", others)


def poisoned(folder):
    """One of two replicas begins to fail a model that needs 64 values, at 50 a second"""
    pair = tritons(folder, {"m": checked(fewest=64, seconds=0.005)}, count=2)
    with serving(folder, pair) as gateway:

        def call():
            return gateway.infer("m", SIGNAL)

        offer(call, 50, 3)
        pair[0].control("m").set("broken")
        yield share("served over 16 s", offer(call, 50, 16), 97)
        with callers(1, call, pause=0.02):
            pair[1].control("m").set("broken")
            yield within("both fail: time to unready", lambda: gateway.status("ready") == 503, 12)


def poisoned_without_a_probe(folder):
    """The same, for a model that refuses every generated probe"""
    pair = tritons(folder, {"m": checked(varied=True, seconds=0.005)}, count=2)
    with serving(folder, pair) as gateway:
        offer(lambda: gateway.infer("m", SIGNAL), 50, 3)
        pair[0].control("m").set("broken")
        yield share("served over 16 s", offer(lambda: gateway.infer("m", SIGNAL), 50, 16), 97)


def broken_from_the_start(folder):
    """One of two replicas fails from its start, at 100 a second"""
    pair = tritons(folder, {"m": checked(seconds=0.005)}, count=2)
    pair[0].control("m").set("broken")
    with serving(folder, pair) as gateway:
        yield share("served over 15 s", offer(lambda: gateway.infer("m", SIGNAL), 100, 15), 98)


def always_raises(folder):
    """A version raises on every request, on the only replica"""
    (triton,) = tritons(folder, {"m": checked()})
    triton.control("m").set("broken")
    with serving(folder, [triton]) as gateway:
        offer(lambda: gateway.infer("m", X), 50, 2)
        time.sleep(0.5)  # for every worker to report
        status, entry = lifelike.deep_entry(gateway, "m")
        yield equal("status of /health/deep", status, 200)
        yield equal("failures that it shows", entry["requests_failed"], 100)
        doctor = Gateway(folder / "doctor", triton, arguments=("doctor", "--strict")).launch()
        yield equal("exit code of doctor --strict", doctor.process.wait(90), 1)
        yield equal('it says "could not verify"', "could not verify" in doctor.log(), True)


def bad_caller(folder):
    """One caller sends only bad input to two replicas, at 50 a second for 15 s"""
    pair = tritons(folder, {"m": checked(BATCHING)}, count=2)
    with serving(folder, pair) as gateway:
        with watching(gateway) as ready:
            offer(lambda: gateway.infer("m", BAD_SIGNAL), 50, 15)
        yield share("ready", ready)
        yield equal("ejections", round(gateway.metric("ejections_total")), 0)


def cached_hang(folder):
    """A model with a response cache and integer inputs hangs"""
    models = {"m": checked(lifelike.CACHED + BATCHING, "INT64", below=100)}
    (triton,) = tritons(folder, models, *lifelike.WITH_CACHE)
    with serving(folder, [triton]) as gateway:
        triton.control("m").set("hang")
        yield turns_unready(gateway, 15)


def old_version_hangs(folder):
    """Version 1 hangs while version 2 works"""
    source = checked(lifelike.ALL_VERSIONS)
    (triton,) = tritons(folder, {"m": source})
    write_model(triton.repository, "m", source, version=2)
    with serving(folder, [triton]) as gateway:
        with callers(1, lambda: gateway.infer("m", X).status_code, pause=0.1) as newest:
            triton.control("m").set("hang-1")
            yield within(
                "time until version 1 is unready",
                lambda: not gateway.http.get("/v2/models/m/versions/1/ready").is_success,
                15,
            )
        yield share("version 2 served", newest)


def _ensembles(folder, count, target):
    with tritons(folder, lifelike.ensembles(count))[0] as triton:
        gateway = Gateway(folder / "gateway", triton).launch()
        try:
            yield within("from launch to ready", lambda: gateway.status("ready") == 200, target)
        finally:
            gateway.__exit__()


def ensembles_60(folder):
    """60 ensembles share one batching step"""
    return _ensembles(folder, 60, 15)


def ensembles_200(folder):
    """200 ensembles share one batching step"""
    return _ensembles(folder, 200, 60)


def cold_replica(folder):
    """A replica returns, and its first inference takes 2 s; callers have 500 ms"""
    pair = tritons(folder, {"m": checked(seconds=0.005)}, count=2)
    with serving(folder, pair) as gateway:
        pair[0].stop()
        pair[0].control("m").set("cold")
        with in_background(pair[0].start):
            statuses = offer(lambda: gateway.infer("m", X, timeout_ms=500), 50, 12)
        yield share("served", statuses)
        yield equal("it is called again", lifelike.callers_seen(pair[0], "m") > 0, True)


def frozen_stream(folder):
    """A replica freezes while it streams"""
    (triton,) = tritons(folder, {"m": lifelike.VLLM})
    with (
        serving(folder, [triton]) as gateway,
        lifelike.long_stream(gateway, "m") as events,
        lifelike.frozen(triton),
    ):
        began = time.monotonic()
        _, last = list(events)[-1]
        seconds = time.monotonic() - began
    yield "time until the stream ends", f"{seconds:.1f} s", "5 s", seconds <= 5
    yield equal("its error", last.get("code"), "replica_lost")


def late_statistics(folder):
    """Statistics are 15 s late from a Triton that answers inferences"""
    (triton,) = tritons(folder, {"m": checked()})
    with (
        serving(folder, [triton]) as gateway,
        watching(gateway) as ready,
        lifelike.late_statistics(triton),
    ):
        statuses = offer(lambda: gateway.infer("m", X), 10, 15)
    yield share("ready", ready)
    yield share("served", statuses)


def idle_hang(folder):
    """A model hangs with no traffic"""
    (triton,) = tritons(folder, {"m": checked()})
    with serving(folder, [triton]) as gateway:
        triton.control("m").set("hang")
        yield turns_unready(gateway, 15)


def busy_hang(folder):
    """A model hangs under traffic"""
    (triton,) = tritons(folder, {"m": checked(BATCHING)})
    with (
        serving(folder, [triton]) as gateway,
        callers(4, lambda: gateway.infer("m", X, timeout_ms=1000), pause=0.05),
    ):
        time.sleep(2)
        triton.control("m").set("hang")
        yield turns_unready(gateway, 15)


def killed_process(folder):
    """A model's process is killed"""
    (triton,) = tritons(folder, {"m": checked()})
    with serving(folder, [triton]) as gateway:
        os.kill(triton.control("m").pids()[0], signal.SIGKILL)
        yield turns_unready(gateway, 10)


def other_clients(folder):
    """Triton's other clients keep a queue of 15 s at a model"""
    (triton,) = tritons(folder, {"m": checked(seconds=0.5)})
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
    with serving(folder, [triton]) as gateway, watching(gateway) as ready:
        url = f"{triton.url}/v2/models/m/infer"
        with callers(30, lambda: gateway.http.post(url, json=body)):
            time.sleep(8)
    yield share("ready", ready)


def triton_returns(folder):
    """Triton is killed, and started again"""
    (triton,) = tritons(folder, {"m": checked()})
    with serving(folder, [triton]) as gateway:
        wait_for_state(gateway, "m", "healthy")
        triton.server().kill()
        yield turns_unready(gateway, 10)
        triton.stop()
        wait_for(lambda: not is_in(gateway, "m", "healthy"))
        triton.start()
        seconds = seconds_until(lambda: gateway.status("ready") == 200, 30)
        yield "from its return to ready", f"{seconds:.1f} s", "", None


ROWS = [
    long_generation,
    poisoned,
    poisoned_without_a_probe,
    broken_from_the_start,
    always_raises,
    bad_caller,
    cached_hang,
    old_version_hangs,
    ensembles_60,
    ensembles_200,
    cold_replica,
    frozen_stream,
    late_statistics,
    idle_hang,
    busy_hang,
    killed_process,
    other_clients,
    triton_returns,
]


def measure(row):
    with scratch() as folder:
        return [
            [row.__doc__ if not n else "", *cells, "" if passed is None else met(passed)]
            for n, (*cells, passed) in enumerate(row(folder))
        ]


def main():
    rows = {row.__name__.replace("_", "-"): row for row in ROWS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--at-once", type=int, default=1, help="how many rows run together (1)")
    options = parser.parse_args()

    print_machine()
    with ThreadPoolExecutor(options.at_once) as pool:
        measured = pool.map(measure, [rows[name] for name in options.rows])
        lines = [line for each in measured for line in each]
    print_table(["Case", "Figure", "Measured", "Target", "Met"], lines)


if __name__ == "__main__":
    main()
