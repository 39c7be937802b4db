"""Models as people export them, and replies at odds with their configs. No server runs here."""

import json

import numpy as np
import pytest

from gateway.config.settings import Settings
from gateway.errors import InvalidRequest, ModelError, Unavailable
from gateway.frontends.openai.embeddings import EmbeddingsCodec
from gateway.frontends.openai.rerank import RerankCodec
from gateway.tensors import batches
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import Reply, Tensor, raw
from tests.text.samples import write_tokenizer

TEXTS = ["a", "a b", "c"]


def model(inputs, outputs, max_batch=0, datatype="BYTES", **more):
    def specs(dims_by_name, datatype):
        return {n: TensorSpec(n, datatype, d, max_batch > 0) for n, d in dims_by_name.items()}

    return Model("m", "1", specs(inputs, datatype), specs(outputs, "FP32"), max_batch, **more)


async def decoded(model, rerank=False, **text):
    """The codec, and the shapes of each call's inputs."""
    settings = Settings(models={"m": text})
    if rerank:
        codec = RerankCodec({"model": "m", "query": "a", "documents": TEXTS}, 0, settings)
    else:
        codec = EmbeddingsCodec({"model": "m", "input": TEXTS}, 0, settings)
    if preparing := codec.prepare(model):
        await preparing
    calls = [codec.decode(model, "id")]
    if pieces := codec.pieces:
        calls += [
            pieces.request(start, pieces.furthest_end(start)) for start in pieces.starts[1:-1]
        ]
    return codec, [[tensor.shape for tensor in call.inputs] for call in calls]


def reply(shape, version="1"):
    return Reply(version, [Tensor("Y", "FP32", shape, [raw(np.ones(shape, np.float32))])])


@pytest.mark.parametrize(
    ("inputs", "output", "max_batch", "calls"),
    [
        ({"T": (1,)}, (8,), 2, [[(2, 1)], [(1, 1)]]),
        ({"T": (-1,)}, (-1,), 4, [[(3, 1)]]),
        ({"T": (-1,)}, (-1, 8), 0, [[(3,)]]),
        ({"T": (-1, 1)}, (-1, 8), 0, [[(3, 1)]]),
        ({"T": (-1,)}, (8,), 0, [[(1,)]] * 3),
        ({"Q": (1,), "D": (-1,)}, (-1,), 0, [[(1,), (3,)]]),
        ({"Q": (-1,), "D": (-1,)}, (-1, 1), 0, [[(3,), (3,)]]),
        ({"Q": (1,), "D": (1,)}, (1,), 0, [[(1,), (1,)]] * 3),
    ],
)
async def test_text_inputs_of_any_layout(inputs, output, max_batch, calls):
    assert (await decoded(model(inputs, {"Y": output}, max_batch), len(inputs) == 2))[1] == calls


@pytest.mark.parametrize(
    ("names", "dims", "calls"),
    [
        (["input_ids", "attention_mask"], (-1, -1), [[(3, 8)] * 2]),
        (["INPUT_IDS", "input_mask", "segment_ids"], (1, 6), [[(1, 6)] * 3] * 3),
        (["input_ids", "attention_mask"], (-1,), [[(8,)] * 2] * 3),
        (["input_ids"], (-1, -1), [[(2, 3)], [(1, 4)]]),  # with no mask, nothing is padded
    ],
)
async def test_id_inputs_of_any_layout(tmp_path, names, dims, calls):
    found = model(dict.fromkeys(names, dims), {"Y": (*dims, 4)}, datatype="INT64")
    assert (await decoded(found, tokenizer=write_tokenizer(tmp_path), pooling="mean"))[1] == calls


async def test_which_output_is_the_vector(tmp_path):
    async def chosen(*names, **text):
        outputs = {name: (-1, 4) if name == "tokens" else (4,) for name in names}
        found = model({"input_ids": (-1,)}, outputs, 4, "INT64")
        return (await decoded(found, **text))[0].encoder.output.name

    words = write_tokenizer(tmp_path)
    assert await chosen("tokens", "sentence_embedding", tokenizer=words) == "sentence_embedding"
    assert await chosen("tokens", "sentence_embedding", tokenizer=words, pooling="cls") == "tokens"
    with pytest.raises(InvalidRequest, match=r"set models\.m\.pooling"):
        await chosen("tokens", "pooler_output", tokenizer=words)
    with pytest.raises(InvalidRequest, match=r"set models\.m\.tokenizer"):
        await chosen("tokens")


async def test_a_generator_with_one_float_output_is_no_embedding_model():
    found = model({"text_input": (1,)}, {"cumulative_logprob": (-1,)})
    found.outputs["text_output"] = TensorSpec("text_output", "BYTES", (-1,))
    with pytest.raises(InvalidRequest, match="it writes text"):
        await decoded(found)


async def test_a_stateful_model_does_not_fit():
    with pytest.raises(InvalidRequest, match="keeps state"):
        await decoded(model({"T": (1,)}, {"Y": (8,)}, 4, sequence_slots=1))


@pytest.mark.parametrize("shape", [(3, 6), (3, 1, 6), (18,)])
async def test_replies_that_hold_one_vector_for_each_text(shape):
    codec, _ = await decoded(model({"T": (1,)}, {"Y": (6,)}, 4))
    data = json.loads(codec.encode(reply(shape)).chunks[0])["data"]
    assert [item["embedding"] for item in data] == [[1] * 6] * 3


@pytest.mark.parametrize("shape", [(6,), (1, 6), (6, 3), (3, 2, 6), (3, 0), ()])
async def test_replies_that_do_not(shape):
    codec, _ = await decoded(model({"T": (1,)}, {"Y": (6,)}, 4))
    with pytest.raises(ModelError, match="one result for each of 3 texts"):
        codec.encode(reply(shape))


def test_pieces_from_different_versions_or_of_different_widths_are_not_joined():
    found = model({}, {})
    with pytest.raises(Unavailable, match="changed its version"):
        batches.join_rows([reply((1, 2)), reply((1, 2), "2")], found)
    with pytest.raises(ModelError, match="gave both"):
        batches.join_rows([reply((1, 2)), reply((1, 3))], found)
