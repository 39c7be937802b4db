"""Four frameworks, with little set but the URL and the model's name, on real paragraphs."""

from pydoc_data.topics import topics

import litellm
import numpy as np
import pytest
from haystack import Document as HaystackDocument
from haystack.components.embedders import OpenAIDocumentEmbedder, OpenAITextEmbedder
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.dataclasses import ChatMessage
from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core import VectorStoreIndex
from llama_index.core.llms import ChatMessage as LlamaMessage
from llama_index.core.schema import TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank as LlamaRerank
from sentence_transformers import CrossEncoder, SentenceTransformer

# From the language reference that ships with Python. The last is too long for both models.
FOUND = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
PARAGRAPHS = [*dict.fromkeys(text for text in FOUND if len(text) > 200)][:299]
PARAGRAPHS.append(" ".join(PARAGRAPHS[:12]))
CANDIDATES = PARAGRAPHS[-20:]
QUERY = "What happens when an exception is raised inside a finally clause?"
QUESTION = "What is the capital of France? Answer in one word."


@pytest.fixture(autouse=True)
def any_key(monkeypatch):
    """The clients insist on one."""
    for name in ("OPENAI_API_KEY", "COHERE_API_KEY"):
        monkeypatch.setenv(name, "unused")


@pytest.fixture(scope="module")
def vectors():
    """Of the paragraphs, and then of the query."""
    assert len(PARAGRAPHS) == 300
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return model.encode([*PARAGRAPHS, QUERY])


@pytest.fixture(scope="module")
def best():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    return lambda texts: texts[model.rank(QUERY, texts)[0]["corpus_id"]]


def assert_equal(found, vectors):
    np.testing.assert_allclose(found, vectors, atol=1e-4)


def test_langchain(url, vectors, best):
    embeddings = OpenAIEmbeddings(
        model="minilm", base_url=f"{url}/v1", check_embedding_ctx_length=False
    )
    assert_equal([*embeddings.embed_documents(PARAGRAPHS), embeddings.embed_query(QUERY)], vectors)

    reranker = CohereRerank(model="reranker", base_url=url)
    ranked = reranker.compress_documents([*map(Document, CANDIDATES)], QUERY)
    assert ranked[0].page_content == best(CANDIDATES)

    chat = ChatOpenAI(model="writer", base_url=f"{url}/v1")
    assert chat.invoke([QUESTION, chat.invoke(QUESTION), QUESTION]).usage_metadata["output_tokens"]
    with pytest.raises(ContextOverflowError):
        chat.invoke(" ".join(PARAGRAPHS))


def test_llamaindex(url, vectors, best):
    embeddings = OpenAILikeEmbedding(model_name="minilm", api_base=f"{url}/v1")
    index = VectorStoreIndex([TextNode(text=text) for text in PARAGRAPHS], embed_model=embeddings)
    nodes = index.as_retriever(similarity_top_k=5).retrieve(QUERY)
    nearest = [PARAGRAPHS[at] for at in np.argsort(-(vectors[:-1] @ vectors[-1]))[:5]]
    assert [node.text for node in nodes] == nearest

    ranked = LlamaRerank(model="reranker", base_url=url).postprocess_nodes(nodes, query_str=QUERY)
    assert ranked[0].text == best(nearest)

    chat = OpenAILike(model="writer", api_base=f"{url}/v1", is_chat_model=True)
    first = LlamaMessage(QUESTION)
    *_, last = chat.stream_chat([first, chat.chat([first]).message, first])
    assert last.message.content


def test_litellm(url, vectors, best):
    access = {"api_base": f"{url}/v1"}
    reply = litellm.embedding("openai/minilm", [*PARAGRAPHS, QUERY], **access)
    assert_equal([item["embedding"] for item in reply.data], vectors)

    results = litellm.rerank("cohere/reranker", QUERY, CANDIDATES, api_base=url).results
    assert CANDIDATES[results[0]["index"]] == best(CANDIDATES)

    first = {"role": "user", "content": QUESTION}
    answer = litellm.completion("openai/writer", [first], **access).choices[0].message
    chunks = litellm.completion("openai/writer", [first, answer, first], stream=True, **access)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/writer", [first | {"content": " ".join(PARAGRAPHS)}], **access)


def test_haystack(url, vectors):
    access = {"api_base_url": f"{url}/v1"}
    documents = [HaystackDocument(content=text) for text in PARAGRAPHS]
    embedded = OpenAIDocumentEmbedder(model="minilm", **access).run(documents)["documents"]
    query = OpenAITextEmbedder(model="minilm", **access).run(QUERY)["embedding"]
    assert_equal([*(each.embedding for each in embedded), query], vectors)

    chat, first = OpenAIChatGenerator(model="writer", **access), ChatMessage.from_user(QUESTION)
    [answer], chunks = chat.run([first])["replies"], []
    [again] = chat.run([first, answer, first], streaming_callback=chunks.append)["replies"]
    assert again.text == "".join(chunk.content for chunk in chunks)
    assert answer.meta["usage"]["completion_tokens"]
