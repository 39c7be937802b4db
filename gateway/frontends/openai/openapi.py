"""These routes in the OpenAPI document."""

from gateway.frontends.http import openapi as api
from gateway.frontends.http.openapi import TEXT, Schema, list_of, object_of
from gateway.frontends.openai import sampling
from gateway.frontends.openai.embeddings import MAX_INPUTS
from gateway.frontends.openai.rerank import MAX_DOCUMENTS

_FLAG: Schema = {"type": "boolean"}
_INTEGER: Schema = {"type": "integer"}
_COUNT: Schema = {"type": "integer", "minimum": 1}
_NUMBER: Schema = {"type": "number"}
_OBJECT: Schema = {"type": "object"}
_TEXT_OR_NULL: Schema = {"type": ["string", "null"]}


def _some(items: Schema, most: int) -> Schema:
    return list_of(items) | {"minItems": 1, "maxItems": most}


def _reply(**properties: Schema) -> Schema:
    required = ["model", "version", *properties]
    return object_of(required, False, model=TEXT, version=TEXT, **properties)


def _generated(**text: Schema) -> Schema:
    choice = object_of([*text, "finish_reason"], False, finish_reason=TEXT, **text)
    usage = api.map_of(_INTEGER)
    return _reply(id=TEXT, object=TEXT, created=_INTEGER, choices=list_of(choice), usage=usage)


_TRUNCATION = {"truncate": _FLAG, "truncate_prompt_tokens": _COUNT}
_GENERATION: dict[str, Schema] = {
    "model": TEXT,
    "stream": _FLAG,
    "stream_options": object_of([], include_usage=_FLAG),
    "max_tokens": _COUNT,
    "max_completion_tokens": _COUNT,
    "min_tokens": _COUNT,
    "top_k": _COUNT,
    "seed": _INTEGER,
    "ignore_eos": _FLAG,
    "response_format": object_of(
        ["type"], type={"enum": ["text", "json_object", "json_schema"]}, json_schema=_OBJECT
    ),
    "stop": {"anyOf": [TEXT, _some(TEXT, sampling.MAX_STOPS)]},
    **{
        name: _NUMBER | {"minimum": low, "maximum": high}
        for name, (low, high) in sampling.NUMBERS.items()
    },
}
_FUNCTION = object_of(["name", "arguments"], False, name=TEXT, arguments=TEXT)
_MESSAGE = object_of(
    ["role", "content"],
    False,
    role={"enum": ["system", "developer", "user", "assistant", "tool"]},
    content=_TEXT_OR_NULL,
    tool_calls=list_of(object_of(["function"], False, id=TEXT, function=_FUNCTION)),
    tool_call_id=TEXT,
)
_TOOL = object_of(
    ["type", "function"],
    False,
    type={"const": "function"},
    function=object_of(["name"], False, name=TEXT, description=TEXT, parameters=_OBJECT),
)
_VECTOR = object_of(
    ["index", "embedding"], False, index=_INTEGER, embedding={"anyOf": [list_of(_NUMBER), TEXT]}
)
_SCORE = object_of(["index", "relevance_score"], False, index=_INTEGER, relevance_score=_NUMBER)
_ERROR = {"message": TEXT, "type": TEXT, "param": _TEXT_OR_NULL, "code": TEXT}

SCHEMAS = {
    "OpenAIError": object_of(["error"], error=object_of(list(_ERROR), False, **_ERROR)),
    "EmbeddingsRequest": object_of(
        ["model", "input"],
        True,
        model=TEXT,
        input={"anyOf": [TEXT, _some(TEXT, MAX_INPUTS)]},
        encoding_format={"enum": ["float", "base64"]},
        dimensions=_COUNT,
        **_TRUNCATION,
    ),
    "EmbeddingsReply": _reply(object=TEXT, data=list_of(_VECTOR), usage=api.map_of(_INTEGER)),
    "RerankRequest": object_of(
        ["model", "query", "documents"],
        True,
        model=TEXT,
        query=TEXT,
        documents=_some(TEXT, MAX_DOCUMENTS),
        top_n=_COUNT,
        return_documents=_FLAG,
        max_tokens_per_doc=_COUNT,
        **_TRUNCATION,
    ),
    "RerankReply": _reply(id=TEXT, results=list_of(_SCORE)),
    "CompletionRequest": object_of(["model", "prompt"], True, prompt=TEXT, **_GENERATION),
    "CompletionReply": _generated(text=TEXT),
    "ChatRequest": object_of(
        ["model", "messages"],
        True,
        messages=list_of(_MESSAGE) | {"minItems": 1},
        tools=list_of(_TOOL),
        tool_choice={"anyOf": [{"enum": ["auto", "none", "required"]}, _TOOL]},
        parallel_tool_calls=_FLAG,
        chat_template_kwargs=_OBJECT,
        **_GENERATION,
    ),
    "ChatReply": _generated(message=_MESSAGE),
}


def _post(summary: str, name: str, example: Schema, streams: bool = False) -> Schema:
    body = api.as_json(api.ref(f"{name}Request"), example=example)
    reply = api.as_json(api.ref(f"{name}Reply")) | (api.EVENTS if streams else {})
    return api.post("OpenAI", summary, [], body, reply)


_RERANK = {"model": "word_overlap", "query": "a cat", "documents": ["a truck", "a black cat"]}
_CHAT = {"model": "shout", "messages": [{"role": "user", "content": "Name a colour."}]}

PATHS = {
    "/v1/embeddings": _post("Embed texts", "Embeddings", {"model": "embed", "input": "a cat"}),
    "/v1/rerank": _post("Sort documents by how well they fit a query", "Rerank", _RERANK),
    "/v2/rerank": _post("The same, for Cohere's newer clients", "Rerank", _RERANK),
    "/v1/completions": _post(
        "Continue a text", "Completion", {"model": "shout", "prompt": "Once"}, streams=True
    ),
    "/v1/chat/completions": _post("Answer a conversation", "Chat", _CHAT, streams=True),
}
