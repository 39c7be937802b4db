"""One visit to the page behind a real nginx, with TLS and a prefix."""

import getpass
import json
import ssl
from contextlib import ExitStack

import httpx
import pytest
import trustme
from playwright.sync_api import expect

from tests.frontends.status import check_page
from tests.frontends.status.check_page import open_try, send
from tests.support.repository import counter, puppet
from tests.support.servers import FEW_THREADS, Gateway, Server, Triton, free_port
from tests.tenants.teams import with_keys

browser = check_page.browser
CONFIG = """daemon off; user {user}; pid {folder}/pid; error_log stderr; events {{}}
http {{
    access_log off; {temporary}
    server {{
        listen {address} ssl http2;
        ssl_certificate {folder}/tls.pem;
        ssl_certificate_key {folder}/tls.pem;
        location /gw/ {{ proxy_pass {gateway}/; proxy_http_version 1.1; proxy_buffering off; }}
        location / {{ return 404; }}
    }}
}}
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("nginx"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as running:
        models = {"worker": puppet(), "words": counter()}
        triton = running.enter_context(Triton(folder / "triton", models, FEW_THREADS))
        tenants = with_keys(folder, ops={"admin": True})
        gateway = running.enter_context(Gateway(folder, triton, tenants=tenants))
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        places = {"folder": folder, "address": address, "gateway": gateway.url}
        config = CONFIG.format(user=getpass.getuser(), temporary=temporary, **places)
        (folder / "nginx.conf").write_text(config)
        nginx = Server(folder / "nginx", ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"])
        running.callback(nginx.launch().stop)
        nginx.wait_until(lambda: httpx.get(f"https://{address}/gw/", verify=trust).is_success)
        yield f"https://{address}/gw/"


def test_a_whole_visit(browser, url):
    page = browser.new_page(ignore_https_errors=True)
    page.goto(url)
    page.get_by_label("API key").fill("ops-key")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("Working")
    page.locator("#filter").fill("words")
    open_try(page, "words")
    expect(page.locator("#curl")).to_contain_text(f"{url}infer")
    send(page, {"model": "words", "parameters": {"count": 3}})
    expect(page.locator("#timing")).to_contain_text("3 responses")

    stalling = json.dumps({"model": "words", "parameters": {"count": 9, "stall_at": 2}})
    page.locator("#request").fill(stalling)
    page.locator("#send").click()
    expect(page.locator("#answer > div")).to_have_count(2)
    page.locator("#stop").click()
    expect(page.locator("#timing")).to_contain_text("stopped")

    page.reload()
    expect(page.locator("#request")).to_have_value(stalling)
    page.evaluate("history.back()")
    expect(page.locator("#try")).to_be_hidden()
    expect(page.locator("button.name > span")).to_have_text(["words"])

    page.get_by_role("link", name="API", exact=True).click()
    page.locator("button.authorize").click()
    page.evaluate("() => { window.confirm = () => true }")
    page.get_by_text("Logout").click()
    expect(page.get_by_label("API key")).to_be_visible()
