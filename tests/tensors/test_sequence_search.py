import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest

from gateway.tensors import sequence_search
from gateway.tensors.sequence_search import SequenceSearch

IDS = [7, 77, "7", "é"]


def possible(*chunks):
    search = SequenceSearch(list(chunks))
    assert all(map(search.could_be, IDS))
    while not search.done:
        search.advance()
    return list(filter(search.could_be, IDS))


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ('{"inputs": {"X": [7]}}', []),
        ('{"text": "a quote: \\" \\u00e9\\n"}', []),
        ('{"parameters": {"sequence_id": 7}}', [7]),
        ('\ufeff{"sequence_id"\r\n : 77 }', [77]),
        ('{"sequence_id":"7","inputs":{"A":{"sequence_id":"é"}}}', ["7", "é"]),
        ('{"sequence_id": "\\u00e9"}', IDS),
        ('{"sequence_id":' + " " * 300 + "7}", [7]),
        ("[" + '{"sequence_id": 1},' * 20 + "1]", IDS),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_it_rules_out_what_it_can(text, ids):
    assert possible(text.encode()) == ids


@pytest.mark.parametrize("digits", ["04x", "04X"])
@pytest.mark.parametrize("letter", sorted(set("sequence_id")))
def test_any_letter_of_the_key_may_be_escaped(letter, digits):
    key = "sequence_id".replace(letter, f"\\u{ord(letter):{digits}}")
    assert 7 in possible(f'{{"{key}": 7}}'.encode())


def test_protobuf_could_be_a_step_only_if_it_has_the_key():
    request = ModelInferRequest(model_name="m")
    assert possible(request.SerializeToString()) == []
    request.parameters["sequence_id"].int64_param = 7
    assert 7 in possible(request.SerializeToString())


def test_the_key_may_lie_across_slices_and_chunks(monkeypatch):
    monkeypatch.setattr(sequence_search, "SLICE_BYTES", 100)
    for before in range(400):
        for after in 0, 400:
            text = b"{" + b" " * before + b'"sequence_id": 77}' + b" " * after
            assert possible(text[:105], memoryview(text[105:])) == [77]
