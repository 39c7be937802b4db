"""Sends rows together and apart, to see whether a merged or split model keeps them separate."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Iterator

import numpy as np

from gateway.config.settings import Probe, Settings
from gateway.doctor.report import Finding, Result
from gateway.errors import GatewayError
from gateway.health.probes import SUPPLIED
from gateway.health.samples import generated_request
from gateway.health.supplied import SuppliedProbe
from gateway.routing.attempt import own_attempt
from gateway.routing.merge_rules import is_split
from gateway.tensors import batches, merged
from gateway.tensors.model import Model
from gateway.tensors.tensor import (
    BYTES,
    FLOATS,
    PROBE_ID,
    Reply,
    Request,
    Tensor,
    pack_elements,
    raw,
)
from gateway.worker import Worker

_TIMEOUT = 30.0
_MOST_ROWS = 4
# Of an output's largest value. A batch's size changes the rounding by less, and quantising by more.
_TOLERANCE = {"FP16": 1e-2, "BF16": 5e-2, "FP32": 1e-3, "FP64": 1e-3}
_WORDS = b"the quick brown fox jumps over a lazy dog while rain falls on the old town".split()


async def examine_rows(
    worker: Worker, settings: Settings, repository: str | None
) -> AsyncIterator[Finding]:
    for model in filter(None, map(worker.cluster.known, sorted(worker.cluster.names()))):
        is_merged, check = not worker.plans.of(model, settings).why_not_merged, f"rows {model.name}"
        if model.max_batch < 2 or not (is_merged or is_split(model, settings)):
            continue
        try:
            async with asyncio.timeout(_TIMEOUT):
                difference = await _compare(worker, settings, model, repository)
        except (GatewayError, TimeoutError, merged.CannotShare) as error:
            found = f"its rows were not compared: {str(error) or 'it took too long'}"
            fix = f"give it two unlike rows in models.{model.name}.probe"
            yield Finding(check, Result.NOTE, found, fix)
            continue
        if difference:
            found = f"it is {'merged' if is_merged else 'split'}, but its rows affect each other"
            yield Finding(check, Result.FAILED, f"{found}: {difference}", _fix(model))
        else:
            yield Finding(check, Result.PASSED, "the same answers together and apart")


def _fix(model: Model) -> str:
    fix = f"set models.{model.name}.merge: false, and split: false"
    joined = ", and take dynamic_batching out of its config, as Triton joins callers' rows too"
    return fix if model.sees_requests_apart else fix + joined


async def _compare(worker: Worker, settings: Settings, model: Model, repository: str | None) -> str:
    """How the answers differ. Empty if they do not."""

    async def run(rows: list[Request]) -> Reply:
        inputs = merged.joined_inputs(rows, len(rows)) if len(rows) > 1 else rows[0].inputs
        request = Request(inputs, {}, rows[0].parameters, PROBE_ID, len(rows))
        again = settings.allows_retry(model.names)
        attempt = own_attempt(settings, model, request, _TIMEOUT, may_run_twice=again)
        reply = (await worker.router.send(attempt))[0].answer.result()
        assert reply
        return reply

    given = _working_rows(worker, settings, model, repository)
    rows, answers = [], []
    may_invent = settings.allows_retry(model.names)
    for row in [*given, *(_variations(given[0], model) if may_invent else ())]:
        try:
            answers.append(await run([row]))
            rows.append(row)
        except GatewayError:
            if row is given[0]:
                raise
    alike = len({tuple(bytes(each.data()) for each in row.inputs) for row in rows}) == 1
    if len(rows) == 1:
        rows, answers = rows * 2, answers * 2
    # An output that differs from run to run, such as a time or a sample, shows nothing.
    unsteady = set(_unlike(answers[-1], await run(rows[-1:])))
    for row, answer in zip(rows[1:], answers[1:], strict=True):
        # In pairs, since two rows is all that some models take.
        for other, others in ((rows[0], answers[0]), (rows[-1], answers[-1])):
            parts = merged.share(await run([other, row]), [other, row], model)
            names = {*_unlike(others, parts[0]), *_unlike(answer, parts[1])} - unsteady
            if names:
                return f'output "{min(names)}" changes when another row is sent with it'
    if alike:
        raise GatewayError("every row that it is known to take is the same")
    return ""


def _working_rows(
    worker: Worker, settings: Settings, model: Model, repository: str | None
) -> list[Request]:
    """The rows of the probe that passes."""
    health, own = worker.health.snapshot.best(model.name, model.version), settings.for_model
    sample, probe = health.probes.sample if health else "", own(model.name).probe
    if not (sample and health and health.ready):
        raise GatewayError("no probe of it passes")
    if sample == SUPPLIED and isinstance(probe, Probe):
        request = SuppliedProbe(model.name, probe).request(model, repository)
    else:
        request = generated_request(model, sample, repository)
    cut = batches.cutter(request, model)
    return [cut(row, 1) for row in range(min(request.rows, _MOST_ROWS))]


def _variations(row: Request, model: Model) -> Iterator[Request]:
    """Rows of other ranges, since a dynamically quantised model scales by its batch's.

    An integer of unknown meaning stays as it is, since another value could break the model.
    """
    rng = np.random.default_rng(0)

    def varied(tensor: Tensor, scale: int) -> Tensor:
        data = tensor.data()
        if tensor.datatype == BYTES:
            elements = tensor.elements()
            if all(each.isascii() for each in elements):  # and so is no file
                data = pack_elements([b" ".join([each, *_WORDS[: 2 * scale]]) for each in elements])
        elif tensor.datatype in FLOATS:
            values = tensor.array()
            data = raw((values + scale * rng.random(values.shape)).astype(values.dtype))
        elif tensor.name.lower() == "input_ids":  # any vocabulary has these
            data = raw(rng.integers(8 * scale, size=tensor.count).astype(tensor.array().dtype))
        elif tensor.datatype == "UINT8" and len(tensor.shape) > 3 and not any(data):  # pixels
            data = raw(rng.integers(31 * scale, size=tensor.count, dtype=np.uint8))
        return Tensor(tensor.name, tensor.datatype, tensor.shape, [data])

    for scale in (1, 8):
        inputs = [varied(t, scale) if model.inputs[t.name].batched else t for t in row.inputs]
        yield dataclasses.replace(row, inputs=inputs)


def _unlike(alone: Reply, other: Reply) -> Iterator[str]:
    """The names of the outputs that differ."""
    others = {tensor.name: tensor for tensor in other.outputs}
    for tensor in alone.outputs:
        found = others.get(tensor.name)
        if found is None or (found.datatype, found.count) != (tensor.datatype, tensor.count):
            yield tensor.name
        elif tensor.datatype not in FLOATS:
            if bytes(found.data()) != bytes(tensor.data()):
                yield tensor.name
        else:
            ours, theirs = (each.array().astype(np.float64).ravel() for each in (tensor, found))
            largest = np.abs(ours[np.isfinite(ours)]).max(initial=1e-3)
            if not np.allclose(ours, theirs, 0, _TOLERANCE[tensor.datatype] * largest, True):
                yield tensor.name
