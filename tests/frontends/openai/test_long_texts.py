"""What long texts may cost, and that those which fit are still served."""

import contextlib
import json
import tracemalloc

import numpy as np
import pytest

from gateway.config.settings import Settings
from gateway.frontends.openai import document
from gateway.frontends.openai.chat import ChatCodec
from gateway.frontends.openai.completions import CompletionCodec
from gateway.frontends.openai.embeddings import EmbeddingsCodec
from gateway.frontends.openai.errors import BadParameter
from gateway.frontends.openai.rerank import RerankCodec
from gateway.runtime import executor
from gateway.tensors.tensor import Reply, Tensor, pack_elements
from gateway.text.tokenizer import Tokenizer
from tests.frontends.openai.setting import MODELS, model_settings
from tests.frontends.openai.test_embeddings import counts, pooled, vectors
from tests.frontends.openai.test_fuzz import IDS, VLLM, model
from tests.frontends.openai.test_generation import user
from tests.support.client import open_request
from tests.support.servers import Gateway, wait_for
from tests.text.samples import TEMPLATE, write_tokenizer

pytestmark = pytest.mark.slow

EMBEDDER, CROSS = model("ids", "Y", (-1, 4), **IDS), model("ids", "Y", (1,), **IDS)
PAIRS = model("ids", "Y", (1,), A="BYTES", B="BYTES")


@pytest.fixture
def prepared(tmp_path):
    async def prepared(kind, model, body, template=TEMPLATE):
        text = {"tokenizer": write_tokenizer(tmp_path, chat_template=template), "pooling": "mean"}
        codec = kind(document.parse(body, 10**6), len(body), Settings(models={model.name: text}))
        await codec.prepare(model)
        return codec

    return prepared


def body_of(**fields):
    return json.dumps({"model": "m", **fields}, ensure_ascii=False).encode()


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that the library is given, special tokens' names aside."""
    texts, load = [], Tokenizer.__init__

    class Noting:
        def __init__(self, compiled):
            self._compiled, self.decode = compiled, compiled.decode

        def encode(self, text, **options):
            texts.append(text)
            return self._compiled.encode(text, **options)

    def load_noting(self, *arguments):
        load(self, *arguments)
        self._compiled = Noting(self._compiled)

    monkeypatch.setattr(Tokenizer, "__init__", load_noting)
    return texts


def words(megabytes):
    return "a " * int(megabytes * 500_000) + "🐈"


HUGE = {
    "one message": lambda: (ChatCodec, VLLM, {"messages": user(words(64))}),
    "many messages": lambda: (ChatCodec, VLLM, {"messages": user(words(0.016)) * 4000}),
    "prompt": lambda: (CompletionCodec, VLLM, {"prompt": words(64)}),
    "one input": lambda: (EmbeddingsCodec, EMBEDDER, {"input": words(64)}),
    "many inputs": lambda: (EmbeddingsCodec, EMBEDDER, {"input": [words(1)] * 64}),
    "query": lambda: (RerankCodec, CROSS, {"query": words(64), "documents": ["a"]}),
    "document": lambda: (RerankCodec, CROSS, {"query": "a", "documents": [{"text": words(64)}]}),
}


@pytest.mark.parametrize("case", HUGE)
async def test_a_huge_text_is_refused_before_it_is_copied_or_tokenized(prepared, tokenized, case):
    kind, model, fields = HUGE[case]()
    body = body_of(**fields)
    tracemalloc.start()
    try:
        with pytest.raises(BadParameter, match=r"characters.*limit of model .* is 20 tokens"):
            (await prepared(kind, model, body)).decode(model, "id")
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body)  # one wide str would be 4
    finally:
        tracemalloc.stop()
    assert sum(map(len, tokenized)) < 100_000


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        ("{{ messages[-1].content }}", user(words(5)) + user("b c")),
        ("{{ messages[0].content.split('</think>')[-1] }}", user(words(5) + "</think>b c")),
        ("{{ messages[0].content | trim }}", user("b c" + " " * 5_000_000)),
        (
            "{{ 'b c' if messages[0].content[0] == 'h' else raise_exception('no') }}",
            user("h" + words(5)),
        ),
    ],
    ids=["drops a message", "drops reasoning", "trims", "reads the start"],
)
async def test_a_huge_chat_is_served_if_its_template_makes_it_fit(prepared, template, messages):
    codec = await prepared(ChatCodec, VLLM, body_of(messages=messages), template)
    assert bytes(codec.decode(VLLM, "id").inputs[0].data()[4:]) == b"b c"


