"""Loads on a model that has other clients too. Each yields as those in rows.py do."""

import asyncio

from benchmarks.measure import print_table
from benchmarks.overload.rows import SIDES, _served, _show, _together
from benchmarks.overload.score import WARM_UP, Score
from benchmarks.overload.testbed import (
    BATCHING,
    DEADLINE,
    GATEWAY,
    SERIAL,
    TRITON,
    callers,
    patient_callers,
)

JOB_SECONDS, JOB_BATCHES = 4, 40  # a direct job keeps so many batches in Triton's queue


def direct_clients(testbed, title):
    """64 callers go straight to Triton, and 64 through the gateway"""
    rows = []
    for model, workers in (BATCHING, 1), (BATCHING, 2), (SERIAL, 1):
        shares = {}
        for side in SIDES:
            with testbed.port(side, model, workers, deadline=60) as port:
                loads = [patient_callers(each, model) for each in (port, testbed.triton.http_port)]
                _together(*(load.closed_loop(64, testbed.seconds) for load in loads))
            ours, theirs = (Score([load], testbed.seconds).rate for load in loads)
            shares[side] = ours / (ours + theirs)
        case = f"{model.name} model, {workers} worker{'s' * (workers > 1)}"
        rows.append([case, *(f"{share:.0%}" for share in shares.values())])
        yield f"share of the {case}", f"{shares[GATEWAY]:.0%}", "≥ 35%", shares[GATEWAY] >= 0.35
    print_table(["Share of the model", *SIDES], rows, title)


def _run_direct_job(testbed, port, model):
    """Some callers use the front meanwhile, so that it sees the long queue."""
    job = patient_callers(testbed.triton.http_port, model)
    _together(
        job.closed_loop(JOB_BATCHES * model.batch, JOB_SECONDS),
        patient_callers(port, model).closed_loop(4 * model.batch, JOB_SECONDS),
    )


def after_job(testbed, title):
    """60% load, from 2 s after a direct job has ended"""
    for model in BATCHING, SERIAL:
        capacity, scores = testbed.capacity(model), {}
        for side in SIDES:
            with testbed.port(side, model) as port:
                _run_direct_job(testbed, port, model)
                _together(asyncio.sleep(2))
                load = callers(port, model)
                _together(load.poisson(0.6 * capacity, testbed.seconds, testbed.seed))
            scores[side] = Score([load], testbed.seconds, DEADLINE, warm_up=0)
        _show(f"{title}: the {model.name} model", scores, capacity)
        yield _served(scores[GATEWAY], 0.99, f"served by the {model.name} model")


def patient_after_job(testbed, title):
    """64 patient callers, just after a direct job"""
    capacity, scores = testbed.capacity(BATCHING), {}
    for side in SIDES:
        with testbed.port(side, BATCHING, deadline=60) as port:
            _run_direct_job(testbed, port, BATCHING)
            load = patient_callers(port, BATCHING)
            _together(load.closed_loop(64, WARM_UP))
        scores[side] = Score([load], WARM_UP, warm_up=0)
    _show(f"{title}, for {WARM_UP:.0f} s", scores, capacity)
    ratio = scores[GATEWAY].rate / scores[TRITON].rate
    yield f"throughput over {TRITON}", f"{ratio:.2f}x", "≥ 0.9x", ratio >= 0.9


ROWS = [direct_clients, after_job, patient_after_job]
