import codecs

import pytest

from gateway.errors import InvalidRequest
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
