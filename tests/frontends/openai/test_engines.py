"""Each engine's own names and habits, on models that copy them."""

import json
import re

import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.frontends.openai.setting import (
    MODELS,
    OLD_ROUTE_IS_NO_ERROR,
    client_of,
    complete,
    last_inputs,
    refused,
    script,
    streamed_or_not,
    user,
)
from tests.support.servers import Gateway, wait_for
from tests.text.samples import write_tokenizer

pytestmark = [pytest.mark.slow, OLD_ROUTE_IS_NO_ERROR]

TEA = script("tea", " is", " hot", pieces=True)
SCHEMA = {"type": "object", "properties": {"price": {"type": "number", "maximum": 0.5}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA, "strict": True}}


@streamed_or_not
@pytest.mark.parametrize("model", ["llm_api", "llm_api_whole"])
def test_the_current_tensorrt_llm_gets_its_own_names(client, journal, model, stream):
    complete(client, model, "a", stream, max_tokens=99, temperature=0.5, seed=3, stop="x")
    own = {"max_tokens": 99, "temperature": 0.5, "top_p": 1.0, "seed": 3}
    own["exclude_input_from_output"] = True
    assert last_inputs(journal, model) == {
        "text_input": "a",
        "streaming": model == "llm_api",
        "return_finish_reason": True,
        **{f"sampling_param_{name}": value for name, value in own.items()},
    }


@pytest.mark.parametrize("model", ["llm_api", "bls"])
def test_a_text_that_grows_is_streamed_without_repeats(client, model):
    chunks = client.completions.create(model=model, prompt=TEA, stream=True)
    assert [chunk.choices[0].text for chunk in chunks] == ["tea", " is", " hot", ""]


@pytest.mark.parametrize("then", ["timeout", "cancelled"])
def test_an_answer_that_the_engine_gave_up_is_an_error(client, then):
    request = {"model": "llm_api", "prompt": script("a", then=then)}
    refused(client.completions.create, 502, None, "gave up", **request)


