import random

import pytest

from gateway.text.reasoning import Reasoning
from gateway.text.tool_calls import FORMATS, CallReader

F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", '{"x":1}'), ("g", "{}")

CASES = [
    ("hermes", f"Wait. \n<tool_call>\n{F}\n</tool_call>\n", "Wait.", [CALL_F]),
    ("hermes", f"<tool_call>{F}</tool_call>\n<tool_call>{G}", "", [CALL_F, CALL_G]),
    ("hermes", f"a <tool_call>{F}</tool_call> b", "a  b", [CALL_F]),
    ("hermes", f"A <tool_call> is: <tool_call>{F}", "A <tool_call> is:", [CALL_F]),
    (
        "hermes",
        '<tool_call>{"name": "f", "arguments": {"x": "</tool_call>", "y": [1.10, 1e400]}}',
        "",
        [("f", '{"x":"</tool_call>","y":[1.10,1e400]}')],
    ),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}', "", [CALL_F]),
    ("llama3", f" {F};\n{G}", "", [CALL_F, CALL_G]),
    ("llama3", f"Wait.<|python_tag|>{F}", "Wait.", [CALL_F]),
    ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
    ("mistral", f"[{F}]", "", [CALL_F]),
    ("mistral", '[\n  {"name": "g", "arguments": null}]', "", [CALL_G]),
    ("mistral", 'Ok[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g{}', "Ok", [CALL_F, CALL_G]),
    ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}', "", [CALL_F]),
    ("mistral", 'f{"x": 1}g{}', "", [CALL_F, CALL_G]),
]
ONLY_TEXT = [
    ("hermes", " a <tool_ b \n"),
    ("hermes", F),
    ("hermes", '<tool_call>{"name": "f", "args": {"x": 1}}</tool_call>'),
    ("hermes", f'<tool_call>{F}, "y": 2}}}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "absent", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"x": "\\ud800"}}</tool_call>'),
    ("hermes", "<tool_call>" + "[" * 2000),
    ("llama3", '{"name": "f", "age": 3}'),
    ("llama3", f"Write {F} to call it."),
    ("mistral", "[1] for a note"),
    ("mistral", "f"),
]


@pytest.mark.parametrize(
    ("form", "answer", "text", "calls"), CASES + [(*case, case[1], []) for case in ONLY_TEXT]
)
def test_the_result_is_the_same_wherever_the_chunks_end(form, answer, text, calls):
    rng = random.Random(answer)
    for longest in (1, 2, 5, 20, 10**6):
        reader, shown, at = CallReader(FORMATS[form], ["f", "g"]), "", 0
        while at < len(answer):
            shown += reader.add(answer[at : (at := at + rng.randint(1, longest))])
        rest, found = reader.end()
        assert (shown + rest, found) == (text, calls)


@pytest.mark.parametrize("form", FORMATS)
def test_plain_text_is_not_held_back(form):
    reader = CallReader(FORMATS[form], ["f"])
    assert [reader.add(chunk) for chunk in ("for", " tea", " {")] == ["for", " tea", " {"]
    assert reader.size == 0


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize(
    ("prompt", "thought", "rest"),
    [
        ("", "\n<think>a</think>", " b</think>"),
        ("<think>\n", "a</think>", "b"),
        ("", "[THINK]a", ""),
        ("<think></think>", "", "<thin"),
    ],
)
def test_reasoning_is_told_from_the_rest(prompt, thought, rest, size):
    reasoning, answer = Reasoning(prompt), thought + rest
    parts = [reasoning.split(answer[at : at + size], False) for at in range(0, len(answer), size)]
    parts.append(reasoning.split("", True))
    assert ["".join(each) for each in zip(*parts, strict=True)] == [thought, rest]
