"""Every route, for every kind of caller. And what else one tenant must not learn of another."""

import json

import pytest

from gateway.config.live import LiveSettings
from gateway.config.settings import Settings
from gateway.frontends.application import FRONTENDS, build_fastapi_app
from gateway.frontends.status.files import ASSETS
from tests.support import repository as models
from tests.support.client import assert_error
from tests.support.repository import ModelSource
from tests.support.servers import Gateway, Triton, wait_for
from tests.tenants.teams import as_tenant, with_keys
from tests.tenants.tokens import Provider, bearer

X = {"X": [1]}
V2 = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
# The statuses for no key, a wrong key, another tenant's key, a user's key and an admin's key.
OPEN = 200, 200, 200, 200, 200
ANY_KEY = 401, 401, 200, 200, 200
OWN_MODEL = 401, 401, 404, 200, 200
ADMIN = 401, 401, 403, 403, 400  # this Triton has model control off
NOBODY = 401, 401, 403, 403, 403
NO_FIT = 401, 401, 404, 400, 400  # the model takes no text
RERANK = {"model": "private", "query": "a", "documents": ["b"]}
CHAT = {"model": "private", "messages": [{"role": "user", "content": "a"}]}
MODEL = ["/v2/models/private", "/v2/models/private/versions/1"]
ROUTES = [
    *(("GET", f"/health/{check}", None, OPEN) for check in ("live", "ready", "deep", "triton")),
    *(("GET", path, None, OPEN) for path in ("/v2/health/live", "/v2/health/ready")),
    ("GET", "/metrics", None, (401, 401, 403, 403, 200)),
    ("GET", "/health/deep?model=private", None, (200, 200, 404, 200, 200)),
    *(("GET", path, None, ANY_KEY) for path in ("/docs", "/docs/oauth2-redirect", "/openapi.json")),
    *(("GET", path, None, ANY_KEY) for path in ("/models", "/v2", "/v2/models/stats")),
    *(("GET", path, None, OPEN) for path in ("/", *ASSETS)),
    ("GET", "/status", None, ANY_KEY),
    ("GET", "/status/example?model=private", None, OWN_MODEL),
    ("GET", "/models/private", None, OWN_MODEL),
    ("GET", "/models/private/openapi.json", None, OWN_MODEL),
    ("GET", "/models/private/openapi.json?version=1", None, OWN_MODEL),
    ("POST", "/infer", {"model": "private", "inputs": X}, OWN_MODEL),
    ("POST", "/infer?model=private", {"inputs": X}, OWN_MODEL),
    *(
        ("GET", m + end, None, OWN_MODEL)
        for m in MODEL
        for end in ("", "/ready", "/config", "/stats")
    ),
    *(("POST", f"{m}/infer", V2, OWN_MODEL) for m in MODEL),
    *(("POST", f"{m}/generate{end}", X, OWN_MODEL) for m in MODEL for end in ("", "_stream")),
    ("GET", "/v1/models", None, ANY_KEY),
    ("GET", "/v1/models/private", None, (401, 401, 404, 404, 404)),
    ("POST", "/v1/embeddings", {"model": "private", "input": "a"}, NO_FIT),
    *(("POST", f"/{v}/rerank", RERANK, NO_FIT) for v in ("v1", "v2")),
    ("POST", "/v1/completions", {"model": "private", "prompt": "a"}, NO_FIT),
    ("POST", "/v1/chat/completions", CHAT, NO_FIT),
    ("POST", "/v2/repository/index", {}, ANY_KEY),
    ("POST", "/v2/repository/any/index", {}, ANY_KEY),
    *(
        ("POST", f"/v2/repository{named}/models/private/{action}", {}, ADMIN)
        for named in ("", "/any")
        for action in ("load", "unload")
    ),
    *(("POST", f"{m}/trace/setting", {}, NOBODY) for m in MODEL),
    ("POST", "/v2/trace/setting", {}, NOBODY),
    ("POST", "/v2/logging", {}, NOBODY),
    ("GET", "/v2/systemsharedmemory/status", None, NOBODY),
    ("GET", "/v2/cudasharedmemory/status", None, NOBODY),
]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    tensors = models.tensor("input", "X", "FP32", [-1]) + models.tensor("output", "Y", "FP32", [-1])
    levels = "dynamic_batching { priority_levels: 3 default_priority_level: 2 } max_batch_size: 2"
    sources = {
        "private": models.puppet(),
        "common": models.puppet(),
        "chain": models.ensemble(tensors, ("part", {"X": "X"}, {"Y": "Y"})),
        "part": models.puppet(),
        "total": models.total(),
        "short_ids": models.puppet(
            """max_batch_size: 1 sequence_batching { oldest { max_candidate_sequences: 2 }
            control_input { name: "ID"
              control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } } }"""
        ),
        "ranked": ModelSource("puppet", models.puppet(levels).config),
    }
    with Triton(tmp_path_factory.mktemp("triton"), sources) as server:
        yield server


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with Provider(tmp_path_factory.mktemp("provider")) as server:
        yield server


