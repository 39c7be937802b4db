"""The page keeps people's work and place, in Chromium. `make check-page` runs this."""

import json
import os
import re
import signal

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect

from gateway.health.samples import FILES
from tests.frontends.status import check_page
from tests.frontends.status.check_page import (
    OPTIONAL,
    enter_key,
    names,
    open_try,
    run_curl,
    screenshot,
    send,
)
from tests.frontends.status.many import many_models
from tests.loading.rig import CONTROL
from tests.support import repository as models
from tests.support.repository import ModelSource, both
from tests.support.servers import FEW_THREADS, Gateway, Triton, wait_for

browser, visit = check_page.browser, check_page.visit
triton, gateway = check_page.triton, check_page.gateway
PHONE = {"viewport": {"width": 320, "height": 568}}


@pytest.fixture(scope="module")
def sources():
    required = both("X", "FP32", [-1]) + both("TEXT", "BYTES", [1])
    optional = both("N", "INT32", [1], OPTIONAL) + both("MASK", "INT32", [-1], OPTIONAL)
    return {
        **many_models(40),
        "worker": models.puppet(),
        "words": models.counter(),
        "single": ModelSource("echo", both("X", "FP32", [1])),
        "step": ModelSource("echo", required),
        "upload": ModelSource("echo", required + optional),
    }


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_late_click_on_stop_a_reset_and_a_reload_lose_nothing(visit):
    page = visit()
    open_try(page, "words")
    request = page.locator("#request")
    example, typed = (
        request.input_value(),
        '{"model": "words", "parameters": {"count": 9, "stall_at": 1}}',
    )
    request.fill(typed)
    button(page, "Send").click()
    expect(button(page, "Stop")).to_be_enabled()
    stop = button(page, "Stop").bounding_box()
    for _ in range(2):
        page.mouse.click(stop["x"] + stop["width"] / 2, stop["y"] + stop["height"] / 2)
        expect(page.locator("#timing")).to_contain_text("stopped")
    expect(request).to_have_value(typed)

    button(page, "Reset").dblclick()
    expect(request).to_have_value(example)
    request.fill("second")
    page.goto(page.url + "?again")
    open_try(page, "words")
    expect(request).to_have_value("second")
    for text in typed, "second":
        button(page, "Undo").click()
        expect(request).to_have_value(text)


def test_a_draft_outlives_a_refused_key_and_only_its_tenant_gets_it(visit):
    page = visit()
    open_try(page, "words")
    page.locator("#request").fill("private")
    for key, is_shown in ("small-key", False), ("ops-key", True):
        page.evaluate("sessionStorage.setItem('triton-gateway-key', 'revoked')")
        enter_key(page, key)
        open_try(page, "words")
        assert (page.locator("#request").input_value() == "private") == is_shown
    button(page, "Close").click()

    page.evaluate("() => { window.confirm = () => window.agrees }")
    button(page, "Forget key").click()
    assert "private" in page.evaluate("Object.values(sessionStorage)")
    page.evaluate("window.agrees = true")
    button(page, "Forget key").click()
    assert page.evaluate("sessionStorage.length") == 0


def test_logout_on_docs_forgets_the_one_key(visit, gateway):
    page = visit(path="/docs")
    page.locator("button.authorize").click()
    page.get_by_text("Logout").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.reload()
    enter_key(page, "small-key")
    page.wait_for_selector(".opblock")
    page.goto(gateway.url)
    expect(page.locator("#facts")).to_contain_text("tenant small")


def test_a_key_that_is_given_to_swagger_is_the_tabs_key(visit, triton, tmp_path):
    with Gateway(tmp_path, triton) as without_keys:
        page = visit(None, "/docs", without_keys)
        page.locator("button.authorize").click()
        page.locator(".auth-container input").fill("Bearer new-key")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Logout")).to_be_visible()
        assert page.evaluate("Object.values(sessionStorage)") == ["new-key"]


def try_infer_on_docs(page, content_type="application/json"):
    page.locator(".opblock-summary-path[data-path='/infer']").click()
    button(page, "Try it out").click()
    page.get_by_label("Request content type").select_option(content_type)


