"""Damaged files of an encoder are applied or refused. A damaged tool call is a call or text."""

import json
import random

import numpy as np
import pytest

from gateway.config.text import TextOfModel
from gateway.text import assets
from gateway.text.reasoning import Reasoning
from gateway.text.tool_calls import FORMATS, CallReader, forced_format
from tests.support.damage import ROUNDS, SPLINTERS, damage, in_chunks, refusals, rewrite, splice
from tests.text.samples import write_modules, write_tokenizer
from tests.text.test_tool_calls import CASES

ONES = np.ones(4, np.float32)
MODULES = [
    ("Pooling", {"word_embedding_dimension": 4, "pooling_mode": ["mean"], "include_prompt": False}),
    (
        "Dense",
        {"in_features": 4, "out_features": 4, "bias": True, "activation_function": "torch.nn.Tanh"},
        {"linear.weight": np.eye(4, dtype=np.float16), "linear.bias": ONES},
    ),
    ("LayerNorm", {"dimension": 4}, {"norm.weight": ONES, "norm.bias": ONES}),
]
FILES = {
    "config": {"max_position_embeddings": 20, "model_type": "roberta", "id2label": {"0": "a"}},
    "config_sentence_transformers": {
        "prompts": {"query": "a "},
        "default_prompt_name": "query",
        "truncate_dim": 3,
    },
    "sentence_bert_config": {
        "max_seq_length": 9,
        "do_lower_case": True,
        "tokenizer_args": {"truncation_side": "left"},
        "processing_kwargs": {"text": {"max_length": 8, "padding": True}},
        "transformer_task": "feature-extraction",
    },
    "special_tokens_map": {"pad_token": "[PAD]", "additional_special_tokens": [{"content": "<a>"}]},
    "added_tokens": {"<b>": 12},
}


def test_damaged_files_of_an_encoder(tmp_path):
    def read(given):
        file, content = given
        rewrite(file, content)
        assets._read_folder.cache_clear()  # it goes by the files' times, which are coarse
        try:
            loaded = assets.load("m", TextOfModel(tokenizer=str(tmp_path)))
        finally:
            rewrite(file, valid[file])
        loaded.tokenizer.prompt_tokens(loaded.recipe.prompt)
        if pooling := loaded.recipe.pooling:
            width = (pooling.takes or 4) // len(pooling.modes)
            if pooling.takes in (None, width * len(pooling.modes)):  # a request checks this
                vectors = pooling(np.ones((2, 3, width), np.float32), [3, 2], 1)
                assert vectors.shape == (2, pooling.width(width))

    write_modules(tmp_path, *MODULES, **FILES)
    write_tokenizer(tmp_path, added_tokens_decoder={"13": {"content": "<c>", "special": True}})
    valid = {file: file.read_bytes() for file in sorted(tmp_path.rglob("*.*"))}
    del valid[tmp_path / "tokenizer.json"]  # its library reads that
    rng = random.Random(0)
    read(next(iter(valid.items())))
    files = rng.choices(list(valid), k=ROUNDS // 10)
    assert 0.3 < refusals(read, ((file, damage(valid[file], rng)) for file in files)) < 0.9


def damaged_answers(valid, rng):
    marks = [b"<tool_call>", b"</tool_call>", b"<|python_tag|>", b"[TOOL_CALLS]", b"[ARGS]"]
    splinters = [*SPLINTERS, *marks, b"</think>", b"<think>", b" \n", b"{", b";", b"[" * 2000]
    for _ in range(ROUNDS // 6):
        yield splice(rng.choice(valid).encode(), rng, splinters).decode(errors="replace")


@pytest.mark.parametrize("name", [*FORMATS, "forced"])
def test_damaged_tool_calls(name):
    def read(chunks):
        reader = CallReader(FORMATS.get(name) or forced_format("f"), ["f", "g"])
        shown = "".join(map(reader.add, chunks))
        rest, calls = reader.end()
        return shown + rest, calls

    rng, seen = random.Random(name), set()
    valid = [answer for form, answer, *_ in CASES if form == name] or ['{"x": [1.5, "a"]}']
    for answer in damaged_answers(valid, rng):
        text, calls = read([answer])
        assert read(in_chunks(answer, rng)) == (text, calls), answer
        assert calls or text == answer
        for call in calls:
            assert call.name in ("f", "g") and type(json.loads(call.arguments)) is dict, answer
        seen.add(bool(calls))
    assert seen == {True, False}


def test_damaged_reasoning():
    def read(chunks):
        reasoning = Reasoning("")
        parts = [*(reasoning.split(chunk, False) for chunk in chunks), reasoning.split("", True)]
        return ["".join(each) for each in zip(*parts, strict=True)]

    rng = random.Random(0)
    for answer in damaged_answers(["\n<think>a b</think> c", "[THINK]a[/THINK]b"], rng):
        assert "".join(parts := read([answer])) == answer
        assert read(in_chunks(answer, rng)) == parts, answer
