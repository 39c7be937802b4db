"""Logging in to running gateways. The tables of routes and methods have tokens too."""

import contextlib
import subprocess
import time

import grpc
import pytest
import yaml

from tests.support.client import assert_error
from tests.support.grpc_calls import GrpcGateway, Port, details, fails, floats
from tests.support.servers import COMMAND, Gateway, free_port, wait_for
from tests.tenants.tokens import AUDIENCE, ISSUER, Provider, Signer, Site, bearer, key_set

pytestmark = pytest.mark.slow

X = {"X": [1]}


def statuses(gateway, token, times=6):
    """On new connections, which reach all workers."""
    headers = bearer(token, Connection="close")
    return {gateway.infer("puppet", X, headers).status_code for _ in range(times)}


def metadata(token):
    return [("authorization", f"Bearer {token}")]


def test_a_real_provider_that_is_late_changes_its_key_and_goes_away(triton, tmp_path):
    provider = Provider(tmp_path / "provider")
    (tmp_path / "keys").write_text("a-key\n")
    auth = {"oidc": provider.settings, "api_keys_file": "keys"}
    with GrpcGateway(tmp_path, triton, auth=auth, workers=2) as gateway, Port(gateway) as port:
        early = Signer(issuer=provider.issuer).token()
        for reply in (
            gateway.infer("puppet", X, bearer(early)),
            gateway.http.get("/status", headers=bearer(early)),
        ):
            assert_error(reply, 503, "unavailable", "signing keys")
            assert reply.headers["retry-after"]
        with fails("UNAVAILABLE", "unavailable", "signing keys"):
            port.infer(floats("puppet", [1]), metadata=metadata(early))
        assert statuses(gateway, "a-key") == {200} and gateway.status("ready") == 200
        wait_for(lambda: f"cannot fetch {provider.issuer}" in gateway.log())

        with provider:
            old = provider.token("ada")
            wait_for(lambda: statuses(gateway, old) == {200})
            assert statuses(gateway, provider.token("ada", audience="other")) == {401}
        with provider:
            new, unseen = provider.token("ada"), provider.token("bob")
            wait_for(lambda: statuses(gateway, new) == {200})
            assert statuses(gateway, old) == {401}

        gateway.coordinator().kill()
        wait_for(lambda: "a new coordinator has taken over" in gateway.log())
        wait_for(lambda: statuses(gateway, early) == {503})
        assert statuses(gateway, new) == statuses(gateway, unseen) == {200}
    assert "Traceback" not in gateway.log()


def test_a_new_key_works_at_once_and_made_up_ones_cause_few_fetches(triton, tmp_path):
    with Site() as site:
        old, new, stranger = (Signer(kid, issuer=site.issuer) for kid in ("old", "new", "x"))
        site.pages["/keys"] = key_set(old)
        with Gateway(tmp_path, triton, auth={"oidc": site.settings}, workers=2) as gateway:
            wait_for(lambda: "the signing keys have changed" in gateway.log())
            began, before = time.monotonic(), site.asked.count("/keys")
            site.pages["/keys"] = key_set(old, new)
            assert statuses(gateway, new.token()) - {503} <= {200}  # 503 if the fetch is slow
            wait_for(lambda: statuses(gateway, new.token()) == {200})
            assert statuses(gateway, old.token()) == {200}
            made_up = (stranger.token({"kid": str(number)}) for number in range(200))
            found = {status for token in made_up for status in statuses(gateway, token, 1)}
            assert found - {503} == {401}
            assert site.asked.count("/keys") - before <= 2 + (time.monotonic() - began) / 4


SIGNER = Signer()


