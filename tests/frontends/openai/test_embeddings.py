import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.frontends.openai.setting import MODELS, client_of, model_settings, refused
from tests.support.servers import Gateway, wait_for
from tests.text.samples import ids_of


def counts(text):
    return [text.count(letter) for letter in "abcdefgh"]


def texts(count, longest=9):
    rng = random.Random(count)
    return [" ".join(rng.choices("abcdefgh", k=rng.randint(0, longest))) for _ in range(count)]


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


def pooled(text, how="mean"):
    ids = [2, *ids_of(text), 3]
    states = np.array([[token, place, sum(ids), 1] for place, token in enumerate(ids)])
    vector = states.mean(axis=0) if how == "mean" else states[0]
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("model", ["embed", "one_at_a_time"])
@pytest.mark.parametrize("more", [{}, {"encoding_format": "float"}])
def test_a_models_own_vectors_are_unchanged(client, model, more):
    reply = client.embeddings.create(model=model, input="a bad café\0", **more)
    assert vectors(reply) == [counts("a bad café")]
    assert (reply.object, reply.model, reply.version, reply.usage.total_tokens) == (
        "list",
        model,
        "1",
        0,
    )
    some = texts(9)
    assert vectors(client.embeddings.create(model=model, input=some, **more)) == [
        *map(counts, some)
    ]


def test_base64_is_float32_whatever_the_model_gives(client):
    reply = client.embeddings.create(model="one_at_a_time", input="aab", encoding_format="base64")
    assert np.frombuffer(base64.b64decode(reply.data[0].embedding), "<f4").tolist() == counts("aab")


def test_the_most_texts_run_in_the_models_batches_and_come_back_in_order(client, journal):
    some = texts(2048)
    assert vectors(client.embeddings.create(model="embed", input=some)) == [*map(counts, some)]
    assert journal("embed") == ["4 {}"] * 512
    refused(
        client.embeddings.create, 400, "input", "2049", "2048", model="embed", input=[*some, ""]
    )


def test_pieces_shrink_beside_a_hurried_caller_and_the_vectors_are_the_same(
    triton, tmp_path, journal
):
    models = {name: {"probe": "off", **own} for name, own in model_settings(tmp_path).items()}
    models |= {name: {"probe": "off"} for name in MODELS.keys() - models.keys()}
    some, hurry = texts(50), {"X-Timeout-Ms": "900"}
    with Gateway(tmp_path, triton, models=models) as gateway, client_of(gateway) as client:
        for model, expected in ("embed", counts), ("bert", pooled):
            body = {"model": model, "input": "a"}
            wait_for(
                lambda b=body: gateway.http.post("/v1/embeddings", json=b, headers=hurry).is_success
            )
            reply = client.embeddings.create(model=model, input=some)
            assert np.allclose(vectors(reply), [*map(expected, some)], atol=1e-6)
    assert journal("embed").count("1 {}") > 2


def test_dimensions_shortens_and_scales(client):
    reply = client.embeddings.create(model="embed", input=["aaabbbbcc", "h"], dimensions=2)
    assert np.allclose(vectors(reply), [[0.6, 0.8], [0, 0]])
    whole = client.embeddings.create(model="embed", input="hh", dimensions=8)
    assert vectors(whole) == [counts("h")]
    refused(
        client.embeddings.create, 400, "dimensions", "8", model="embed", input="a", dimensions=9
    )


@pytest.mark.parametrize("count", [1, 3, 50])
@pytest.mark.parametrize(("model", "how"), [("bert", "mean"), ("fixed", "cls")])
def test_the_gateway_tokenizes_pads_and_pools(client, model, how, count):
    some = texts(count)
    reply = client.embeddings.create(model=model, input=some)
    assert np.allclose(vectors(reply), [pooled(text, how) for text in some], atol=1e-6)
    tokens = sum(len(text.split()) + 2 for text in some)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (tokens, tokens)


def test_short_texts_are_not_padded_to_a_long_one(client, journal):
    client.embeddings.create(model="bert", input=["a " * 18, "a", "b", "c", "d"])
    assert sorted(journal("bert")) == ["[1, 20]", "[4, 8]"]


