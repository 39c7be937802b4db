import httpx
import pytest
import yaml

from tests.frontends.openai.setting import (
    MODELS,
    OLD_ROUTE_IS_NO_ERROR,
    client_of,
    model_settings,
    refused,
    script,
)
from tests.support.servers import Gateway, Triton, wait_for

pytestmark = [pytest.mark.slow, OLD_ROUTE_IS_NO_ERROR]


def names(client):
    return [model.id for model in client.models.list()]


def test_the_list_has_the_models_that_fit(client):
    assert names(client) == sorted(MODELS.keys() - {"numbers"})
    assert client.models.retrieve("embed").object == "model"
    refused(client.models.retrieve, 404, None, "cannot embed", model="numbers")
    refused(client.models.retrieve, 404, None, "org/embed", model="org/embed")


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("POST", "/v1/responses", 404, "not_found"),
        ("GET", "/v1", 404, "not_found"),
        ("GET", "/v1/embeddings", 405, "invalid_request"),
        ("DELETE", "/v1/models/embed", 405, "invalid_request"),
        ("POST", "/v1/chat/completions", 400, "invalid_request"),
    ],
)
def test_every_error_under_v1_has_openais_shape(gateway, method, path, status, code):
    reply = gateway.http.request(method, path)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_an_error_in_the_headers_has_that_shape_too(gateway):
    reply = httpx.post(f"{gateway.url}/v1/embeddings", headers={"X-Long": "a" * 100_000})
    assert reply.json()["error"]["type"] == "invalid_request_error"


@pytest.fixture(scope="module")
def guarded(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    tenants = {
        "search": {"models": ["embed", "bert", "org/small"]},
        "chat": {},
        "slow": {"requests_per_second": 0.01},
    }
    for name, tenant in tenants.items():
        (folder / f"{name}.keys").write_text(f"{name}-key\n")
        tenant["keys_file"] = str(folder / f"{name}.keys")
    models = model_settings(folder)
    models = {name: {"probe": "off", **models.get(name, {})} for name in MODELS}
    settings = {"tenants": tenants, "models": models, "forward_headers": ["x-team"]}
    settings["aliases"] = {"org/small": "fixed", "gpt-4o": "vllm"}
    with Gateway(folder, triton, **settings) as server:
        yield server


def test_keys_rights_and_rates_apply(guarded):
    request = {"model": "embed", "input": "a"}
    with client_of(guarded, "wrong") as stranger:
        assert refused(stranger.models.list, 401, None).type == "authentication_error"
        refused(stranger.embeddings.create, 401, None, **request)
    with client_of(guarded, "search-key") as search:
        assert names(search) == ["bert", "embed", "org/small"]
        refused(search.models.retrieve, 404, None, model="vllm")
        error = refused(search.completions.create, 404, None, model="vllm", prompt="a")
        assert "old_vllm" not in error.message
    with client_of(guarded, "slow-key") as slow:
        slow.embeddings.create(**request)
        error = refused(slow.embeddings.create, 429, None, **request)
        assert (error.code, error.type) == ("rate_limited", "rate_limit_error")
        assert int(error.response.headers["retry-after"]) > 1


def test_an_alias_has_the_settings_of_the_model_that_runs(guarded):
    with client_of(guarded, "search-key") as search, client_of(guarded, "chat-key") as chat:
        assert search.models.retrieve("org/small").id == "org/small"
        reply = search.embeddings.create(model="org/small", input="a")
        assert (reply.model, reply.usage.total_tokens) == ("fixed", 3)
        refused(search.embeddings.create, 404, None, model="fixed", input="a")
        messages = [{"role": "user", "content": "hi"}]
        chunks = chat.chat.completions.create(model="gpt-4o", messages=messages, stream=True)
        assert {(chunk.model, chunk.version) for chunk in chunks} == {("vllm", "1")}


def test_each_piece_of_a_batch_gets_the_forwarded_headers(guarded, journal):
    with client_of(guarded, "chat-key") as client:
        client.embeddings.create(model="embed", input=["a"] * 8, extra_headers={"X-Team": "red"})
    assert journal("embed") == ['4 {"x-team":"red"}'] * 2


def test_tokens_are_counted_for_each_tenant(guarded):
    def tokens(tenant, model, kind):
        return guarded.metric("tenant_tokens_total", tenant=tenant, model=model, kind=kind)

    guarded.http.headers["Authorization"] = "Bearer chat-key"
    with client_of(guarded, "search-key") as search, client_of(guarded, "chat-key") as chat:
        search.embeddings.create(model="bert", input=["a b", "c"])
        refused(search.embeddings.create, 400, "input", model="bert", input="a " * 99)
        list(chat.completions.create(model="trtllm", prompt="a b", stream=True))
        prompt = script("a ", then="repeat", pause=0.02)
        with chat.completions.create(
            model="old_vllm", prompt=prompt, max_tokens=10**6, stream=True
        ) as chunks:
            next(chunks)
    assert (tokens("search", "bert", "prompt"), tokens("chat", "bert", "prompt")) == (7, 0)
    assert (tokens("chat", "trtllm", "prompt"), tokens("chat", "trtllm", "completion")) == (2, 3)
    wait_for(lambda: tokens("chat", "old_vllm", "completion") > 0)  # though its caller left


def test_the_settings_can_be_reloaded(guarded, journal):
    file, template = guarded.folder / "gateway.yaml", guarded.folder / "new.jinja"
    template.write_text("<{{ messages[0].content }}>")
    config = yaml.safe_load(file.read_text())
    config["models"]["fixed"]["pooling"] = "mean"
    config["models"]["old_trtllm"]["chat_template"] = template.name
    with client_of(guarded, "chat-key") as client:

        def vector():
            return client.embeddings.create(model="fixed", input="a b").data[0].embedding

        before = vector()
        file.write_text(yaml.safe_dump(config))
        wait_for(lambda: vector() != before)
        messages = [{"role": "user", "content": "hi"}]
        client.chat.completions.create(model="old_trtllm", messages=messages)
    assert '"<hi>"' in journal("old_trtllm")[-1]


def test_a_model_is_loaded_on_demand_and_judged_by_its_tensors(tmp_path):
    sources = {name: MODELS[name] for name in ("bert", "numbers")}
    settings = {"loading": {"on_demand": True}, "aliases": {"small": "bert"}}
    settings["models"] = {"bert": model_settings(tmp_path)["bert"]}
    with (
        Triton(tmp_path / "triton", sources, "--model-control-mode=explicit") as triton,
        Gateway(tmp_path / "gateway", triton, **settings) as gateway,
        client_of(gateway) as client,
    ):
        assert names(client) == ["bert", "numbers", "small"]
        assert client.models.retrieve("bert").id == "bert"
        assert gateway.metric("model_loads_total") == 0
        assert client.embeddings.create(model="small", input="a").usage.total_tokens == 3
        refused(client.embeddings.create, 400, "model", "BYTES", model="numbers", input="a")
        assert names(client) == ["bert", "small"]
