"""Which jobs may hold the event loop, and for how long."""

import asyncio
import contextlib
import gzip
import io
import json
import threading

import numpy as np
import pytest

from gateway.errors import InvalidRequest
from gateway.frontends.http import compression
from gateway.frontends.infer.codec import InferCodec, file_body
from gateway.frontends.kserve.codec import V2Codec
from gateway.frontends.kserve.generate import GenerateCodec
from gateway.runtime.executor import CpuExecutor
from gateway.tensors import json_body
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Reply, Tensor, pack_elements

MEDIUM, COUNT = 10**6, 10_000
CODECS = {
    "infer": lambda x, _: InferCodec(
        json_body.parse(dumps({"model": "m", "inputs": {"X": x}}), MEDIUM), {}, 0, MEDIUM
    ),
    "v2": lambda x, datatype: V2Codec(
        "m",
        "",
        [dumps({"inputs": [{"name": "X", "datatype": datatype, "shape": [COUNT], "data": x}]})],
        None,
        MEDIUM,
    ),
    "generate": lambda x, _: GenerateCodec("m", "", dumps({"X": x}), MEDIUM),
}


def dumps(document):
    return json.dumps(document).encode()


def model(datatype):
    return Model("m", "1", {"X": TensorSpec("X", datatype, (-1,))}, {})


@pytest.fixture
def executor():
    with contextlib.closing(CpuExecutor()) as executor:
        yield executor


async def run(executor, job, *arguments, work=MEDIUM):
    """Where the job ended, and what with."""

    def noting():
        try:
            result = job(*arguments)
        except InvalidRequest as refusal:
            result = refusal
        return "loop" if threading.current_thread() is threading.main_thread() else "thread", result

    return await executor.run(work, noting)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("value", "datatype", "parsed_in", "decoded_in"),
    [
        (0.5, "FP32", "loop", "loop"),
        (7, "INT8", "loop", "loop"),
        (7.0, "INT8", "loop", "loop"),
        (True, "BOOL", "loop", "loop"),
        ("NaN", "FP32", "thread", "loop"),
        ("text", "BYTES", "thread", "thread"),
    ],
)
async def test_only_numbers_stay_on_the_loop_and_a_job_that_moves_loses_nothing(
    executor, codec, value, datatype, parsed_in, decoded_in
):
    place, parsed = await run(executor, CODECS[codec], [value] * COUNT, datatype)
    assert place == parsed_in
    place, request = await run(executor, parsed.decode, model(datatype), "id")
    assert (place, request.inputs[0].shape) == (decoded_in, (COUNT,))


async def test_ragged_lists_files_and_compression_go_to_a_thread(executor):
    ragged = CODECS["infer"]([[1, 2]] * COUNT + [[1]], "INT8")
    np.save(file := io.BytesIO(), np.zeros(COUNT))
    npy = InferCodec(file_body(file.getvalue()), {"model": "m"}, 0, MEDIUM)
    for job in (
        (ragged.decode, model("INT8"), "id"),
        (npy.decode, model("INT8"), "id"),
        (compression.inflated_size, [gzip.compress(b"a")], "gzip", MEDIUM),
        (compression.deflate, [b"a"], "gzip"),
    ):
        assert (await run(executor, *job))[0] == "thread"


@pytest.mark.parametrize(
    ("datatype", "data", "encoded_in"),
    [
        ("FP32", np.ones(COUNT, "f4").tobytes(), "loop"),
        ("FP32", np.full(COUNT, np.nan, "f4").tobytes(), "thread"),
        ("BYTES", pack_elements([b"a"] * COUNT), "thread"),
    ],
    ids=["numbers", "not finite", "text"],
)
async def test_so_do_replies_that_are_not_plain_numbers(executor, datatype, data, encoded_in):
    reply = Reply("1", [Tensor("X", datatype, (COUNT,), [data])])
    assert (await run(executor, CODECS["infer"]([], datatype).encode, reply))[0] == encoded_in


async def test_a_requests_own_finished_job_is_no_backlog(executor):
    for _ in range(3):
        await executor.run(MEDIUM, str)
        assert executor.backlog(MEDIUM) == 0


async def test_a_large_job_never_runs_on_the_loop(executor):
    assert await run(executor, str, 1, work=10 * MEDIUM) == ("thread", "1")


async def test_the_loop_turns_between_two_jobs_and_a_cancelled_one_frees_its_place(executor):
    order = []
    jobs = [asyncio.create_task(executor.run(MEDIUM, order.append, index)) for index in range(5)]
    await asyncio.sleep(0)
    jobs[2].cancel()
    while not jobs[-1].done():
        order.append("turn")
        await asyncio.sleep(0)
    assert [item for item in order if item != "turn"] == [0, 1, 3, 4]
    assert all(order[order.index(index) - 1] == "turn" for index in (1, 3, 4))