@pytest.mark.parametrize(("model", "limit"), [("bert", 20), ("fixed", 12)])
def test_a_long_text_is_refused_unless_the_request_asks_for_truncation(client, model, limit):
    fits, how = "a " * (limit - 2), "mean" if model == "bert" else "cls"
    request = {"model": model, "input": [fits, fits + "h"]}
    phrases = "input[1]", f"has {limit + 1} tokens", f"is {limit} tokens", '"truncate": true'
    refused(client.embeddings.create, 400, "input", *phrases, **request)
    for asked, kept in (
        ({"truncate": True}, fits),
        ({"truncate": "END"}, fits),
        ({"truncate": "START"}, fits[2:] + "h"),
        ({"truncate_prompt_tokens": -1}, fits),
        ({"truncate_prompt_tokens": 4}, "a a"),
    ):
        reply = client.embeddings.create(**request, extra_body=asked)
        assert np.allclose(reply.data[1].embedding, pooled(kept, how), atol=1e-6)


def test_a_huge_text_is_not_tokenized_whole(client):
    request = {"model": "bert", "input": "a " * 2_000_000}
    refused(client.embeddings.create, 400, "input", "input[0]", "4000000 characters", **request)
    assert (
        client.embeddings.create(**request, extra_body={"truncate": True}).usage.total_tokens == 20
    )


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2], [3]], [7] * 5000, [[7] * 5000] * 2])
def test_token_ids_are_refused(client, journal, ids):
    phrase = "check_embedding_ctx_length=False"
    refused(client.embeddings.create, 400, "input", phrase, model="bert", input=ids)
    assert journal("bert") == []


@pytest.mark.parametrize(
    ("fields", "param", "phrase"),
    [
        ({"input": []}, "input", "empty"),
        ({"input": None}, "input", "missing"),
        ({"input": ["a", None]}, "input", "input[1] must be a string"),
        ({"input": ["a", "\ud800"]}, "input", "input[1] holds half a surrogate"),
        ({"input": {"text": "a"}}, "input", "a list of strings"),
        ({"model": 5}, "model", "must be a string"),
        ({"model": "numbers"}, "model", "one required BYTES input"),
        ({"model": "cross"}, "model", "/v1/rerank"),
        ({"model": "vllm"}, "model", "its task is chat"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"dimensions": 0}, "dimensions", "whole number"),
        ({"dimensions": True}, "dimensions", "whole number"),
        ({"dimension": 2}, "dimension", 'did you mean "dimensions"'),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens", "cannot be honoured"),
        ({"model": "bert", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
    ],
)
def test_bad_requests_name_their_field(gateway, fields, param, phrase):
    body = json.dumps({"model": "embed", "input": "a", **fields})
    reply = gateway.http.post("/v1/embeddings", content=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["code"]) == (400, param, "invalid_request")
    assert phrase in error["message"]


def test_a_body_as_windows_saves_it(gateway):
    text = '{\r\n"model": " embed ", "input": "a", "encoding_format": "Float", "user": null}\r\n'
    reply = gateway.http.post("/v1/embeddings/?api-version=1", content=text.encode("utf-8-sig"))
    assert reply.json()["data"][0]["embedding"] == counts("a")


@pytest.mark.parametrize("form", ["float", "base64"])
@pytest.mark.parametrize(
    ("text", "phrase"), [("nan", "NaN"), ("ragged", "the shape [1, 8]"), ("raise", "was told to")]
)
def test_a_bad_answer_is_the_models_error(client, form, text, phrase):
    request = {"model": "embed", "input": [*texts(5), text], "encoding_format": form}
    error = refused(client.embeddings.create, 502, None, phrase, **request)
    assert (error.code, error.type) == ("model_error", "server_error")


def test_callers_who_share_a_call_get_their_own_vectors(client, gateway):
    some = texts(200)
    with ThreadPoolExecutor(32) as pool:
        replies = pool.map(lambda text: client.embeddings.create(model="embed", input=text), some)
    assert [vectors(reply)[0] for reply in replies] == [*map(counts, some)]
    sizes = "merged_call_requests"
    assert gateway.metric(f"{sizes}_sum") > gateway.metric(f"{sizes}_count")
