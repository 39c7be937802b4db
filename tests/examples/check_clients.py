"""The real clients on the real models, against the libraries that the models were made with."""

import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
import torch
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is known for its museums.",
    "Berlin had 3.5 million registered inhabitants in 2019.",
    "",
    "Crème brûlée, 東京, and a 🐈\r\n\twalk into a [SEP] bar.",
    "The river winds on and on through the valley. " * 20,
]
TOO_LONG = "The river winds on and on through the valley. " * 60
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ACCENTS = [{"role": "user", "content": "Repeat this exactly: 東京 café 🐈"}]


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def access(url):
    return {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0}


@pytest.fixture(scope="module")
def encoder():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


@pytest.fixture(scope="module")
def scores():
    reference = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    return reference.predict([(QUERY, text) for text in [*TEXTS, TOO_LONG]])


@pytest.fixture(scope="module")
def greedy():
    tokenizer = AutoTokenizer.from_pretrained(WRITER)
    model = AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32)

    def write(prompt, most):
        """The text, the finish reason, and the counts of tokens."""
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        given = tokenizer(prompt, return_tensors="pt")
        count = given.input_ids.shape[1]
        new = model.generate(**given, max_new_tokens=most, do_sample=False)[0, count:]
        reason = "stop" if new[-1] == tokenizer.eos_token_id else "length"
        return tokenizer.decode(new, skip_special_tokens=True), reason, count, len(new)

    return write


def assert_agrees(vectors, expected):
    vectors = np.array(vectors)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    cosines = (vectors * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)
    print(f"lowest cosine: {cosines.min():.7f}")
    assert cosines.min() > 0.9999


def test_the_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["minilm", "reranker", "writer"]


@pytest.mark.parametrize("more", [{}, {"encoding_format": "float"}, {"dimensions": 64}])
def test_embeddings_agree_with_sentence_transformers(client, encoder, more):
    reply = client.embeddings.create(model="minilm", input=TEXTS, **more)
    expected = encoder.encode(TEXTS)[:, : more.get("dimensions")]
    assert_agrees([item.embedding for item in reply.data], expected)
    assert reply.usage.prompt_tokens == sum(map(len, encoder.tokenizer(TEXTS).input_ids))


def test_the_most_texts_come_back_in_order(client, encoder):
    texts = [f"{n} {'green ' * (n % 13)}bottles" for n in range(2048)]
    reply = client.embeddings.create(model="minilm", input=texts)
    assert_agrees([item.embedding for item in reply.data], encoder.encode(texts))


def test_a_long_text_is_refused_or_cut_as_the_reference_cuts_it(client, encoder):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 602 tokens.* is 256 tokens"):
        client.embeddings.create(
            model="minilm", input=["a", TOO_LONG], extra_body={"truncate": False}
        )
    reply = client.embeddings.create(model="minilm", input=TOO_LONG)
    assert_agrees([reply.data[0].embedding], encoder.encode([TOO_LONG]))


def test_langchain_searches(access):
    embeddings = OpenAIEmbeddings(model="minilm", check_embedding_ctx_length=False, **access)
    store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
    assert store.similarity_search(QUERY, k=1)[0].page_content == TEXTS[1]


def test_langchains_token_ids_are_refused_with_the_setting_that_ends_them(access, monkeypatch):
    # tiktoken would download its vocabulary. Any other shows the same.
    words = AutoTokenizer.from_pretrained(WRITER)
    words.encode_ordinary = words.encode
    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: words)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model="minilm", **access).embed_query(QUERY)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere_gets_the_cross_encoders_scores(url, scores, kind):
    client, expected = kind("unused", base_url=url), scores[:-1]
    results = client.rerank(model="reranker", query=QUERY, documents=TEXTS, top_n=4).results
    assert [result.index for result in results] == np.argsort(-expected)[:4].tolist()
    found = [result.relevance_score for result in results]
    assert np.allclose(found, np.sort(expected)[::-1][:4], atol=0.01)
    [cut] = client.rerank(model="reranker", query=QUERY, documents=[TOO_LONG]).results
    assert cut.relevance_score == pytest.approx(scores[-1], abs=0.01)
    with pytest.raises(cohere.NotFoundError):
        client.rerank(model="absent", query=QUERY, documents=TEXTS)


def test_langchain_reranks_and_asks_for_truncation(url, scores):
    reranker = CohereRerank(model="reranker", base_url=url, cohere_api_key="unused", top_n=9)
    ranked = reranker.compress_documents([Document(text) for text in TEXTS], QUERY)
    assert ranked[0].page_content == TEXTS[1]
    results = reranker.rerank([*TEXTS, TOO_LONG], QUERY, max_tokens_per_doc=4000)
    found = [result["relevance_score"] for result in results]
    assert np.allclose(found, np.sort(scores)[::-1], atol=0.01)


@pytest.mark.parametrize(("messages", "most"), [(FRANCE, 40), (FRANCE, 3), (ACCENTS, 30)])
def test_chat_writes_what_transformers_writes(client, greedy, messages, most):
    expected = greedy(messages, most)
    request = {"model": "writer", "messages": messages, "temperature": 0, "max_tokens": most}
    reply = client.chat.completions.create(**request)
    choice, usage = reply.choices[0], reply.usage
    counts = usage.prompt_tokens, usage.completion_tokens
    assert (choice.message.content, choice.finish_reason, *counts) == expected

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, chunks[-1].choices[0].finish_reason, last.usage) == (*expected[:2], usage)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_stop_and_sample(client, greedy):
    request = {"model": "writer", "prompt": "one, two, three, " * 30, "max_tokens": 12}
    text = greedy(request["prompt"], 12)[0]
    assert client.completions.create(**request, temperature=0).choices[0].text == text
    chunks = client.completions.create(**request, temperature=0, stop=text[4:12], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[4:12])]

    def sample(seed):
        reply = client.completions.create(model="writer", prompt="Once", temperature=1.5, seed=seed)
        return reply.choices[0].text

    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(sample, [1, 1, 2])
    assert first == again != other


def test_langchain_chats_and_completes(access):
    chat = ChatOpenAI(model="writer", temperature=0, max_tokens=20, stream_usage=True, **access)
    answer = chat.invoke(FRANCE)
    assert "Paris" in answer.content and answer.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in chat.stream(FRANCE)) == answer.content
    with pytest.raises(openai.BadRequestError, match="tools"):
        chat.bind_tools([{"name": "f", "parameters": {"type": "object"}}]).invoke(FRANCE)
    assert "our" in OpenAI(model="writer", temperature=0, max_tokens=4, **access).invoke(
        "One, two, three,"
    )


def test_a_hang_up_ends_the_generation(client, url):
    def running():
        with urllib.request.urlopen(f"{url}/metrics") as reply:
            found = re.search(r'inflight_requests{model="writer"} (\S+)', reply.read().decode())
        return float(found[1])

    request = {"model": "writer", "messages": FRANCE, "max_tokens": 8000, "stream": True}
    with client.chat.completions.create(**request, extra_body={"min_tokens": 8000}) as chunks:
        next(chunks)
        assert running()
    give_up_at = time.monotonic() + 30  # far less than 8,000 tokens take
    while running():
        assert time.monotonic() < give_up_at
        time.sleep(0.1)