@pytest.fixture(scope="module")
def offline(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline")
    (folder / "jwks.json").write_bytes(key_set(SIGNER))
    (folder / "a.keys").write_text("old-key")
    settings = {
        "auth": {"oidc": {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": "jwks.json"}},
        "tenants": {
            "a": {"claims": {"g": "a"}, "keys_file": "a.keys"},
            "b": {"claims": {"g": "b"}},
        },
        "forward_headers": ["authorization", "x-api-key", "x-team"],
        "log": {"every_request": True, "level": "debug"},
        "metrics": {"port": free_port()},
    }
    with GrpcGateway(folder, triton, **settings) as gateway:
        yield gateway


@contextlib.contextmanager
def changed(file, content):
    old = file.read_bytes()
    file.write_bytes(content)
    try:
        yield
    finally:
        file.write_bytes(old)


def test_the_log_has_the_subject_and_the_token_goes_nowhere(offline):
    def line(request_id):
        return next((x for x in offline.log_lines() if x.get("request_id") == request_id), None)

    token, homeless = SIGNER.token(g="a", sub='a\n"b'), SIGNER.token(sub="eve")
    headers = bearer(token, **{"X-Api-Key": token, "X-Team": "seen", "X-Request-Id": "in"})
    reply = offline.infer("parameters", {}, headers)
    assert reply.status_code == 200 and "seen" in reply.text
    refusal = offline.infer("puppet", X, bearer(homeless, **{"X-Request-Id": "out"}))
    assert_error(refusal, 403, "forbidden", "tenants.NAME.claims")
    offline.infer("puppet", X, bearer(token[:-9]))
    offline.infer("puppet", X, bearer("old-key", **{"X-Request-Id": "key"}))
    assert "subject" not in wait_for(lambda: line("key"))
    assert (line("in")["tenant"], line("in")["subject"]) == ("a", 'a\n"b')
    assert line("out")["subject"] == "eve"
    everything = reply.text + offline.log() + offline.scrape()
    assert not any(part[:40] in everything for part in token.split(".")[1:])


def test_the_longest_token_fits_both_ports_and_a_longer_one_is_refused(offline):
    longest, longer = (SIGNER.token(g="a", pad="x" * size) for size in (11_000, 40_000))
    assert len(longest) > 14_900 and statuses(offline, longest, 1) == {200}
    with Port(offline) as port:
        assert port.infer(floats("puppet", [1]), metadata=metadata(longest)).outputs
    assert_error(offline.infer("puppet", X, bearer(longer)), 401, "unauthorized", "longer than")


def test_a_token_expires_on_an_open_stream(offline):
    def served_until_it_expires():
        token = SIGNER.token(g="b", exp=time.time() + 2)
        with Port(offline) as port, port.open_stream(metadata=metadata(token)) as (send, replies):

            def ask():
                send(floats("puppet", [1]))
                return next(replies)

            with contextlib.suppress(grpc.RpcError):  # a busy machine may miss the two seconds
                return not ask().error_message and wait_for(lambda: ask().error_message) and ask()

    refusal = wait_for(served_until_it_expires)
    assert details(refusal)["code"] == "unauthorized" and "expired" in refusal.error_message


def test_a_seen_token_follows_the_jwks_file_and_the_config_file(offline):
    def tenant():
        return offline.http.get("/status", headers=bearer(token)).json().get("tenant")

    token, jwks = SIGNER.token(g=["a", "b"]), offline.folder / "jwks.json"
    assert tenant() == "a"
    with changed(jwks, key_set(Signer("next"))):
        wait_for(lambda: statuses(offline, token, 1) == {401})
        jwks.write_text("{")
        wait_for(lambda: statuses(offline, token, 1) == {503})
        assert "refusing every token" in offline.log()
    config = yaml.safe_load((file := offline.folder / "gateway.yaml").read_text())
    config["tenants"] = dict(reversed(config["tenants"].items()))
    with changed(file, yaml.safe_dump(config, sort_keys=False).encode()):
        wait_for(lambda: tenant() == "b")
    wait_for(lambda: tenant() == "a")


def test_a_new_key_reaches_a_running_gateway_and_a_bad_line_costs_no_other(offline):
    file = offline.folder / "a.keys"
    with changed(file, b"sha256:12\nold-key"):
        command = [*COMMAND, "keys", "new", "--file", file, "--expires", "1h"]
        key = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
        wait_for(lambda: statuses(offline, key, 1) == {200})
        assert statuses(offline, "old-key", 1) == {200}
        assert statuses(offline, file.read_text().split()[-2], 1) == {401}
        assert "refusing one key" in offline.log() and key not in offline.log()
