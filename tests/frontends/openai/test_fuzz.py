"""Damaged requests are answered with valid JSON or refused; nothing else may be raised."""

import itertools
import json
import random

import numpy as np
import pytest

from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.frontends.openai.chat import ChatCodec
from gateway.frontends.openai.completions import CompletionCodec
from gateway.frontends.openai.embeddings import EmbeddingsCodec
from gateway.frontends.openai.errors import error_body
from gateway.frontends.openai.generation import GenerationCodec
from gateway.frontends.openai.rerank import RerankCodec
from gateway.tensors import batches, json_body
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Reply, Tensor, byte_size, pack_elements, raw
from gateway.triton import wire
from tests.support.damage import ROUNDS, damage
from tests.text.samples import TEMPLATE, write_tokenizer


def model(name, output, dims, **inputs):
    specs = {
        each: TensorSpec(each, kind, (-1,), True, kind != "INT64" and each not in ("A", "B"))
        for each, kind in inputs.items()
    }
    datatype = "BYTES" if output == "text_output" else "FP32"
    return Model(name, "1", specs, {output: TensorSpec(output, datatype, dims, True)}, max_batch=2)


IDS = {"input_ids": "INT64", "attention_mask": "INT64"}
VLLM = model("vllm", "text_output", (-1,), text_input="BYTES", sampling_parameters="BYTES")
TRTLLM = {"text_input": "BYTES", "stop_words": "BYTES", "max_tokens": "INT32", "seed": "UINT64"}
TRTLLM = model(
    "trt", "text_output", (-1,), **TRTLLM, temperature="FP32", top_p="FP32", top_k="INT8"
)
EMBED = {"input": ["a b", "é", "c"], "dimensions": 2, "encoding_format": "float", "truncate": True}
RERANK = {"query": "a", "documents": ["b c", {"text": "a"}, ""], "top_n": 2}
RERANK |= {"max_tokens_per_doc": 9, "return_documents": True, "rank_fields": ["text"]}
WRITE = {"max_tokens": 5, "temperature": 0.5, "top_p": 1, "top_k": 3, "seed": 1, "stop": ["b", "é"]}
WRITE |= {"n": 1, "tool_choice": "none", "stream": True, "stream_options": {"include_usage": True}}
MESSAGES = [
    {"role": "system", "content": "a", "name": "b"},
    {"role": "user", "content": [{"type": "text", "text": "c"}]},
]
CALL = {"id": "c", "function": {"name": "f", "arguments": '{"x": [1.5, "<s>"]}'}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"$ref": "#"}}}]}
TOOLS |= {"chat_template_kwargs": {"a": [0.5, {"b": None}]}, "parallel_tool_calls": False}
TOOLS["messages"] = [
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "r"},
    {"role": "tool", "tool_call_id": "c", "content": "d"},
]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2.5]}}}
CASES = {
    "embed text": (EmbeddingsCodec, model("text", "Y", (4,), A="BYTES"), EMBED),
    "embed ids": (
        EmbeddingsCodec,
        model("ids", "Y", (-1, 4), **IDS),
        EMBED | {"truncate": "START", "truncate_prompt_tokens": 5, "encoding_format": "base64"},
    ),
    "rerank text": (RerankCodec, model("text", "Y", (1,), A="BYTES", B="BYTES"), RERANK),
    "rerank ids": (RerankCodec, model("ids", "Y", (1,), **IDS), RERANK),
    "completions": (CompletionCodec, TRTLLM, WRITE | {"prompt": ["a b"]}),
    "chat": (ChatCodec, VLLM, WRITE | {"messages": MESSAGES, "response_format": SCHEMA}),
    "tools": (ChatCodec, VLLM, TOOLS),
}


def answer(model, request):
    for tensor in request.inputs:
        assert byte_size(tensor.datatype, tensor.shape, tensor.data()) == tensor.size
    wire.to_message(request, model, "").SerializeToString()
    [spec] = model.outputs.values()
    if spec.datatype == "BYTES":
        return Reply("1", [Tensor(spec.name, "BYTES", (1,), [pack_elements([b"a \xc3"])])])
    shape = (*request.inputs[0].shape[: len(spec.dims)], spec.dims[-1])
    return Reply("1", [Tensor(spec.name, "FP32", shape, [raw(np.ones(shape, np.float32))])])


async def run(kind, model, settings, body):
    codec = kind(json_body.parse(body, 10_000), len(body), settings)
    if preparing := codec.prepare(model):
        await preparing
    reply = answer(model, codec.decode(model, "id"))
    if pieces := codec.pieces:
        spans = itertools.pairwise(pieces.starts)
        parts = [pieces.reduce(*each, answer(model, pieces.request(*each))) for each in spans]
        reply = batches.join_rows(parts, model)
    encoded = codec.encode(reply)
    if isinstance(codec, GenerationCodec):
        text = encoded.chunks[0].decode() + codec.end()
        encoded = codec.whole(text)
    assert json.loads(encoded.chunks[0])["model"] == model.name


@pytest.mark.parametrize("case", CASES)
async def test_damaged_requests(case, tmp_path):
    kind, model, fields = CASES[case]
    template = "{{ tools | tojson | length }}" + TEMPLATE
    text = {"tokenizer": write_tokenizer(tmp_path, chat_template=template), "pooling": "mean"}
    text["tools"] = "mistral"
    settings = Settings(models={"ids": text, "vllm": text})
    body = json.dumps({"model": "m", **fields}).encode()
    await run(kind, model, settings, body)
    rng, refused = random.Random(case), 0
    for _ in range(ROUNDS):
        try:
            await run(kind, model, settings, damage(body, rng))
        except GatewayError as error:
            assert 400 <= error.status < 500
            assert json.loads(error_body(error, "id"))["error"]["message"]
            refused += 1
    assert ROUNDS / 4 < refused < ROUNDS