def test_docs_keeps_what_is_typed_until_the_key_is_forgotten(visit):
    page = visit(path="/docs")
    try_infer_on_docs(page)
    body, query = page.locator(".body-param__text"), page.get_by_placeholder("model", exact=True)
    example, typed = body.input_value(), '{"inputs": {"X": [42.5]}}'
    body.fill(typed)
    query.fill("worker")

    def cancel():
        button(page, "Cancel").click()
        button(page, "Try it out").click()

    def switch_types():
        for each in "application/octet-stream", "application/json":
            page.get_by_label("Request content type").select_option(each)

    def decline_reset():
        page.evaluate("() => { window.confirm = () => false }")
        button(page, "Reset").click()

    def is_answered():
        with page.expect_response("**/infer*") as sent:
            button(page, "Execute").click()
        return sent.value.ok

    for step in cancel, switch_types, page.reload, decline_reset:
        step()
        expect(body).to_have_value(typed)
        expect(query).to_have_value("worker")
    wait_for(is_answered, 30)  # Swagger UI takes in a parameter after a pause
    expect(page.locator(".live-responses-table")).to_contain_text("42.5")

    page.locator(".opblock-section-request-body .examples-select select").select_option("audio")
    expect(body).to_have_value(re.compile("audio_segments"))
    page.reload()
    expect(body).to_have_value(typed)

    page.evaluate("() => { window.confirm = () => true }")
    page.locator("button.authorize").click()
    page.get_by_text("Logout").click()
    enter_key(page, "ops-key")
    button(page, "Try it out").click()
    expect(body).to_have_value(example)
    assert page.evaluate("Object.values(sessionStorage)") == ["ops-key"]


def test_the_form_on_docs_has_a_field_for_each_input_of_the_named_model(visit, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.5, 2.5]))
    (tmp_path / "note.txt").write_text("filed")
    page = visit(path="/docs")
    try_infer_on_docs(page, "multipart/form-data")
    page.get_by_placeholder("model", exact=True).fill("upload")
    page.locator("[data-property-name=X] input").set_input_files(tmp_path / "x.npy")
    page.locator("[data-property-name=TEXT] input").set_input_files(tmp_path / "note.txt")
    expect(page.locator("[data-property-name]")).to_have_count(4)
    with page.expect_response("**/infer*") as sent:
        button(page, "Execute").click()
    screenshot(page, "docs-form")
    assert sent.value.json().get("outputs") == {"X": [1.5, 2.5], "TEXT": ["filed"]}


def test_the_form_on_docs_sends_what_it_shows_after_a_reset_or_a_switch(visit):
    page = visit(path="/docs")
    try_infer_on_docs(page, "multipart/form-data")
    model, parts = (
        page.get_by_placeholder("model", exact=True),
        page.locator("[data-property-name]"),
    )
    x, n = (page.locator(f"[data-property-name={name}] input") for name in "XN")
    model.fill("single")
    x.fill("5")
    page.locator(".try-out__btn.reset").wait_for()
    model.fill("upload")  # its X takes a file
    n.fill("7")
    expect(x).to_have_value("5")

    page.evaluate("() => { window.confirm = () => true }")
    button(page, "Reset").click()
    expect(n).to_have_value("")
    expect(x).to_have_attribute("type", "file")
    expect(parts).to_have_count(4)

    n.fill("8")
    page.locator(".try-out__btn.reset").wait_for()
    page.get_by_label("Request content type").select_option("application/json")
    expect(page.locator(".body-param__text")).to_have_value(re.compile('"inputs"'))
    page.get_by_label("Request content type").select_option("multipart/form-data")
    expect(n).to_have_value("8")


def test_the_form_on_docs_loads_no_model_while_its_name_is_typed(visit, tmp_path):
    shops = dict.fromkeys(["shop-1", "shop-12"], models.puppet())
    with (
        Triton(tmp_path / "triton", shops, *CONTROL) as triton,
        Gateway(tmp_path, triton, loading={"on_demand": True}) as gateway,
    ):
        page = visit(None, path="/docs", server=gateway)
        try_infer_on_docs(page, "multipart/form-data")
        field = page.get_by_placeholder("model", exact=True)
        for name in shops:
            with page.expect_response("**/models"):
                field.fill(name)
        field.blur()
        expect(page.locator("[data-property-name=X]")).to_be_visible()
        listed = gateway.http.get("/models").json()["models"]
        assert [each["name"] for each in listed if each["loaded"]] == ["shop-12"]


def test_the_filter_is_forgotten_with_the_key(visit):
    page = visit()
    page.locator("#filter").fill("model_0")
    page.reload()
    page.locator("#forget-key").click()
    expect(page.locator("#filter")).to_have_value("")
    page.reload()
    enter_key(page, "small-key")
    expect(page.locator("#facts")).to_contain_text("tenant small")
    expect(page.locator("#filter")).to_have_value("")


def test_the_filter_outlives_a_refused_key_and_only_its_tenant_gets_it(visit):
    page = visit()
    page.locator("#filter").fill("model_0")
    for tenant, kept in ("ops", "model_0"), ("small", ""):
        page.evaluate("sessionStorage.setItem('triton-gateway-key', 'revoked')")
        enter_key(page, f"{tenant}-key")
        expect(page.locator("#facts")).to_contain_text(f"tenant {tenant}")
        expect(page.locator("#filter")).to_have_value(kept)


