"""The status page and /docs in the system's Chromium. `make check-page` runs this.

With SCREENSHOTS=folder, it leaves a picture of each layout there.
"""

import base64
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.frontends.status.many import many_models
from tests.health.faults import PHOTO_MODELS
from tests.support import repository as models
from tests.support.repository import ModelSource, both
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for
from tests.tenants.teams import as_tenant, with_keys
from tests.tenants.tokens import AUDIENCE, ISSUER, Signer, key_set

MARKUP = "<img src=x onerror=alert(1)>'\"&amp; #?$x"
OPTIONAL = "optional: true"
SOURCES = {
    **many_models(200),
    "worker": models.puppet(),
    "words": models.counter(),
    "decode": PHOTO_MODELS["decode"],
    "mixed": ModelSource(
        "echo",
        both("FILE", "UINT8", [-1])
        + both("BIG", "INT64", [1])
        + both("TEXT", "BYTES", [-1], OPTIONAL),
    ),
    "huge": ModelSource("echo", both("X", "FP16", [3, 640, 640]) + both("N", "INT32", [1])),
    "masked": ModelSource(
        "echo",
        "max_batch_size: 2\n"
        + both("X", "UINT8", [3, 400, 400])
        + both("MASK", "INT8", [200, 200])
        + both("HINT", "INT8", [90, 90])
        + both("TEXT", "BYTES", [-1]),
    ),
    "large": ModelSource("echo", both("X", "FP32", [3, 128, 128])),
}
SIGNER = Signer()
BROWSERS = "chromium", "chromium-browser", "google-chrome"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def sources():
    return SOURCES


