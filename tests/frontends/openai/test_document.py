"""Lifting long texts out of a large body changes neither what is read nor what is refused."""

import json
import random

import pytest

from gateway.errors import GatewayError, TooLarge
from gateway.frontends.openai import document
from gateway.tensors import json_body
from gateway.text.long_text import LongText
from tests.support.damage import ROUNDS, damage

CHARACTERS = ['"', "\\", "u", "\n", "é", "語", "🐈", ":", "d83d", "a" * 255]


@pytest.fixture(autouse=True)
def every_body_is_large(monkeypatch):
    monkeypatch.setattr(document, "LARGE_BODY_BYTES", 0)


def plain(value):
    if type(value) is LongText:
        assert len(value) == len(str(value))
        return str(value)
    if type(value) is json_body.ArrayText:
        return "numbers, not yet read"
    if type(value) is dict:
        return {key: plain(each) for key, each in value.items()}
    return [*map(plain, value)] if type(value) is list else value


def outcome(parse, body):
    try:
        return repr(plain(parse(body, 10_000)))
    except GatewayError as error:
        return error.status


@pytest.mark.parametrize("escaped", [False, True])
def test_the_same_document_or_the_same_refusal(escaped):
    rng = random.Random(0)

    def text(most):
        return "".join(rng.choices(rng.sample(CHARACTERS, 3), k=rng.randrange(most)))

    for _ in range(ROUNDS // 50):
        given = {"input": [text(9), text(20_000), {"text": text(900)}], text(900): text(900)}
        body = json.dumps(given, ensure_ascii=escaped).encode()
        assert plain(document.parse(body, 10_000)) == given
        damaged = damage(body, rng)
        assert outcome(document.parse, damaged) == outcome(json_body.parse, damaged)


@pytest.mark.parametrize("end", [b'\\ud83d"}', b'\xff"}', b'\n"}', b'\\x"}', b"\\", b""])
def test_an_invalid_text_is_left_to_the_parser(end):
    body = b'{"input": "' + b"a" * 5000 + end
    assert outcome(document.parse, body) == outcome(json_body.parse, body)


def test_only_text_for_the_model_stays_utf_8():
    body = json.dumps({"input": ["a" * 2000, "a"], "stop": ["a" * 2000]}).encode()
    found = document.parse(b"\xef\xbb\xbf" + body, 100)
    assert [*map(type, found["input"] + found["stop"])] == [LongText, str, str]


def test_too_many_strings_are_refused_unparsed_and_quotes_in_a_text_are_not_strings(monkeypatch):
    assert document.parse(json.dumps(['"' * 900]).encode(), 100) == ['"' * 900]
    monkeypatch.delattr(json_body, "parse")
    with pytest.raises(TooLarge, match="max_json_values"):
        document.parse(json.dumps([{"type": "text", "text": "a"}] * 26).encode(), 100)
