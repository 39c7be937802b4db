"""Requests that wait together share a call, and keep all that is their own."""

import pytest

from tests.doctor.test_doctor import examine
from tests.merging.calls import SOURCES, calls_with, holding, outputs, settings_for
from tests.support.client import assert_error, open_request
from tests.support.servers import Gateway, wait_for

MODELS = ["looping", "batching"]
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-0"


@pytest.mark.parametrize("model", MODELS)
def test_each_caller_gets_its_own_rows_and_counts_by_itself(gateway, triton, model):
    def counts():
        names = "requests_total", "merged_call_requests_sum", "merged_call_requests_count"
        return [gateway.metric(name, model=model) for name in names]

    before = counts()
    with holding(gateway, triton, model) as held:
        one, two, three = held.send(11), held.send([12, 13], id="mine"), held.send([14])
    assert outputs(one) == {"ID": [11], "ROWS": [4]}
    assert outputs(two)["ID"] == [[12], [13]] and two.result().json()["id"] == "mine"
    assert outputs(three)["ID"] == [[14]]
    timing = dict(each.split(";dur=") for each in one.result().headers["server-timing"].split(", "))
    assert float(timing["queue"]) > 0 and float(timing["triton"]) >= 2
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [5, 5, 3]


def test_a_call_never_exceeds_the_batch_size(gateway, triton):
    with holding(gateway, triton, "looping") as held:
        sent = [held.send([20 + n] * 6) for n in range(5)]
    assert [outputs(each)["ROWS"][0] for each in sent] == [[12]] * 4 + [[6]]


@pytest.mark.slow
def test_requests_that_differ_go_apart(gateway, triton):
    differences = [
        {"inputs": {"FP64": [1]}},
        {"inputs": {"FP64": [1, 2]}},
        {"outputs": ["ID", "ROWS"]},
        {"parameters": {"add": 1}},
        {"parameters": {"add": True}},
        {"version": 1},
        {"headers": {"X-Priority": "high"}},
        {"headers": {"X-Team": "a"}},
        {"headers": {"X-Team": "b"}},
    ]
    with holding(gateway, triton, "looping") as held:
        # The first of each goes at once. The others gather only for a second, so they go in pairs.
        for copies in (1, 2):
            for number, difference in enumerate(differences, 100):
                for _ in range(copies):
                    held.send(number, **difference)
        for number, sampled in [(31, "1"), (32, "1"), (33, "0"), (34, "0")]:
            held.send(number, headers={"traceparent": TRACE + sampled})
    for number in range(100, 100 + len(differences)):
        calls = calls_with(triton, "looping", number)
        assert {each for ids in calls for each in ids} == {number}
    assert any(len(ids) == 2 for n in range(100, 109) for ids in calls_with(triton, "looping", n))
    assert [calls_with(triton, "looping", n) for n in (31, 32, 33)] == [[[31]], [[32]], [[33, 34]]]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("bad", "status", "code"), [(-1, 400, "invalid_request"), (-2, 502, "model_error")]
)
def test_only_the_caller_at_fault_gets_the_error(triton, tmp_path, model, bad, status, code):
    with Gateway(tmp_path, triton, models=settings_for(SOURCES)) as gateway:
        with holding(gateway, triton, model) as held:
            sent = {number: held.send(number) for number in [41, 42, 43, bad, 44, 45, 46]}
        assert_error(sent.pop(bad).result(), status, code, f"cannot take [{bad}]")
        assert all(outputs(future)["ID"] == [number] for number, future in sent.items())

        # From now on, that input spoils no call.
        retries = gateway.metric("retries_total", reason="merged_call")
        with holding(gateway, triton, model) as held:
            sent = {number: held.send(number) for number in [51, bad, 52]}
        assert_error(sent.pop(bad).result(), status, code, f"cannot take [{bad}]")
        assert all(outputs(future)["ID"] == [number] for number, future in sent.items())
        assert gateway.metric("retries_total", reason="merged_call") == retries == 7