@pytest.fixture(scope="module")
def tokens(provider):
    found = {name: provider.token(name, groups=[name]) for name in ("other", "user", "admin")}
    found["wrong"] = provider.token("admin", audience="another", groups=["admin"])
    return found | {"homeless": provider.token("homeless", groups=["sales"])}


@pytest.fixture(scope="module")
def gateway(triton, provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    tenants = with_keys(
        folder,
        other={"models": ["c*", "total"], "max_priority": "low"},
        user={},
        admin={"admin": True},
        slow={"requests_per_second": 0.001},
    )
    (folder / "old.keys").write_text("default-key\n")
    tenants = {name: own | {"claims": {"groups": name}} for name, own in tenants.items()}
    auth = {"api_keys_file": "old.keys", "oidc": provider.settings}
    settings = {"auth": auth, "health": {"probe_interval_ms": 200}}
    with Gateway(folder, triton, tenants=tenants, workers=2, **settings) as server:
        server.wait_until(lambda: server.metric("workers") == 2)
        yield server


def test_the_table_has_every_route():
    def is_listed(pattern):
        return any(pattern.fullmatch(path.partition("?")[0]) for _, path, _, _ in ROUTES)

    app = build_fastapi_app(LiveSettings(Settings()), None)
    routes = [*app.routes, *(route for each in FRONTENDS for route in each.router.routes)]
    routes += [route for each in FRONTENDS for route in each.fallback_routes]
    patterns = [route.path_regex for route in routes if hasattr(route, "path_regex")]
    patterns += [route.path for each in FRONTENDS for route in each.inference]
    assert len(patterns) > 25
    assert [pattern.pattern for pattern in patterns if not is_listed(pattern)] == []


@pytest.mark.parametrize(("method", "path", "body", "statuses"), ROUTES)
@pytest.mark.parametrize("proof", ["key", "token"])
def test_a_route_for_each_caller(gateway, tokens, proof, method, path, body, statuses):
    def send(caller, name="private"):
        headers = as_tenant(caller, **{"X-Request-Id": "1"}) if caller else {}
        if caller and proof == "token":
            headers |= bearer(tokens[caller])
        content = None if body is None else json.dumps(body).replace("private", name)
        url = path.replace("private", name)
        return gateway.http.request(method, url, content=content, headers=headers)

    replies = [send(caller) for caller in (None, "wrong", "other", "user", "admin")]
    assert tuple(reply.status_code for reply in replies) == statuses
    if proof == "token":  # one that is valid, and matches no tenant
        replies.insert(0, send("homeless"))
        assert replies[0].status_code == (403 if statuses[0] == 401 else 200)
    if "private" in f"{path}{body}":  # as for a model that does not exist, with no suggestion
        assert replies[-3].text == send("other", "privatx").text.replace("privatx", "private")
    elif path not in ASSETS:
        assert not any("private" in reply.text for reply in replies[:-2])


def test_an_ensemble_does_not_open_its_steps(gateway):
    assert gateway.infer("chain", X, as_tenant("other")).json()["outputs"]["Y"] == [1]
    assert_error(gateway.infer("part", X, as_tenant("other")), 404, "not_found")


@pytest.mark.slow
def test_only_an_admin_sees_the_text_of_errors_on_health_pages(gateway, triton):
    def pages(tenant):
        paths = "/health/deep", "/health/ready", "/health/triton", "/v2/models/private/ready"
        replies = [gateway.http.get(path, headers=as_tenant(tenant)) for path in paths]
        return [reply.text for reply in (*replies, gateway.infer("private", X, as_tenant(tenant)))]

    reply = gateway.infer("common", X, as_tenant("user"), parameters={"fail": "a diagnosis"})
    assert_error(reply, 502, "model_error", "a diagnosis")
    wait_for(lambda: "a diagnosis" in pages("admin")[0])
    triton.control("private").set("poisoned")
    try:
        wait_for(lambda: all("is failed" in page for page in pages("user")[3:]))
        assert all("CUDA" in page for page in pages("admin")[:2])
        for tenant in "user", "other", "default":
            assert not any("CUDA" in page or "diagnosis" in page for page in pages(tenant))
        assert not any("private" in page for page in pages("other")[:3])
        (replica,) = json.loads(pages("other")[0])["replicas"].values()
        assert replica["models"]["common"]["requests_failed"] == 1
        assert replica["models"]["common"]["last_error_at"]
    finally:
        triton.control("private").clear("poisoned")
        wait_for(lambda: all(gateway.status("ready") == 200 for _ in range(5)))


def test_a_sequence_cannot_be_reached_by_guessing_its_id(gateway):
    def step(tenant, x, **flags):
        parameters = {"sequence_id": 7, **flags}
        return gateway.infer("total", {"X": [x]}, as_tenant(tenant), parameters=parameters)

    step("user", 100, sequence_start=True).raise_for_status()
    for guesser in "other", "default":
        assert_error(step(guesser, 1), 400, "invalid_request", "sequence 7 ")
        step(guesser, 1, sequence_start=True).raise_for_status()
        assert step(guesser, 1, sequence_end=True).json()["outputs"]["TOTAL"] == [[2]]
    assert step("user", 5, sequence_end=True).json()["outputs"]["TOTAL"] == [[105]]


def test_an_id_that_the_model_would_cut_short_is_refused(gateway):
    def whole_sequence(tenant):
        parameters = {"sequence_id": 5, "sequence_start": True, "sequence_end": True}
        return gateway.infer("short_ids", X, as_tenant(tenant), parameters=parameters)

    assert_error(whole_sequence("user"), 400, "invalid_request", "TYPE_UINT64")
    assert whole_sequence("default").status_code == 200


def test_a_rate_holds_over_both_workers(gateway):
    headers = as_tenant("slow", Connection="close")
    first, *rest = (gateway.infer("common", X, headers) for _ in range(12))
    assert first.status_code == 200
    for reply in rest:
        assert_error(reply, 429, "rate_limited", "tenants.slow.requests_per_second")
        assert int(reply.headers["retry-after"]) >= 1
    wait_for(
        lambda: (
            gateway.metric(
                "tenant_requests_total", tenant="slow", model="common", code="rate_limited"
            )
            == 11
        )
    )


def test_usage_is_counted_and_logged_for_the_tenant(gateway):
    def used(name):
        return gateway.metric(f"tenant_{name}_total", tenant="admin", model="ranked")

    gateway.infer("ranked", {"X": [[1], [2]]}, as_tenant("admin"), parameters={"sleep_ms": 200})
    wait_for(lambda: (used("requests"), used("items")) == (1, 2))
    assert used("seconds") >= 0.2
    lines = [line for line in gateway.log_lines() if line["message"] == "request"]
    assert {"admin", "user"} <= {line.get("tenant") for line in lines}
    assert "-key" not in gateway.log()
