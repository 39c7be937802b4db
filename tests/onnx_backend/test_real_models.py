"""Other people's exports, with no config, against onnxruntime's own answers."""

import numpy as np
import onnxruntime
import pytest
import tokenizers

from gateway.demo import fetch_weights
from tests.support.onnx_models import classifier, write_onnx
from tests.support.servers import Gateway

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    tokenizer, weights = fetch_weights()
    files = {"iris": classifier(), "minilm": weights.read_bytes()}
    files = {name: write_onnx(folder / "models", name, model) for name, model in files.items()}
    arguments = "serve", "--model-repository", folder / "models"
    settings = {"minilm": {"tokenizer": str(tokenizer.parent), "pooling": "mean"}}
    with Gateway(folder, arguments=arguments, models=settings) as gateway:
        yield gateway, files, tokenizer


def compare(served, name, inputs):
    gateway, session = served[0], onnxruntime.InferenceSession(served[1][name])
    reply = gateway.infer(name, {each: values.tolist() for each, values in inputs.items()})
    for output, expected in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        assert np.array_equal(
            np.array(reply.json()["outputs"][output.name], expected.dtype), expected
        )
    described = gateway.http.get(f"/models/{name}").json()
    assert described["health"] == "healthy"
    assert gateway.http.post("/infer", json=described["example"]).is_success
    return expected


def test_a_scikit_learn_classifier(served):
    compare(served, "iris", {"X": np.random.default_rng(0).random((150, 4), np.float32) * 7})


def test_minilm(served):
    text = "How many people live in Berlin?"
    ids = np.array(
        [tokenizers.Tokenizer.from_file(served[2]).compile().encode(text, padding=None).ids]
    )
    states = compare(
        served,
        "minilm",
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0},
    )
    reply = served[0].http.post("/v1/embeddings", json={"model": "minilm", "input": [text, "a"]})
    mean = states[0].mean(axis=0)
    assert np.allclose(reply.json()["data"][0]["embedding"], mean / np.linalg.norm(mean), atol=1e-5)