@pytest.mark.slow
def test_a_suspect_fills_tritons_batch_whatever_its_rows_or_the_last_error(triton, tmp_path):
    """Otherwise another caller's exception could fail it, and it would get that caller's error."""
    with Gateway(tmp_path, triton, models=settings_for(SOURCES)) as gateway:
        with holding(gateway, triton, "batching") as held:
            sent = [held.send(number) for number in (80, -2)]
        assert [each.result().status_code for each in sent] == [200, 502]
        assert gateway.infer("batching", {"ID": -1}).status_code == 400
        # The same connection makes this one a suspect.
        inputs = {"ID": [[81], [82], [83]], "BYTES": [["a"], ["bb"], [""]]}
        answer = gateway.infer("batching", inputs).json()["outputs"]
    assert answer == inputs | {"ROWS": [[16]] * 3}
    assert calls_with(triton, "batching", 81) == [[81, 82, 83] * 5 + [81]]


def test_a_deadline_or_a_hang_up_ends_nobody_elses_request(gateway, triton):
    with holding(gateway, triton, "looping") as held:
        held.send(60, parameters={"takes": "the other permit"})
        patient = held.send(61)
        with open_request(gateway.port, {"model": "looping", "inputs": {"ID": 62}}):
            held.wait_for(4)
        held.wait_for(3)
        hurried = gateway.infer("looping", {"ID": 63}, timeout_ms=300)
        assert hurried.status_code in (429, 504)
    assert outputs(patient)["ID"] == [61]
    assert calls_with(triton, "looping", 62) == []
    wait_for(lambda: gateway.metric("queued_bytes") == 0)


def test_a_reply_whose_rows_do_not_match_is_never_handed_out(triton, tmp_path):
    with Gateway(tmp_path, triton, models=settings_for(SOURCES)) as gateway:
        for _ in range(2):
            with holding(gateway, triton, "looping") as held:
                sent = [held.send([number]) for number in (71, -3, 72)]
            assert [outputs(each)["ID"] for each in sent] == [[[71]], [], [[72]]]
        assert calls_with(triton, "looping", 71) == [[71, -3, 72], [71], [71]]
        assert gateway.log().count("is no longer merged") == 1
        described = gateway.http.get("/models/looping").json()
        assert not described["merged"] and "could not be shared out" in described["why_not_merged"]


@pytest.mark.slow
def test_waiting_requests_are_limited(triton, tmp_path):
    settings = {"models": settings_for(SOURCES), "limits": {"max_queued_requests": 3}}
    with (
        Gateway(tmp_path, triton, **settings) as gateway,
        holding(gateway, triton, "looping") as held,
    ):
        for number in range(3):
            held.send(number)
        assert_error(gateway.infer("looping", {"ID": 4}), 429, "overloaded", "max_queued_requests")
        held.send(5, headers={"X-Priority": "high"})


@pytest.mark.slow
def test_a_python_model_is_merged_only_on_its_owners_word(gateway, triton, tmp_path):
    with holding(gateway, triton, "on_auto") as held:
        sent = [held.send(number) for number in range(4)]
    assert all(outputs(each)["ROWS"] == [1] for each in sent)
    assert gateway.http.get("/models/looping").json()["merged"] is True
    assert "Python model" in gateway.http.get("/models/on_auto").json()["why_not_merged"]

    settings = settings_for(SOURCES) | settings_for(["batching"], retry=False)
    _, rows = examine(tmp_path, triton, models=settings)
    assert rows["merge looping"] == "passed merged"
    assert "models.on_auto.merge: true" in rows["merge on_auto"]
    assert rows["merge batching"].startswith("note not merged: models.batching.retry is false")


@pytest.mark.parametrize(("values", "rows"), [(5000, 3), (100_000, 1)])
def test_the_first_reply_shows_whether_the_others_are_small_enough(gateway, triton, values, rows):
    with holding(gateway, triton, "looping") as held:
        first, *others = [held.send(n, {"UINT8": [1] * values}) for n in range(60, 64)]
    assert outputs(first)["ROWS"] == [1]
    assert [outputs(each)["ROWS"] for each in others] == [[rows]] * 3


def test_a_request_with_a_large_reply_is_not_held_for_others(gateway, triton):
    large = {"UINT8": [1] * 100_000}
    assert gateway.infer("batching", {"ID": 0, **large}).status_code == 200
    with holding(gateway, triton, "batching") as held:
        for number in range(3):
            held.send(number, large)
            assert gateway.metric("queued_requests", model="batching") == 0
