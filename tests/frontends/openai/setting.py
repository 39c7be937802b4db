"""The small models that these tests share, and the gateway's settings for them."""

import json

import openai
import pytest

from tests.support.repository import ModelSource, tensor
from tests.text.samples import TEMPLATE, write_tokenizer

# The package marks its method for /v1/completions so.
OLD_ROUTE_IS_NO_ERROR = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

OPTIONAL = "optional: true"
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
BATCHES = "max_batch_size: 4 dynamic_batching {}\n"


def tensors(side, datatype, dims, *names, more=""):
    return "".join(tensor(side, name, datatype, dims, more) for name in names)


def optional(datatype, *names):
    return tensors("input", datatype, [1], *names, more=OPTIONAL)


def letters(head, dims_in, dims_out, *names, datatype="FP32"):
    inputs = tensors("input", "BYTES", dims_in, *names)
    return ModelSource("letters", head + inputs + tensor("output", "OUT", datatype, dims_out))


IDS = "input_ids", "attention_mask", "token_type_ids"
TEXT = tensor("input", "text_input", "BYTES", [1]) + tensor("output", "text_output", "BYTES", [-1])
COUNTS = "num_input_tokens", "num_output_tokens"
RETURNS = optional("BOOL", "exclude_input_in_output", *(f"return_{name}" for name in COUNTS))
OLD_VLLM = DECOUPLED + TEXT + optional("BOOL", "stream") + optional("BYTES", "sampling_parameters")
VLLM = OLD_VLLM + RETURNS + optional("BOOL", "return_finish_reason")
VLLM += tensors("output", "UINT32", [1], *COUNTS) + tensor("output", "finish_reason", "BYTES", [-1])
OLD_TRTLLM = "max_batch_size: 4\n" + TEXT + tensor("input", "max_tokens", "INT32", [1])
OLD_TRTLLM += optional("BOOL", "stream")
TRTLLM = OLD_TRTLLM + RETURNS + tensors("output", "INT32", [1], *COUNTS)
TRTLLM += tensor("input", "stop_words", "BYTES", [-1], OPTIONAL) + optional("INT32", "top_k")
TRTLLM += optional("FP32", "temperature", "top_p", "presence_penalty", "frequency_penalty")
TRTLLM += optional("UINT64", "seed")
GUIDES = optional("BYTES", "guided_decoding_guide_type", "guided_decoding_guide")
ACCUMULATES = 'parameters { key: "accumulate_tokens" value { string_value: "True" } }\n'
LLM_API = tensor("input", "text_input", "BYTES", [-1])
LLM_API += tensors("output", "BYTES", [-1], "text_output", "finish_reason")
LLM_API += optional("BOOL", "streaming", "return_finish_reason", "stop")
LLM_API += optional("BOOL", "sampling_param_exclude_input_from_output")
LLM_API += optional("INT32", "sampling_param_max_tokens", "sampling_param_top_k")
LLM_API += optional("FP32", "sampling_param_temperature", "sampling_param_top_p")
LLM_API += optional("UINT64", "sampling_param_seed")
LLM_API += tensor("input", "sampling_param_stop", "BYTES", [-1], OPTIONAL)

MODELS = {
    "embed": letters(BATCHES, [1], [8], "TEXT"),
    "one_at_a_time": letters("", [1], [8], "TEXT", datatype="FP16"),
    "pairs": letters(BATCHES, [1], [1], "Z_QUERY", "A_DOCUMENT"),
    "bert": ModelSource(
        "token_states",
        BATCHES
        + tensors("input", "INT64", [-1], *IDS)
        + tensor("output", "last_hidden_state", "FP32", [-1, 4])
        + tensor("output", "pooler_output", "FP32", [4]),
    ),
    "fixed": ModelSource(
        "token_states",
        tensors("input", "INT32", [-1, 12], *IDS[:2])
        + tensor("output", "last_hidden_state", "FP16", [-1, 12, 4]),
    ),
    "cross": ModelSource(
        "token_states",
        BATCHES + tensors("input", "INT64", [-1], *IDS) + tensor("output", "logits", "FP32", [1]),
    ),
    "vllm": ModelSource("writer", VLLM),
    "old_vllm": ModelSource("writer", OLD_VLLM),
    "quiet_vllm": ModelSource("writer", OLD_VLLM + optional("BOOL", "exclude_input_in_output")),
    "trtllm": ModelSource("writer", TRTLLM + DECOUPLED),
    "bls": ModelSource("writer", TRTLLM + GUIDES + DECOUPLED + ACCUMULATES),
    "llm_api": ModelSource("writer", LLM_API + DECOUPLED),
    "llm_api_whole": ModelSource("writer", LLM_API),
    "old_trtllm": ModelSource(
        "writer", OLD_TRTLLM + tensors("input", "BYTES", [-1], "stop_words", "bad_words")
    ),
    "numbers": ModelSource(
        "echo", tensor("input", "X", "FP32", [1]) + tensor("output", "X", "FP32", [1])
    ),
}


def model_settings(folder):
    words = write_tokenizer(folder / "words")
    chat = write_tokenizer(folder / "chat", chat_template=TEMPLATE, model_max_length=100)
    (template := folder / "template.jinja").write_text("{{ messages[-1].content }}!")
    return {
        "embed": {"merge": True},
        "bert": {"task": "embeddings", "tokenizer": words, "pooling": "mean"},
        "fixed": {"tokenizer": words, "pooling": "cls"},
        "cross": {"tokenizer": words},
        "vllm": {"task": "chat", "tokenizer": chat},
        "old_vllm": {"tokenizer": chat},
        "quiet_vllm": {"tokenizer": chat},
        "trtllm": {"chat_template": str(template)},
        "bls": {"chat_template": str(template)},
    }


def client_of(gateway, key="unused"):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)


def refused(call, status, param, *phrases, **arguments):
    with pytest.raises(openai.APIStatusError) as caught:
        call(**arguments)
    error = caught.value
    assert (error.status_code, error.param) == (status, param), error.body
    assert error.body.keys() == {"message", "type", "param", "code"}
    for phrase in phrases:
        assert phrase in error.body["message"]
    return error


def script(*say, **more):
    """A prompt that tells the model `writer` what to write."""
    text = json.dumps({"say": say, **more})
    return f"<<{text}>>".replace("<tool", "\\u003ctool").replace("[TOOL", "\\u005bTOOL")


def complete(client, model, prompt, stream=False, **more):
    """The text, the finish reason and the usage."""
    if not stream:
        reply = client.completions.create(model=model, prompt=prompt, **more)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage
    more |= {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(client.completions.create(model=model, prompt=prompt, **more))
    *reasons, reason = (chunk.choices[0].finish_reason for chunk in chunks if chunk.choices)
    assert not any(reasons)
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in chunks}) == 1
    return (
        "".join(chunk.choices[0].text for chunk in chunks if chunk.choices),
        reason,
        chunks[-1].usage,
    )


def user(text):
    return [{"role": "user", "content": text}]


def last_inputs(journal, model):
    return json.loads(journal(model)[-1])


streamed_or_not = pytest.mark.parametrize("stream", [False, True])