@pytest.fixture(scope="module")
def triton(sources, tmp_path_factory):
    flags = FEW_THREADS, "--disable-auto-complete-config"
    with Triton(tmp_path_factory.mktemp("triton"), sources, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    tenants = with_keys(folder, ops={"admin": True}, small={"models": ["w*"], "share": 3})
    (folder / "ops.keys").write_text("ops-key\nключ é\n", "utf-8")
    aliases = {MARKUP: "worker", "__proto__": "worker", "a_long_name_" * 12: "worker"}
    tenants["small"]["claims"] = {"groups": "small"}
    (folder / "jwks").write_bytes(key_set(SIGNER))
    auth = {"oidc": {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": "jwks"}}
    with Gateway(folder, triton, tenants=tenants, aliases=aliases, auth=auth) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "install Chromium, as `make check-page` does"
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser, gateway):
    """Opens a page. It must raise no error, break no rule of its policy, and ask no other host."""
    faults, contexts = [], []

    def open_page(key="ops-key", path="/", server=gateway, **options):
        contexts.append(context := browser.new_context(**options))
        page = context.new_page()
        own = (server.url, "data:", "blob:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("console", lambda m: re.search("Policy|Trusted", m.text) and faults.append(m.text))
        page.goto(server.url + path)
        if key:
            enter_key(page, key)
            page.wait_for_selector("table.models, .opblock")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key + "\n")


def after_a_refresh(page):
    for _ in range(2):  # the first has been drawn by the time of the second
        page.wait_for_event("response", lambda reply: reply.url.endswith("/status"))


def names(page):
    return page.locator("table.models button.name > span").all_text_contents()


def open_try(page, name):
    page.locator("main").get_by_label(f"Try {name}", exact=True).click()
    expect(page.locator("#send")).to_be_focused()


def send(page, body=None, outcome="200"):
    if body is not None:
        page.get_by_label("Request", exact=True).fill(json.dumps(body))
    page.locator("#send").click()
    expect(page.locator("#timing .badge")).to_contain_text(outcome)
    return page.locator("#answer").inner_text()


def run_curl(page, folder=None):
    command = page.locator("#curl").text_content()
    env = {**os.environ, "KEY": "ops-key", "no_proxy": "*"}
    done = subprocess.run(
        ["sh"], input=command, text=True, capture_output=True, cwd=folder, env=env
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def sick(gateway, triton, name):
    def works_again():
        """For a model that has fallen sick twice, only requests show that. Probes do not."""
        gateway.infer(name, {"X": [1]}, as_tenant("ops"))
        return gateway.http.get("/status", headers=as_tenant("ops")).json()["state"] == "ok"

    triton.control(name).set("poisoned")
    try:
        gateway.infer(name, {"X": [1]}, as_tenant("ops"))
        yield
    finally:
        triton.control(name).clear("poisoned")
        wait_for(works_again)


def test_the_key_is_asked_for_and_kept_for_one_tab_and_a_tenant_sees_its_own(visit):
    page = visit(key=None)
    enter_key(page, "wröng ключ")
    expect(page.locator("#key-error")).to_have_text("That key is not valid.")
    enter_key(page, " Bearer small-key ")
    expect(page.locator("h1")).to_have_text("Working: both models are ready.")
    page.reload()
    expect(page.locator("table.tenants tbody th")).to_have_text(["small"])
    assert names(page) == ["words", "worker"]
    assert page.context.storage_state() == {"cookies": [], "origins": []}

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    expect(other_tab.get_by_label("API key")).to_be_visible()
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "words" not in page.content()


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_token_opens_the_page_and_one_that_is_refused_is_told_why(visit, path):
    page = visit(key=None, path=path)
    for token, why in (
        (SIGNER.token(groups="small", exp=1), "The token has expired"),
        (SIGNER.token(groups="sales"), "match no tenant"),
    ):
        page.get_by_label("API key or token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("#key-error")).to_contain_text(why)
    page.get_by_label("API key or token").fill(SIGNER.token(groups="small"))
    page.keyboard.press("Enter")
    page.wait_for_selector("table.models, .opblock")
    expect(page.get_by_label("API key or token")).to_be_hidden()


def test_with_no_keys_it_asks_for_none_and_says_when_triton_is_missing(visit, tmp_path):
    with contextlib.ExitStack() as stack:
        alone = Gateway(tmp_path, "127.0.0.1:1").start(ready=False)
        stack.push(alone)
        page = visit(key=None, server=alone)
        expect(page.locator("h1")).to_have_text(
            "Not working: Triton at 127.0.0.1:1 is not reachable."
        )
        expect(page.locator("#problems")).to_contain_text("Start Triton")
        expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.locator("h1")).to_have_text("The gateway cannot be reached.")


def test_a_refresh_keeps_the_view_the_focus_and_what_is_typed(visit, gateway, triton):
    page = visit()
    assert len(names(page)) == len(SOURCES)
    page.keyboard.type("/MODEL_1")
    after_a_refresh(page)
    page.keyboard.type("9")
    assert names(page) == [f"model_19{n}" for n in range(6)]
    page.locator("#filter").fill("")

    row = page.locator("[data-open=model_120]")
    row.press("Enter")
    top = row.bounding_box()["y"]
    with sick(gateway, triton, "worker"):  # its row moves from below to the top, and back
        expect(page.locator("table.models tbody").first).to_contain_text("failed")
        assert row.bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(page.locator("h1")).to_contain_text("Working: all")
    assert row.bounding_box()["y"] == pytest.approx(top, abs=2)
    expect(row).to_be_focused()
    expect(page.locator(".details")).to_contain_text(triton.address)

    open_try(page, "model_120")
    page.locator("#request").fill("half a requ")
    after_a_refresh(page)
    page.keyboard.type("est")
    expect(page.locator("#request")).to_have_value("half a request")


def test_old_figures_are_not_shown_as_current(visit, gateway):
    page = visit()
    [worker] = gateway.workers()
    worker.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("h1")).to_have_text("The gateway cannot be reached.")
        expect(page.locator("#stale")).to_contain_text("Not current")
        expect(page.locator(".tiles strong").first).to_have_css(
            "text-decoration-line", "line-through"
        )
        screenshot(page, "unreachable")
        page.set_viewport_size({"width": 320, "height": 700})
        page.get_by_label("Try words").scroll_into_view_if_needed()
        banner, box = (page.locator(each).bounding_box() for each in ("#stale", "#filter"))
        assert banner["y"] + banner["height"] <= box["y"]
        page.get_by_label("Try words").click()
        expect(page.locator("#try").get_by_text("cannot be reached")).to_be_visible()
    finally:
        worker.send_signal(signal.SIGCONT)
    expect(page.locator("#stale")).to_be_hidden()
    expect(page.locator("#try").get_by_text("cannot be reached")).to_be_hidden()
    send(page)


def test_it_works_behind_a_prefix_and_says_when_the_last_slash_is_missing(visit, gateway):
    def proxy(route):
        path = route.request.url.removeprefix(gateway.url)
        if not path.startswith("/gw"):
            return route.abort()
        return route.fulfill(response=route.fetch(url=f"{gateway.url}/{path[4:]}"))

    page = visit(key=None)
    page.route("**/*", proxy)
    page.goto(f"{gateway.url}/gw")
    expect(page.locator("#no-files")).to_be_visible()
    page.goto(f"{gateway.url}/gw/")
    enter_key(page, "ops-key")
    expect(page.locator("#no-files")).to_be_hidden()
    open_try(page, "words")
    send(page)
    expect(page.locator("#curl")).to_contain_text(f"{gateway.url}/gw/infer")
    page.unroute_all(behavior="ignoreErrors")


def test_a_model_can_be_tried_by_keyboard_alone(visit):
    page = visit(permissions=["clipboard-read"])
    page.keyboard.type("/decode")
    for key in "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#send")).to_be_focused()
    expect(page.locator("#signature")).to_contain_text("BYTES [-1, 1]")
    page.keyboard.press("Enter")
    expect(page.locator("#timing")).to_contain_text(re.compile(r"200.*ms in all.*triton"))
    assert json.loads(page.locator("#answer").inner_text())["outputs"] == {"WIDTH": [32]}
    assert json.loads(run_curl(page))["outputs"] == {"WIDTH": [32]}

    assert "ops-key" not in page.locator("#curl").text_content()
    page.get_by_label("Include my key").press("Space")
    page.locator("#copy").press("Enter")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "Bearer ops-key" in copied and copied == page.locator("#curl").text_content()
    page.keyboard.press("Escape")
    expect(page.locator("[data-try=decode]")).to_be_focused()


