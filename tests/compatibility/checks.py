"""Holds a reply, or a scrape, against its entry in the record."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.record import assert_holds, read
from tests.support.client import events


def cases(entries):
    return [
        pytest.param(route, case, id=", ".join(filter(None, [route, case.get("about")])))
        for case in entries
        for route in (case["route"] if isinstance(case["route"], list) else [case["route"]])
    ]


def check_route(triton, gateway, route, case, key):
    send = {"headers": {}, **case.get("send", {})}
    keyless = gateway.http.request(*route.split(), **send)
    assert keyless.status_code == (200 if case.get("open") else 401)

    with gateway.http.stream(*route.split(), **send | {"headers": send["headers"] | key}) as reply:
        if "line" in case:
            assert case["line"] in reply.iter_lines()
            return
        reply.read()
    assert reply.status_code == case.get("status", 200), reply.text
    assert_holds(dict(reply.headers), {"x-request-id": "<text>", **case.get("headers", {})})
    if "events" in case:
        found = [{"event": name, "data": data} for name, data in events(reply.iter_lines())]
        assert_holds(found, case["events"])
    if "body" in case:
        length = int(reply.headers.get("inference-header-content-length", len(reply.content)))
        text = reply.content[:length].decode().replace(triton.address, "REPLICA")
        assert_holds(json.loads(text), case["body"])


def check_metric(scrape, released, name):
    # By the name in the scrape, since the parser would add a `_total` that is missing.
    names = re.findall(r"^# TYPE (\S+)", scrape, re.MULTILINE)
    samples = list(text_string_to_metric_families(scrape))[names.index(name)].samples
    kind, labels = released["metrics"][name]
    assert f"# TYPE {name} {kind}" in scrape.splitlines()
    assert {tuple(sorted(each.labels.keys() - {"le"})) for each in samples} == {tuple(labels)}
    values = released["label_values"].get(name, {})
    if name.endswith("_seconds"):
        values = {**values, "le": read("telemetry")["buckets"]}
    for label, expected in values.items():
        assert set(expected) <= {sample.labels.get(label) for sample in samples}
