import pytest

from tests.support.client import assert_error
from tests.text.samples import ids_of

DOCUMENTS = ["a", "h g f", "b c", "", "a b c", "c", "b"]


def rerank(gateway, model="pairs", path="/v1/rerank", **fields):
    body = {"model": model, "query": "a b c", "documents": DOCUMENTS, **fields}
    return gateway.http.post(path, json=body)


def ranking(reply):
    assert reply.status_code == 200, reply.text
    return [(each["index"], each["relevance_score"]) for each in reply.json()["results"]]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_two_text_inputs(gateway, path):
    """Equal scores keep the order of the request."""
    expected = [(4, 2.5), (2, 1.5), (0, 0.5), (5, 0.5), (6, 0.5), (1, -0.5), (3, -0.5)]
    assert ranking(reply := rerank(gateway, path=path)) == expected
    assert reply.json()["id"] == reply.headers["x-request-id"]
    assert (reply.json()["model"], reply.json()["version"]) == ("pairs", "1")
    assert ranking(rerank(gateway, path=path, top_n=2)) == expected[:2]
    assert ranking(rerank(gateway, path=path, top_n=99)) == expected


def test_a_cross_encoder_gets_each_pair_with_its_type_ids(gateway):
    scores = {index: sum(ids_of(text)) + 3 for index, text in enumerate(DOCUMENTS)}
    reply = rerank(gateway, "cross")
    assert ranking(reply) == sorted(scores.items(), key=lambda item: -item[1])
    tokens = sum(6 + len(text.split()) for text in DOCUMENTS)
    assert reply.json()["meta"] == {"tokens": {"input_tokens": tokens}}


def test_documents_as_objects_are_returned_on_request(gateway):
    documents = [{"text": "h", "title": "a b c"}, {"text": "a"}]
    reply = rerank(gateway, documents=documents, return_documents=True, rank_fields=["text"])
    assert [each["document"]["text"] for each in reply.json()["results"]] == ["a", "h"]


def test_a_long_pair_is_refused_unless_the_request_asks_for_truncation(gateway):
    documents = ["a", "a " * 14 + "h"]
    error = rerank(gateway, "cross", documents=documents).json()["error"]
    assert error["param"] == "documents"
    assert "documents[1] has 21 tokens with the query" in error["message"]
    assert 'send "max_tokens_per_doc": 20' in error["message"]  # Cohere's client has no "truncate"
    for asked, kept in (
        ({"truncate": True}, 14),
        ({"max_tokens_per_doc": 4000}, 14),
        ({"max_tokens_per_doc": 2}, 2),
    ):
        assert ranking(rerank(gateway, "cross", documents=documents, **asked))[0] == (
            1,
            4 * kept + 3,
        )


def test_max_tokens_per_doc_without_a_tokenizer_is_honoured_or_refused(gateway):
    assert ranking(rerank(gateway, max_tokens_per_doc=5)) == ranking(rerank(gateway))
    assert rerank(gateway, max_tokens_per_doc=2).json()["error"]["param"] == "max_tokens_per_doc"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": []}, "documents"),
        ({"documents": "a"}, "documents"),
        ({"documents": [{"title": "a"}]}, "documents"),
        ({"documents": ["a"] * 10_001}, "documents"),
        ({"query": None}, "query"),
        ({"top_n": 0}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"max_chunks_per_doc": 10}, "max_chunks_per_doc"),
        ({"model": "embed"}, "model"),
        ({"model": "fixed"}, "model"),
    ],
)
def test_bad_requests_name_their_field(gateway, fields, param):
    reply = rerank(gateway, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert_error(rerank(gateway, path="/v2/rerank", **fields), 400, "invalid_request", param)


def test_a_long_query_cannot_be_multiplied(gateway):
    reply = rerank(gateway, path="/v2/rerank", query="a" * 20_000, documents=[""] * 10_000)
    assert_error(reply, 413, "too_large", "query")


def test_a_score_that_cannot_be_sorted_is_the_models_error(gateway):
    reply = rerank(gateway, path="/v2/rerank", documents=["a", "nan"])
    assert_error(reply, 502, "model_error", "documents[1]")
