import json

import openai
import pytest

from tests.frontends.openai.setting import (
    OLD_ROUTE_IS_NO_ERROR,
    complete,
    last_inputs,
    refused,
    script,
    streamed_or_not,
    user,
)
from tests.support.client import open_request
from tests.support.servers import wait_for

pytestmark = OLD_ROUTE_IS_NO_ERROR

BACKENDS = ["vllm", "old_vllm", "quiet_vllm", "llm_api", "llm_api_whole", "bls", "trtllm"]
BACKENDS += ["old_trtllm"]


@streamed_or_not
@pytest.mark.parametrize("model", BACKENDS)
def test_the_answer_has_no_echo_and_whole_characters(client, model, stream):
    prompt = "né " + script("caf\xc3", "\xa9 \xf0\x9f", "\x90", "\x88")
    assert complete(client, model, prompt, stream, max_tokens=99)[:2] == ("café 🐈", "stop")


@streamed_or_not
@pytest.mark.parametrize("model", BACKENDS)
def test_a_stop_string_is_found_across_chunks(client, model, stream):
    prompt = script("one E", "N", "d E", "N", "D two")
    assert complete(client, model, prompt, stream, stop=["END", "?"])[:2] == ("one ENd ", "stop")
    assert complete(client, model, prompt, stream, stop="two more")[0] == "one ENd END two"


@streamed_or_not
@pytest.mark.parametrize("model", BACKENDS[:-1])
def test_the_finish_reason_is_true(client, model, stream):
    prompt = script("a", "b", "c")
    assert complete(client, model, prompt, stream, max_tokens=2)[:2] == ("ab", "length")
    assert complete(client, model, prompt, stream, max_tokens=4)[:2] == ("abc", "stop")
    assert complete(client, model, prompt, stream, max_tokens=2, stop="b")[:2] == ("a", "stop")
    assert complete(client, model, script(), stream)[:2] == ("", "stop")
    no_text = script("a", "", "c", "d")  # as for a special token
    assert complete(client, model, no_text, stream, max_tokens=3)[:2] == ("ac", "length")


def test_an_answer_is_cut_by_the_models_limit_only_if_it_ends_there(client):
    def reason(tokens):
        prompt = "a " * 95 + script(*"b" * tokens).replace(" ", "")  # leaves room for two
        return complete(client, "old_vllm", prompt, max_tokens=9)[1]

    assert [reason(tokens) for tokens in (1, 2, 5)] == ["stop", "length", "stop"]


@pytest.mark.parametrize("model", BACKENDS[:-1])
def test_the_deadline_covers_the_whole_of_an_answer_that_is_not_streamed(client, model):
    request = {"model": model, "prompt": script("a", then="repeat", pause=0.02), "max_tokens": 90}
    headers = {"X-Timeout-Ms": "300"}
    refused(client.completions.create, 504, None, "300 ms", **request, extra_headers=headers)


@streamed_or_not
def test_usage_is_the_models_or_the_tokenizers_and_never_a_guess(client, stream):
    def usage(model):
        found = complete(client, model, "a b", stream, max_tokens=3)[2]
        return (found.prompt_tokens, found.completion_tokens, found.total_tokens)

    assert usage("vllm") == usage("trtllm") == (2, 3, 5)
    assert usage("old_vllm") == (4, 3, 7)  # the tokenizer adds two special tokens
    assert usage("old_trtllm") == (0, 0, 0)


SAMPLING = {"temperature": 0.5, "top_p": 0.25, "presence_penalty": 1.0, "frequency_penalty": -1.0}


def test_vllm_gets_its_parameters_as_json(client, journal):
    more = {"top_k": 3, "repetition_penalty": 1.5}
    complete(client, "vllm", "a", **SAMPLING, seed=-1, stop="x", max_tokens=7, extra_body=more)
    expected = {**SAMPLING, **more, "seed": -1, "stop": ["x"], "max_tokens": 7}
    assert last_inputs(journal, "vllm")["sampling_parameters"] == expected


def test_tensorrt_llm_gets_its_parameters_as_tensors(client, journal):
    complete(client, "trtllm", "a", **SAMPLING, seed=-1, stop=["x", "y"], max_tokens=7)
    expected = {**SAMPLING, "seed": 2**64 - 1, "stop_words": ["x", "y"], "max_tokens": 7}
    assert expected.items() <= last_inputs(journal, "trtllm").items()
    for asked, sent in (
        ({"temperature": 0}, (1, None)),
        ({"top_p": 0}, (1, None)),
        ({"temperature": 0.5}, (None, 1.0)),
        ({}, (None, 1.0)),
    ):
        complete(client, "trtllm", "a", **asked)
        inputs = last_inputs(journal, "trtllm")
        assert (inputs.get("top_k"), inputs.get("top_p")) == sent