@pytest.mark.parametrize("model", [CROSS, PAIRS], ids=["ids", "text"])
@pytest.mark.parametrize("more", [{}, {"max_tokens_per_doc": 5}])
async def test_each_text_is_tokenized_once_however_often_the_job_pauses(
    prepared, tokenized, model, more
):
    documents = ["b", "c d", "e f g"]
    codec = await prepared(RerankCodec, model, body_of(query="a", documents=documents, **more))
    token, pauses = executor._must_pause.set(lambda: True), 0
    while True:
        with contextlib.suppress(executor._Paused):
            codec.decode(model, "id")
            break
        pauses += 1
    executor._must_pause.reset(token)
    assert (sorted(tokenized), pauses, codec.prompt_tokens) == (["a", *documents], 3, 18)


async def test_a_prompt_is_tokenized_once_for_its_count_and_its_echo(prepared, tokenized):
    echoing = model("vllm", "text_output", (-1,), text_input="BYTES")
    codec = await prepared(CompletionCodec, echoing, body_of(prompt="a  b"))
    codec.decode(echoing, "id")
    assert (tokenized, codec.prompt_tokens) == (["a  b"], 4)
    reply = Reply("1", [Tensor("text_output", "BYTES", (1,), [pack_elements([b"a b c"])])])
    assert codec.encode(reply).chunks == [b" c"]


def test_large_bodies_that_fit_are_served(gateway, client, journal):
    text = 'h "é\\ ' + "a" * 2_200_000 + " 🐈 b"
    assert vectors(client.embeddings.create(model="embed", input=text)) == [counts(text)]
    for side, kept in ("END", "h ? ?"), ("START", "? ? b"):
        cut = {"truncate": side, "truncate_prompt_tokens": 5}
        reply = client.embeddings.create(model="bert", input=[text], extra_body=cut)
        assert np.allclose(vectors(reply), [pooled(kept)], atol=1e-6)
    one_token = "a" * 1_500_000
    assert client.embeddings.create(model="bert", input=[one_token] * 2).usage.total_tokens == 6
    body = {"model": "pairs", "query": "a" * 2000, "documents": [text], "return_documents": True}
    assert (
        gateway.http.post("/v1/rerank", json=body).json()["results"][0]["document"]["text"] == text
    )
    parts = [{"type": "text", "text": each} for each in (text, "c")]
    client.chat.completions.create(model="trtllm", messages=user(parts), user=text)
    assert json.loads(journal("trtllm")[-1])["text_input"] == f"{text}\nc!"


def test_a_tenant_is_served_while_another_has_all_the_threads_that_it_can_get(triton, tmp_path):
    """The template never ends, so only the caller's leaving frees its threads."""
    loops = "{% for a in range(99999) %}" * 2 + "{% endfor %}" * 2
    (template := tmp_path / "endless.jinja").write_text(loops)
    settings = model_settings(tmp_path) | {"trtllm": {"chat_template": str(template)}}
    models = {name: {"probe": "off", **settings.get(name, {})} for name in MODELS}
    tenants = {name: {"keys_file": str(tmp_path / name)} for name in ("heavy", "light")}
    for name in tenants:
        (tmp_path / name).write_text(f"{name}-key")
    path, chat = "/v1/chat/completions", {"model": "trtllm", "messages": user("a")}

    def ask(tenant, timeout_ms=30_000):
        headers = {"Authorization": f"Bearer {tenant}-key", "X-Timeout-Ms": str(timeout_ms)}
        return gateway.http.post(path, json=chat | {"model": "vllm"}, headers=headers).status_code

    with Gateway(tmp_path, triton, models=models, tenants=tenants) as gateway:
        assert ask("heavy") == 200  # loads the tokenizer
        with contextlib.ExitStack() as calls:
            for _ in range(4):
                key = "Authorization: Bearer heavy-key\r\n"
                calls.enter_context(open_request(gateway.port, chat, path, headers=key))
            wait_for(lambda: ask("heavy", 2000) == 504)
            assert ask("light") == 200
        assert ask("heavy") == 200
