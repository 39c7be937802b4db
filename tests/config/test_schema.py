import json
import re

import jsonschema
import pytest
import yaml

from gateway.config.settings import Settings
from tests.config.schema import DOCS, PATH, build

VALIDATOR = jsonschema.Draft202012Validator(json.loads(build()))


def test_the_published_schema_is_current():
    VALIDATOR.check_schema(VALIDATOR.schema)
    assert PATH.read_text() == build(), "run `python -m tests.config.schema`"


def test_it_accepts_the_released_file_and_every_example_in_the_docs():
    texts = [(DOCS.parent / "tests/compatibility/released/gateway.yaml").read_text()]
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        texts += re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.M | re.S)
    examples = [tree for tree in map(yaml.safe_load, texts) if tree.keys() & Settings.model_fields]
    examples = [each for each in examples if not isinstance(each.get("triton"), dict)]  # Helm's
    assert len(examples) >= 8
    for tree in examples:
        VALIDATOR.validate(tree)


@pytest.mark.parametrize(
    "text",
    [
        "{timeout_ms: 6e+04, max_queue_ms: '900', port: 8.08e+03}",
        "limits: {max_body_bytes: 2e+06, max_queued_bytes: 128Mi, max_collected_bytes: 64 MB}",
        "models: {a: {probe: {tolerance: 1e-3}}}",
        "aliases: {a: [{model: b, weight: 90%}]}",
    ],
)
def test_it_accepts_numbers_as_the_gateway_does(text):
    VALIDATOR.validate(tree := yaml.safe_load(text))
    Settings.model_validate(tree)


@pytest.mark.parametrize(
    "text",
    [
        "prot: 8080",
        "port: 70000",
        "workers: 0",
        "models: {a: {timeout: 5}}",
        "tenants: {a: {max_priority: urgent}}",
        "tenants: {a: {share: many}}",
        "limits: {max_parts: -1}",
        "limits: {max_body_bytes: 64MiB extra}",
        "limits: {max_body_bytes: '1,000'}",
        "timeout_ms: 30s",
    ],
)
def test_it_marks_mistakes(text):
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
