"""The kinds of request for the OpenAI and rerank routes."""

import json

from benchmarks.soak.traffic import Case, stream_events
from tests.frontends.openai.setting import script


def _texts(rng):
    words = [[rng.bytes(1).hex() for _ in range(20)] for _ in range(rng.integers(1, 12))]
    return [" ".join(each) for each in words]


def _post(route, is_right, responses=0, **body):
    return Case(f"/v1/{route}", json.dumps(body).encode(), is_right, responses=responses)


def embeddings(rng):
    texts = _texts(rng)
    expected = [[text.count(letter) for letter in "abcdefgh"] for text in texts]

    def is_right(answer):
        return [each["embedding"] for each in json.loads(answer.body)["data"]] == expected

    return _post("embeddings", is_right, model="embed", input=texts)


def rerank(rng):
    query, documents = _texts(rng)[0], _texts(rng)
    common = [len({*query.split()} & {*document.split()}) for document in documents]

    def is_right(answer):
        order = [each["index"] for each in json.loads(answer.body)["results"]]
        return sorted(order) == list(range(len(common))) and [common[i] for i in order] == sorted(
            common, reverse=True
        )

    return _post("rerank", is_right, model="pairs", query=query, documents=documents)


def completion(rng):
    tokens = [rng.bytes(2).hex() for _ in range(rng.integers(1, 15))]
    expected, stream = "".join(tokens), bool(rng.random() < 0.7)

    def is_right(answer):
        if not stream:
            return json.loads(answer.body)["choices"][0]["text"] == expected
        seen = stream_events(answer)
        found = "".join(data["choices"][0]["text"] for name, data in seen if name is None)
        if not answer.complete or seen[-1][0] == "error":
            return expected.startswith(found)
        return found == expected and seen[-1][0] == "done"

    body = {"model": "vllm", "prompt": script(*tokens, pause=0.005), "stream": stream}
    return _post("completions", is_right, len(tokens) + 1, **body)


KINDS = [embeddings, rerank, completion]