@pytest.mark.parametrize(
    "more",
    [{}, {"TEXT": f"@{MARKUP}"}, {"TEXT": ["two\nlines", "`date` \\ $HOME"]}],
    ids=["form", "form with text", "base64"],
)
def test_a_file_and_the_other_inputs_arrive_exactly_from_the_page_and_curl(visit, tmp_path, more):
    (file := tmp_path / "it's a; file,1.bin").write_bytes(bytes([0, 255, 13, 10, 7]))
    page = visit()
    open_try(page, "mixed")
    expect(page.locator("#files input")).to_have_count(3)
    page.get_by_label("A file for FILE").set_input_files(file)
    answer = send(page, {"model": "mixed", "inputs": {"FILE": [0], "BIG": 2**63 - 1, **more}})
    wanted = {"FILE": [0, 255, 13, 10, 7], "BIG": [2**63 - 1]}
    wanted |= {name: text if isinstance(text, list) else [text] for name, text in more.items()}
    assert json.loads(answer)["outputs"] == wanted
    assert json.loads(run_curl(page, tmp_path))["outputs"] == wanted


def test_a_file_fills_a_bytes_input_and_a_long_request_fits_the_shell(visit):
    page = visit()
    open_try(page, "decode")
    picture = base64.b64decode(
        json.loads(page.locator("#request").input_value())["inputs"]["IMAGE"]["b64"]
    )
    page.get_by_label("A file for IMAGE").set_input_files(
        {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": picture}
    )
    assert json.loads(send(page, {"model": "decode"}))["outputs"] == {"WIDTH": [32]}
    page.keyboard.press("Escape")
    open_try(page, "large")
    send(page)
    assert len(json.loads(run_curl(page))["outputs"]["X"][2]) == 128


def test_an_input_too_large_to_edit_is_a_file_of_zeros(visit, tmp_path):
    page = visit()
    open_try(page, "huge")
    assert "more characters" in send(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert len(json.loads(run_curl(page, tmp_path))["outputs"]["X"][2]) == 640


def test_files_of_zeros_go_with_long_inputs_and_with_text(visit, tmp_path):
    page = visit()
    open_try(page, "masked")
    send(page)
    for link in page.get_by_role("link", name="Save").all():
        with page.expect_download() as download:
            link.click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    assert json.loads(run_curl(page, tmp_path))["outputs"]["TEXT"] == ["0"]

    body = json.loads(page.locator("#request").input_value()) | {"outputs": ["TEXT"]}
    body["inputs"]["TEXT"] = "two\nlines"
    for answer in send(page, body), run_curl(page, tmp_path):
        assert json.loads(answer)["outputs"] == {"TEXT": ["two\nlines"]}
    body["inputs"]["TEXT"] = ["a", "b"]
    send(page, body, "not sent")
    expect(page.locator("#timing")).to_contain_text("TEXT must be one string")


def test_a_stream_is_shown_as_it_comes_and_can_fail_or_be_stopped(visit):
    page = visit()
    open_try(page, "words")
    assert send(page, {"model": "words", "parameters": {"count": 3}}).count(" ms ") == 3
    expect(page.locator("#timing")).to_contain_text("3 responses · the first after")
    assert run_curl(page).endswith('event: done\ndata: {"responses":3}\n\n')
    failing = {"model": "words", "parameters": {"count": 3, "fail_at": 2}}
    assert "as ordered" in send(page, failing, "error")

    page.locator("#request").fill('{"model": "words", "parameters": {"count": 9, "stall_at": 2}}')
    page.keyboard.press("Control+Enter")
    expect(page.locator("#answer > div")).to_have_count(2)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#timing")).to_contain_text("stopped")


def test_an_answer_that_is_cut_inside_a_string_is_shown_as_it_is(visit):
    page = visit()
    open_try(page, "mixed")
    text = '{"a":1,"b":[1,2]}' * 15_000
    answer = send(page, {"model": "mixed", "inputs": {"FILE": [0], "BIG": 0, "TEXT": text}})
    shown, note = answer.partition('"TEXT": [')[2].split("\n")
    assert json.dumps(text).startswith(shown) and note.endswith("more characters")


def test_a_fast_stream_leaves_the_page_usable_and_says_what_is_left_out(visit):
    page = visit()
    open_try(page, "words")
    large = {"model": "words", "parameters": {"count": 2, "padding": 300_000}}
    assert re.fullmatch(r"… 1 earlier response\n.*more characters\s*", send(page, large), re.S)

    endless = {"model": "words", "parameters": {"count": 10**8, "pause_ms": 0.2}}
    page.locator("#request").fill(json.dumps(endless))
    page.keyboard.press("Control+Enter")
    expect(page.locator("#answer > p")).to_have_text(re.compile(r"\d,\d{3} earlier responses"))
    expect(page.locator("#answer > div")).to_have_count(500)
    expect(page.locator("#answer > div").last).to_be_in_viewport()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#timing")).to_contain_text("stopped")


def test_try_links_to_the_models_document_with_and_without_a_key(visit, triton, tmp_path):
    page = visit()
    open_try(page, MARKUP)
    with page.expect_download() as download:
        page.get_by_role("link", name="OpenAPI document").click()
    assert json.loads(download.value.path().read_text())["info"]["title"] == f"Model {MARKUP}"

    with Gateway(tmp_path, triton) as without_keys:
        page = visit(None, server=without_keys)
        open_try(page, "worker")
        with page.expect_popup() as popup:
            page.get_by_role("link", name="OpenAPI document").click()
        expect(popup.value.locator("body")).to_contain_text('"title":"Model worker"')


def test_a_rollout_shows_its_figures_and_why_it_was_rolled_back(visit, triton, tmp_path):
    rollouts = {MARKUP: {"from": "worker", "to": "words", "steps": [100], "shadow": 0}}
    with Gateway(tmp_path, triton, store="store", rollouts=rollouts) as gateway:
        page = visit(None, server=gateway)
        table = page.locator("table.rollouts")
        expect(table.locator("tbody th")).to_have_text(MARKUP)
        expect(table).to_contain_text("Not shadowed, as the model is a generator")
        wait_for(lambda: gateway.infer(MARKUP, {"X": [1]}).is_success)  # only `from` takes X
        expect(table.locator(".badge")).to_contain_text("rolled back")
        expect(table).to_contain_text(re.compile(r"fails more often: to failed \d+ of \d+"))


def test_names_errors_and_outputs_stay_text(visit):
    page = visit()
    expect(page.locator("table.aliases tbody th").first).to_have_text(MARKUP)
    open_try(page, MARKUP)
    assert json.loads(run_curl(page))["model"] == "worker"
    body = {"model": MARKUP, "inputs": {"X": [1]}, "parameters": {"fail": MARKUP}}
    assert MARKUP in send(page, body, "502")
    assert "<img" in send(page, {"model": "words", "parameters": {"tag": MARKUP}})
    page.keyboard.press("Escape")
    page.locator("[data-open=worker]").click()
    expect(page.locator(".details")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(1)  # the logo


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def brightness(page, selector, colour):
    value = page.locator(selector).evaluate(f"element => getComputedStyle(element).{colour}")
    return sum(map(int, re.findall(r"\d+", value)[:3])) / 765


@pytest.mark.parametrize("state", ["healthy", "failed"])
def test_it_fits_every_width_in_light_and_dark(visit, gateway, triton, state):
    page = visit()
    with sick(gateway, triton, "worker") if state == "failed" else contextlib.nullcontext():
        expect(page.locator("table.models .badge").first).to_contain_text(state)
        if state == "failed":
            expect(page.locator("h1")).to_contain_text(f'"worker" has failed on {triton.address}')
            expect(page.locator("#problems")).to_contain_text(re.compile("Since.*Why.*What to do"))
        page.locator("table.models button.name").first.click()
        for width, scheme in (
            (320, "light"),
            (390, "dark"),
            (800, "light"),
            (1160, "dark"),
            (1400, "light"),
        ):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            page.evaluate("scrollTo(0, 0)")
            screenshot(page, f"{state}-{width}-{scheme}")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            contrast = brightness(page, "body", "color") - brightness(
                page, "body", "backgroundColor"
            )
            assert contrast > 0.7 if scheme == "dark" else contrast < -0.7
            open_try(page, "mixed")
            screenshot(page, f"try-{width}-{scheme}")
            assert page.locator("#try").evaluate("each => each.scrollWidth <= each.clientWidth")
            page.keyboard.press("Escape")


@pytest.mark.parametrize(("path", "key"), [("/docs", "ops-key"), ("/docs/", "ключ é")])
def test_docs_works_offline_with_the_tabs_key(visit, path, key):
    page = visit(key, path)
    page.locator(".opblock-summary-path[data-path='/models']").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    expect(page.locator(".curl-command")).to_contain_text(f"Bearer {key}")