def test_a_reload_and_back_keep_the_filter_the_open_rows_and_the_scroll_position(visit):
    page = visit()
    page.locator("#filter").fill("model_0")
    row = page.locator("[data-open=model_025]")
    row.click()
    top = row.bounding_box()["y"]
    assert page.evaluate("scrollY") > 500

    def to_docs_and_back():
        page.goto(page.url + "docs")
        page.go_back()

    for leave_and_return in page.reload, to_docs_and_back:
        leave_and_return()
        expect(row).to_have_attribute("aria-expanded", "true")
        expect(page.locator("#filter")).to_have_value("model_0")
        assert row.bounding_box()["y"] == pytest.approx(top, abs=2)


def test_a_link_to_a_section_scrolls_to_it(visit):
    expect(visit(path="/#events").locator("#events-title")).to_be_in_viewport()


def test_back_closes_try_and_a_reload_keeps_it(visit):
    page = visit()
    open_try(page, "worker")
    page.locator("#request").fill("typed")
    page.reload()
    expect(page.locator("#request")).to_have_value("typed")
    page.go_back()
    expect(page.locator("#try")).to_be_hidden()
    expect(button(page, "Try worker")).to_be_in_viewport()
    page.go_forward()
    expect(page.locator("#request")).to_be_visible()

    page.locator("#try-close").evaluate("close => { close.click(); close.click() }")
    expect(page.locator("#try")).to_be_hidden()
    expect(page.locator("#filter")).to_be_visible()
    page.go_back()
    assert page.url == "about:blank"


def test_the_filter_finds_a_hang_on_one_replica_whose_length_grows(visit, triton, tmp_path):
    flags = FEW_THREADS, "--disable-auto-complete-config"
    with (
        Triton(tmp_path / "other", {"worker": models.puppet()}, *flags) as other,
        Gateway(tmp_path, triton, other, models={"worker": {"hung_after_ms": 1000}}) as gateway,
    ):
        page = visit(None, server=gateway)
        other.control("worker").set("hang")
        try:
            expect(page.locator("h1")).to_contain_text('"worker" is hung')
            for text in "hung", "HUN", "degr", "wor hung":
                page.locator("#filter").fill(text)
                assert names(page) == ["worker"]
            expect(page.locator("#problems")).to_contain_text(re.compile(r"for ([5-9]|\d\d) s"))
        finally:
            other.control("worker").clear("hang")


def test_on_a_phone_the_keys_button_and_the_best_match_are_on_screen(visit):
    for path in "/docs", "/":
        page = visit(None, path, **PHONE)
        expect(button(page, "Use key")).to_be_in_viewport(ratio=1)
    enter_key(page, "ops-key")
    for text, best in ("step", "step"), ("model", "model_000"), ("d", "model_000"):
        page.locator("table.models tbody").last.scroll_into_view_if_needed()
        page.locator("#filter").fill(text)
        assert names(page)[0] == best
        row, box = (page.locator(s).first.bounding_box() for s in (".models tbody", "#filter"))
        assert box["y"] + box["height"] <= row["y"] < 200
        page.locator("#filter").fill("")


def test_errors_are_sentences_and_a_missing_brace_has_its_place(visit):
    page = visit()
    open_try(page, "words")
    page.locator("#request").fill('{\n  "model": "words",\n  "inputs": {}')
    said = send(page, outcome="400")
    assert said.startswith("The body is not valid JSON: a closing } or ] is missing at line 3, col")
    assert re.search(r"invalid_request · request \w+", said)
    said = send(page, {"model": "words", "parameters": {"count": 3, "fail_at": 2}}, "error")
    assert "as ordered" in said and '"error"' not in said


def test_a_file_that_has_changed_on_disk_is_named(visit, tmp_path):
    (file := tmp_path / "note.txt").write_text("one")
    page = visit()
    open_try(page, "step")
    page.get_by_label("A file for TEXT").set_input_files(file)
    send(page)
    file.write_text("two")
    os.utime(file, (0, file.stat().st_mtime + 10))
    send(page, outcome="not sent")
    expect(page.locator("#timing")).to_contain_text("note.txt has changed")
    page.get_by_label("A file for TEXT").set_input_files(file)
    assert "two" in send(page)


def test_a_stream_whose_connection_breaks_is_cut_off(visit, triton, tmp_path):
    with Gateway(tmp_path, triton) as gateway:
        page = visit(None, server=gateway)
        open_try(page, "words")
        stalling = {"model": "words", "parameters": {"count": 9, "stall_at": 2}}
        page.locator("#request").fill(json.dumps(stalling))
        button(page, "Send").click()
        expect(page.locator("#answer > div")).to_have_count(2)
        for worker in gateway.workers():
            worker.kill()
        expect(page.locator("#timing")).to_contain_text(re.compile("cut off.*2 responses"))