@pytest.fixture(scope="module")
def probing(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probing")
    pieces = write_tokenizer(folder / "pieces")
    described = json.loads((file := folder / "pieces/tokenizer.json").read_text())
    described["decoder"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    file.write_text(json.dumps(described))
    models = {name: {"probe": "off"} for name in MODELS}
    models |= {"llm_api_whole": {}, "trtllm": {"probe": "off", "tokenizer": pieces}}
    models["vllm"]["retry"] = False
    with Gateway(folder, triton, models=models) as gateway, client_of(gateway) as client:
        yield client


def test_its_probe_asks_for_one_token(probing, journal):
    wait_for(lambda: journal("llm_api_whole"))
    assert last_inputs(journal, "llm_api_whole")["sampling_param_max_tokens"] == 1


def test_the_gateway_never_picks_a_mode_that_changes_the_text(client, probing):
    assert complete(client, "trtllm", TEA)[0] == "tea is hot"
    assert complete(probing, "trtllm", TEA, stream=True)[0] == "tea is hot"


@pytest.mark.parametrize("model", ["vllm", "old_vllm", "bls"])
def test_an_engine_whose_stream_is_exact_is_always_streamed_from(client, journal, model):
    assert complete(client, model, TEA)[0] == "tea is hot"
    assert last_inputs(journal, model)["stream"] is True


@pytest.mark.parametrize(("model", "prefix"), [("trtllm", ""), ("llm_api", "sampling_param_")])
def test_without_a_seed_or_a_temperature_it_samples_anew(client, journal, model, prefix):
    for _ in range(2):
        complete(client, model, "a")
    first, second = map(json.loads, journal(model))
    assert first[f"{prefix}seed"] != second[f"{prefix}seed"]
    assert (first[f"{prefix}temperature"], first[f"{prefix}top_p"]) == (1, 1)


def test_where_nothing_counts_tokens_the_finish_reason_is_estimated(client):
    assert complete(client, "old_trtllm", "a", max_tokens=3)[:2] == ("a b c", "length")
    assert complete(client, "old_trtllm", "a", max_tokens=9)[:2] == ("a b c", "stop")


@streamed_or_not
@pytest.mark.parametrize(
    ("model", "error"),
    [
        ("vllm", "The decoder prompt (length 9) is longer than the maximum model length of 8."),
        ("llm_api", "The sum of prompt length (9.0) should not exceed max_num_tokens (8)"),
        ("old_trtllm", "Prompt length (9) exceeds maximum input length (8)"),
    ],
)
def test_a_prompt_that_is_too_long_for_the_engine_is_a_400(client, model, error, stream):
    request = {"model": model, "prompt": script(then="fail", error=error), "stream": stream}
    found = refused(client.completions.create, 400, "prompt", "prompt is too long", **request)
    assert found.code == "context_length_exceeded"


def test_so_is_one_that_the_tokenizer_shows_to_be(client):
    request = {"model": "vllm", "messages": user("a " * 100)}
    found = refused(client.chat.completions.create, 400, "messages", "is too long", **request)
    assert found.code == "context_length_exceeded"


def test_a_client_is_told_not_to_run_a_late_answer_again(client, journal):
    patient = client.with_options(max_retries=2, default_headers={"X-Timeout-Ms": "400"})
    prompt = script("a", then="repeat", pause=0.02)
    refused(patient.completions.create, 504, None, model="vllm", prompt=prompt, max_tokens=999)
    assert len(journal("vllm")) == 1


def test_nor_a_failed_one_on_a_model_that_must_not_run_twice(client, probing):
    def advice(client):
        request = {"model": "vllm", "prompt": script(then="fail")}
        error = refused(client.completions.create, 502, None, **request)
        return error.response.headers.get("x-should-retry")

    assert (advice(client), advice(probing)) == (None, "false")


def test_ignore_eos_reaches_an_engine_that_has_it(client, journal):
    complete(client, "vllm", "a", extra_body={"ignore_eos": True})
    assert last_inputs(journal, "vllm")["sampling_parameters"]["ignore_eos"] is True
    complete(client, "trtllm", "a", extra_body={"ignore_eos": False})
    request = {"model": "trtllm", "prompt": "a", "extra_body": {"ignore_eos": True}}
    refused(client.completions.create, 400, "ignore_eos", "no input", **request)


def test_a_response_format_is_enforced_by_the_engine_or_refused(client, journal):
    def sent(model, form):
        client.chat.completions.create(model=model, messages=user("a"), response_format=form)
        return last_inputs(journal, model)

    for form, rule in (FORMAT, {"json": SCHEMA}), ({"type": "json_object"}, {"json_object": True}):
        assert json.loads(sent("vllm", form)["sampling_parameters"]["structured_outputs"]) == rule
    inputs = sent("bls", FORMAT)
    assert inputs["guided_decoding_guide_type"] == "json_schema"
    assert json.loads(inputs["guided_decoding_guide"]) == SCHEMA
    assert sent("bls", {"type": "json_object"})["guided_decoding_guide_type"] == "json"
    refused(sent, 400, "response_format", "no input", model="trtllm", form=FORMAT)


def test_replies_fit_openais_schema_where_nothing_counts(gateway):
    def post(route, **body):
        return gateway.http.post(f"/v1/{route}", json=body)

    reply = CreateEmbeddingResponse.model_validate(
        post("embeddings", model="embed", input="a").json()
    )
    assert reply.usage.total_tokens == 0
    assert Completion.model_validate(
        post("completions", model="old_trtllm", prompt="a").json()
    ).usage
    request = {"model": "trtllm", "messages": user("a")}
    whole = post("chat/completions", **request).json()
    assert ChatCompletion.model_validate(whole).usage
    assert whole["choices"][0]["message"].keys() == {"role", "content", "refusal"}
    lines = post("chat/completions", **request, stream=True).text.split("\n\n")[:-2]
    assert [ChatCompletionChunk.model_validate_json(line[6:]) for line in lines]


def test_what_cannot_change_an_answer_is_accepted(client):
    answer = {"role": "assistant", "content": "a", "provider_specific_fields": {"refusal": None}}
    messages = [*user("a"), answer, {"role": "assistant", "content": None}, *user("b")]
    more = {"request_id": "r", "skip_special_tokens": True, "stop_token_ids": []}
    options = {"include_usage": True, "continuous_usage_stats": True}
    client.chat.completions.create(
        model="vllm", messages=messages, extra_body=more | {"stream_options": options}
    )
    client.embeddings.create(model="embed", input="a", extra_body={"metadata": {"a": "b"}})
    with pytest.raises(openai.BadRequestError, match="skip_special_tokens"):
        complete(client, "vllm", "a", extra_body={"skip_special_tokens": False})


def test_the_time_to_the_first_token_is_measured(gateway, client):
    def count():
        return gateway.metric("first_token_seconds_count", model="quiet_vllm")

    wait_for(lambda: gateway.metric("inflight_requests", model="quiet_vllm") == 0)
    before = count()
    complete(client, "quiet_vllm", "a", stream=True)
    wait_for(lambda: count() == before + 1)


def test_a_span_describes_the_generation(triton, tmp_path):
    env = {"OTEL_TRACES_EXPORTER": "console"}
    models = {name: {"probe": "off"} for name in MODELS}
    with Gateway(tmp_path, triton, env=env, models=models) as gateway, client_of(gateway) as client:
        complete(client, "vllm", "secret words", temperature=0.5, max_tokens=2)
        refused(client.completions.create, 502, None, model="vllm", prompt=script(then="fail"))
        refused(client.completions.create, 400, "prompt", model="vllm", prompt="")
    found = re.findall(r'"attributes": (\{\s+"http.*?\})', gateway.log(), re.S)
    good, failed, bad = map(json.loads, found)
    expected = {"operation.name": "text_completion", "request.model": "vllm"}
    expected |= {"request.temperature": 0.5, "request.max_tokens": 2}
    expected |= {"usage.input_tokens": 2, "usage.output_tokens": 2}
    expected |= {"response.model": "vllm", "response.finish_reasons": ["length"]}
    assert {name: good[f"gen_ai.{name}"] for name in expected} == expected
    assert (failed["error.type"], bad.get("error.type")) == ("502", None)
    assert "secret" not in gateway.log()
