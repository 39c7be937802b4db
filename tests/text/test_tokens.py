"""The rows that the gateway puts together are those that the library would make."""

import itertools
import json

import pytest
import tokenizers

from gateway.text.long_text import LongText, head, prefixed, tail
from gateway.text.tokenizer import Tokenizer
from gateway.text.tokens import join
from tests.text.samples import write_tokenizer

ENDS = {"cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
A, B = ({"Sequence": {"id": name, "type_id": type_id}} for name, type_id in (("A", 1), ("B", 2)))
TWO = {"SpecialToken": {"id": "two", "type_id": 0}}
TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [A, TWO],
    "pair": [A, TWO, B],
    "special_tokens": {"two": {"id": "two", "ids": [3, 2], "tokens": ["[SEP]", "[CLS]"]}},
}
PROCESSORS = {
    "none": None,
    "bert": {"type": "BertProcessing", **ENDS},
    "roberta": {**BYTE_LEVEL, "type": "RobertaProcessing", **ENDS},
    "gpt2": BYTE_LEVEL,
    "template": TEMPLATE,
    "sequence": {"type": "Sequence", "processors": [BYTE_LEVEL, TEMPLATE]},
}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_special_tokens_type_ids_and_cuts(tmp_path, processor):
    write_tokenizer(tmp_path)
    file = tmp_path / "tokenizer.json"
    described = json.loads(file.read_text()) | {"post_processor": PROCESSORS[processor]}
    file.write_text(json.dumps(described))
    ours, library = Tokenizer(tmp_path, {}, False), tokenizers.Tokenizer.from_file(file).compile()
    firsts, seconds = ([" ".join(all[:n]) for n in range(9)] for all in ("abcdefgh", "hgfedcba"))
    inputs = [*zip(firsts), *itertools.product(firsts, seconds)]
    for texts, cut_to, side in itertools.product(inputs, [None, 6, 7, 10], ["left", "right"]):
        layout = ours.pair if texts[1:] else ours.single
        row = layout.fill(*map(ours.encode, texts), cut_to=cut_to, side=side)
        cut = cut_to and tokenizers.Truncation(cut_to, direction=side)
        expected = library.encode(texts if texts[1:] else texts[0], padding=None, truncation=cut)
        found = *(each.tolist() for each in join([row])), row.count
        assert found == (expected.ids, expected.type_ids, len(expected)), (texts, cut_to, side)


def test_a_long_text_is_cut_and_joined_as_a_str_is():
    text = "a🐈é🐈🐈語b"
    long = LongText(text.encode(), len(text))
    for count in range(1, 9):
        assert (head(long, count), tail(long, count)) == (text[:count], text[-count:])
    assert tail(long, 0) == tail(text, 0) == ""
    joined = prefixed("é", long)
    assert (str(joined), len(joined)) == (f"é{text}", len(text) + 1)