def test_a_parameter_that_the_model_has_no_input_for_is_refused(client):
    request = {"model": "old_trtllm", "prompt": "a"}
    refused(client.completions.create, 400, "seed", "no input", **request, seed=1)
    refused(client.completions.create, 400, "temperature", **request, temperature=0)
    assert complete(client, **request, presence_penalty=0, top_p=1)[0] == "a b c"


def test_chat_fills_the_tokenizers_template(client, journal):
    parts = [{"type": "text", "text": "{{ 1 + 1 }}"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "a"}, *user(parts)]
    reply = client.chat.completions.create(model="vllm", messages=messages)
    inputs = last_inputs(journal, "vllm")
    assert inputs["text_input"] == "system: a</s>\nuser: {{ 1 + 1 }}\nb</s>\nassistant:"
    assert inputs["sampling_parameters"] == {"max_tokens": 100 - 12}  # the room that is left
    assert (reply.object, reply.model, reply.version) == ("chat.completion", "vllm", "1")
    message = reply.choices[0].message
    assert (message.role, message.content) == ("assistant", "a b c")

    history = [*messages, message.model_dump(), *user("c")]
    client.chat.completions.create(model="vllm", messages=history)
    assert "assistant: a b c</s>\nuser: c" in last_inputs(journal, "vllm")["text_input"]


def test_chat_streams_with_a_template_from_a_file(client, journal):
    request = {"model": "trtllm", "messages": user("hi"), "max_completion_tokens": 2}
    with client.chat.completions.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        choice = stream.current_completion_snapshot.choices[0]
    assert deltas == ["a", " b"]
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert last_inputs(journal, "trtllm")["text_input"] == "hi!"


def test_a_stream_ends_with_done_and_has_usage_only_on_request(gateway):
    body = {"model": "vllm", "prompt": "a", "stream": True}
    reply = gateway.http.post("/v1/completions", json=body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith('"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
    assert "usage" not in reply.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"temprature": 1}, "temprature"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 0}, "logprobs"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"temperature": 2.5}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stop": [1]}, "stop"),
        ({"stop": "x", "min_tokens": 2}, "min_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"messages": []}, "messages"),
        ({"messages": user("a " * 100)}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
        ({"model": "old_trtllm"}, "model"),
        ({"model": "embed"}, "model"),
    ],
)
def test_what_chat_cannot_honour_is_refused_by_name(client, journal, fields, param):
    request = {"model": "vllm", "messages": user("a"), "extra_body": fields}
    refused(client.chat.completions.create, 400, param, param, **request)
    assert journal("vllm") == []


@pytest.mark.parametrize(
    "fields",
    [{"echo": True}, {"suffix": "z"}, {"best_of": 2}, {"prompt": ["a", "b"]}, {"prompt": [1, 2]}],
)
def test_what_completions_cannot_honour_is_refused_by_name(client, fields):
    refused(client.completions.create, 400, *fields, **{"model": "vllm", "prompt": "a", **fields})


def test_parameters_that_ask_for_nothing_are_accepted(client):
    nothing = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}, "logprobs": None, "user": "u"}
    assert complete(client, "vllm", ["a"], **nothing)[0] == "a b c"
    nothing = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    reply = client.chat.completions.create(model="vllm", messages=user("a"), **nothing)
    assert reply.choices[0].message.content == "a b c"


@pytest.mark.parametrize("then", ["fail", "abort"])
def test_an_error_inside_a_stream_reaches_the_client(client, then):
    request = {"model": "vllm", "prompt": script("a", then=then)}
    chunks = client.completions.create(**request, stream=True)
    assert next(chunks).choices[0].text == "a"
    with pytest.raises(openai.APIError, match='model "vllm"') as caught:
        list(chunks)
    assert caught.value.code == "model_error"
    refused(client.completions.create, 502, None, **request)


def test_an_error_before_the_first_token_has_its_status(client):
    request = {"model": "vllm", "prompt": script(then="fail"), "stream": True}
    refused(client.completions.create, 502, None, "Error generating stream", **request)
    request |= {"prompt": script("a", pause=0.5), "extra_headers": {"X-Timeout-Ms": "100"}}
    assert refused(client.completions.create, 504, None, **request).code == "deadline_exceeded"


def test_a_hang_up_or_a_stop_string_cancels_the_generation(gateway, client, triton, journal):
    prompts = [f"{n} {script('a', 'b', then='repeat', pause=0.02)}" for n in range(3)]
    request = {"model": "vllm", "max_tokens": 10**6}
    with client.completions.create(**request, prompt=prompts[0], stream=True) as chunks:
        next(chunks)
    with open_request(gateway.port, {**request, "prompt": prompts[1]}, "/v1/completions"):
        wait_for(lambda: len(journal("vllm")) == 2)
    assert complete(client, **request, prompt=prompts[2], stream=True, stop="ba")[0] == "a"
    wait_for(lambda: {*map(json.loads, triton.control("vllm").lines("cancelled"))} >= {*prompts})
