import codecs

import pytest

from gateway.errors import InvalidRequest
from gateway.frontends.openai import document
from gateway.tensors import json_body
from gateway.tensors.array_text import decode_value

ROWS = "1,\r\n" * 1000


def refusal(body):
    with pytest.raises(InvalidRequest) as refused:
        decode_value(json_body.parse(body, 10_000)["X"], "INT32", "X")
    return refused.value.message


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"é": {"X": 1}', "a closing } or ] is missing at line 1, column 15, near"),
        ('{"a": [\n{"b": 1]}', "a closing } is missing at line 2, column 8,"),
        ('{"a": [1}', "a closing ] is missing at line 1, column 9,"),
        ('"a": 1}', "an opening { is missing at line 1, column 4,"),
        ('{"a": 1 "b": 2}', "Expecting ',' delimiter at line 1, column 9,"),
        ('{"a": "b', "Unterminated string starting at line 1, column 7,"),
        (f'{{"X": [{ROWS}1], "Y": [{ROWS}1], "é": {{}}', "missing at line 2001, column 12,"),
        (f'{{"a" 1, "X": [{ROWS}1]}}', "at line 1, column 6,"),
        (f'{{\n"X": [{ROWS}1 2]}}', "Expecting ',' delimiter at line 1002, column 3,"),
        ("", "(it is empty)"),
    ],
    ids=range(10),
)
def test_a_mistake_is_named_with_its_line_and_column(start, text, said):
    assert said in refusal(start + text.encode())


FLAT, NESTED = "1,\n" * 400_000, "[1,2],\n" * 200_000  # each is several pieces


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'{{"X": [{FLAT}1 2,{FLAT}1]}}', "Expecting ',' delimiter at line 400001, column 3,"),
        (f'{{"X": [{NESTED}[1,,2],{NESTED}[1,2]]}}', "at line 200001, column 4,"),
        (f'{{"X": [{NESTED}[1,2,{NESTED}[1,2]]}}', "] is missing at line 200001, column 6,"),
        (f'{{"X": [{NESTED}1,2],{NESTED}[1,2]]}}', "too early at line 200001, column 5,"),
        (f'{{"X": [{NESTED}[1,2]}}', "a closing ] is missing at line 200001, column 6,"),
        (f'{{"X": [{FLAT}1}}', "a closing ] is missing at line 400001, column 2,"),
        (f'{{"X": [{FLAT}1, "Y": 1}}', "a closing ] is missing at line 400001, column 4,"),
        (f'{{"X": [{FLAT}1', "a closing ] is missing at line 400001, column 2,"),
        (f'{{"X": [{FLAT}1]', "is missing at line 400001, column 3,"),
        (f'{{"X": [{FLAT}1] "Y": 1}}', "Expecting ',' delimiter at line 400001, column 4,"),
        (f'{{"X": [{FLAT}1],}}', "at line 400001, column "),
        (f'{{"X": [{NESTED}[1,[2]]]}}', "the list is ragged"),
    ],
    ids=range(12),
)
def test_so_it_is_in_an_array_that_is_too_long_to_parse_whole(text, said):
    assert said in refusal(text.encode())


def test_so_it_is_after_long_texts_that_were_lifted_out():
    text = "é" * document.LARGE_BODY_BYTES
    body = f'{{"input": ["{text}", "{text}" "b"], "user": "{text}"}}'
    with pytest.raises(InvalidRequest) as refused:
        document.parse(body.encode(), 10_000)
    column = body.index('"b"') + 1
    assert f'at line 1, column {column}, near "{text[:18]}' in refused.value.message
