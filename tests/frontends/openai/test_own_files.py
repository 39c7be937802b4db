"""A model's own files decide its vectors and scores, and no step is applied twice."""

import json
import math

import numpy as np
import pytest

from tests.frontends.openai.setting import BATCHES, IDS, MODELS, client_of, refused, tensors
from tests.support.repository import ModelSource, tensor
from tests.support.servers import FEW_THREADS, Gateway, Triton
from tests.text.samples import write_modules

pytestmark = pytest.mark.slow

TAKES_IDS = BATCHES + tensors("input", "INT64", [-1], *IDS)
TOKENS = tensor("output", "last_hidden_state", "FP32", [-1, 4])
OWN = ModelSource(
    "token_states", TAKES_IDS + TOKENS + tensor("output", "sentence_embedding", "FP32", [4])
)
SOURCES = {name: MODELS[name] for name in ("bert", "embed", "cross", "pairs")}
SOURCES |= {"overridden": MODELS["bert"], "own": OWN, "prompted": MODELS["embed"]}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton"), SOURCES, FEW_THREADS) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_files")
    weights = {"linear.weight": np.eye(3, 4, dtype=np.float32), "linear.bias": np.ones(3)}
    dense = {"in_features": 4, "out_features": 3, "activation_function": "torch.nn.Identity"}
    encoder = write_modules(
        folder / "encoder",
        ("Pooling", {"pooling_mode_lasttoken": True}),
        ("Dense", dense, weights),
        sentence_bert_config={"do_lower_case": True, "max_seq_length": 6},
        config_sentence_transformers={"prompts": {"q": "h "}, "default_prompt_name": "q"},
        tokenizer_config={"padding_side": "left"},
    )
    scorer = write_modules(folder / "scorer", config={"id2label": {"0": "score"}})
    models = {name: {"probe": "off", "tokenizer": encoder} for name in SOURCES}
    models["overridden"] |= {"pooling": "cls", "prompt": "", "truncate": "start"}
    models["prompted"] = {"probe": "off", "prompt": "h "}
    models["cross"] |= {"tokenizer": scorer, "truncate": "end"}
    models["pairs"]["tokenizer"] = scorer
    with Gateway(folder, triton, models=models) as server:
        yield server


@pytest.fixture(scope="module")
def client(gateway):
    with client_of(gateway) as client:
        yield client


@pytest.fixture(scope="module")
def embed(client):
    def call(model, *texts, **more):
        reply = client.embeddings.create(model=model, input=list(texts), extra_body=more)
        return [item.embedding for item in reply.data]

    return call


def test_the_files_say_how_to_pool(client, embed):
    # The last token's id and place, and the sum of the ids, each with the bias of 1.
    assert embed("bert", "A b", "a") == [[4, 5, 26], [4, 4, 21]]
    assert "bert" in [model.id for model in client.models.list()]


def test_settings_win(embed):
    assert embed("overridden", "a") == [[3, 1, 10]]
    assert embed("overridden", "h h a a a a") == embed("overridden", "a a a a")
    assert embed("overridden", "a a a a h h", truncate="END") == embed("overridden", "a a a a")
    with pytest.raises(Exception, match="is 6 tokens"):
        embed("overridden", "a " * 5, truncate=False)


def test_a_models_own_vector_stays_unchanged(embed, triton):
    assert embed("own", "a", "a b") == [[4, 0, 40, 2], [4, 0, 50, 2]]
    # It pads on the left, which would shift positions, so the gateway does not pad at all.
    assert sorted(map(json.loads, triton.control("own").lines())) == [[1, 4], [1, 5]]


def test_a_model_that_takes_text_gets_only_a_prompt_from_the_settings(embed, client):
    assert embed("embed", "h a") == embed("prompted", "a") != embed("embed", "a")
    refused(
        client.embeddings.create, 400, "input", "models.bert.truncate", model="bert", input="a " * 9
    )


def test_only_logits_get_the_activation(gateway):
    def score(model, document):
        body = {"model": model, "query": "aa", "documents": [document]}
        return gateway.http.post("/v1/rerank", json=body).json()["results"][0]["relevance_score"]

    assert score("cross", "a") == pytest.approx(1 / (1 + math.exp(-7)))
    assert score("cross", "a " * 99) == 1  # which the setting has cut
    assert score("pairs", "aaa") < 0