def test_a_numeric_input_takes_a_file_that_says_what_it_replaces_and_can_go_alone(visit, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1.5, 2.5]))
    (tmp_path / "note.txt").write_text("filed")
    page = visit()
    open_try(page, "step")
    note = page.get_by_text("sent in place of any X")
    expect(note).to_be_hidden()
    page.get_by_label("A .npy file for X").set_input_files(tmp_path / "x.npy")
    page.get_by_label("A file for TEXT").set_input_files(tmp_path / "note.txt")
    expect(note).to_be_visible()
    body = {"model": "step", "inputs": {"X": [7], "TEXT": "typed"}}
    for answer in send(page, body), run_curl(page, tmp_path):
        assert json.loads(answer)["outputs"] == {"X": [1.5, 2.5], "TEXT": ["filed"]}
    button(page, "Remove the file of X").click()
    expect(note).to_be_hidden()
    for answer in send(page), run_curl(page, tmp_path):
        assert json.loads(answer)["outputs"] == {"X": [7], "TEXT": ["filed"]}


def test_a_browser_that_would_round_a_number_sends_nothing(visit, tmp_path):
    (tmp_path / "note.txt").write_text("filed")
    page = visit()
    open_try(page, "step")
    page.evaluate("delete JSON.rawJSON")
    page.get_by_label("A file for TEXT").set_input_files(tmp_path / "note.txt")
    send(page, {"model": "step", "inputs": {"X": [2**53 + 1]}}, "not sent")
    send(page, {"model": "step", "inputs": {"X": [1]}})


def test_copy_keeps_no_break_spaces_and_the_page_says_to_set_the_key(visit):
    page = visit(permissions=["clipboard-read"])
    open_try(page, "step")
    page.locator("#request").fill('{"inputs": {"TEXT": "10\u00a0km"}}')
    button(page, "Copy").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "10\u00a0km" in copied and copied == page.locator("#curl").text_content()
    send(page, {"model": "step", "inputs": {"X": [1], "TEXT": "20\u00a0km"}})
    page.locator("#answer").select_text()
    page.keyboard.press("Control+C")
    assert "20\u00a0km" in page.evaluate("navigator.clipboard.readText()")
    expect(page.get_by_text("export KEY=")).to_be_visible()
    page.get_by_label("Include my key").check()
    expect(page.get_by_text("export KEY=")).to_be_hidden()


def test_a_failed_load_and_a_reload_explain_themselves_and_numbers_sort_by_value(visit, tmp_path):
    shops = dict.fromkeys(["shop-10", "shop-2"], models.puppet())
    with Triton(tmp_path / "triton", shops, *CONTROL) as triton:
        settings = {"loading": {"on_demand": True}, "models": {"shop-2": {"timeout_ms": 5000}}}
        with Gateway(tmp_path, triton, **settings) as gateway:
            page = visit(None, server=gateway)
            expect(page.locator("button.name > span")).to_have_text(["shop-2", "shop-10"])

            (triton.repository / "shop-10/1/model.py").write_text("import no_such_module")
            gateway.infer("shop-10", {"X": [1]})
            expect(page.locator(".models [data-key=shop-10]")).to_contain_text("no_such_module")

            config = yaml.safe_load((file := tmp_path / "gateway.yaml").read_text())
            config |= {"aliases": {"shop": "shop-2"}, "models": {"shop-2": {"timeout_ms": 6000}}}
            file.write_text(yaml.safe_dump(config))
            gateway.process.send_signal(signal.SIGHUP)
            for change in "adds aliases.shop", "changes models.shop-2.timeout_ms":
                expect(page.locator("#events")).to_contain_text(change)


def test_the_demos_requests_show_something_and_docs_uploads_a_file(visit, tmp_path):
    with Gateway(tmp_path, arguments=["demo"], env={"HF_HUB_OFFLINE": "1"}) as demo:
        wait_for(
            lambda: {m["health"] for m in demo.http.get("/models").json()["models"]} == {"healthy"}
        )
        page = visit(None, server=demo)
        colours = [(name, "#5aa0e6") for name in ("image_colours", "image_summary")]
        others = ("spell", "Charlie"), ("audio_segments", "-0.4"), ("shout", "HELLO")
        for name, shown in *colours, ("image_decode", "[250, 200, 60]"), *others:
            open_try(page, name)
            assert shown in send(page)
            button(page, "Close").click()

        page.get_by_role("link", name="API", exact=True).click()
        try_infer_on_docs(page, "multipart/form-data")
        page.get_by_placeholder("model", exact=True).fill("image_summary")
        picture = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": FILES["jpeg"]}
        page.locator("input[type=file]").set_input_files(picture)
        button(page, "Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("MEAN_RGB")
