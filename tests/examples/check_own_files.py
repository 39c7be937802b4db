"""Small models, each with one feature of a sentence-transformers folder, against that library."""

import json
import shutil
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from torch import nn

WIDTH, POSITIONS = 16, 40
CASED, BYTE_LEVEL = "google-bert/bert-base-cased", "FacebookAI/roberta-base"
TEXTS = [
    "Berlin",
    " Crème BRÛLÉE, 東京 and a [SEP] or </s> walk into a <new> bar. ",
    "",
    "How many people live in Berlin?",
    " ".join(f"Word {n}" for n in range(60)),
]
PROMPTS = {"prompts": {"q": "Find This: ", "d": "other"}, "default_prompt_name": "q"}
WHOLE, SBERT, TOKENIZER = "config_sentence_transformers", "sentence_bert_config", "tokenizer_config"


@dataclass
class Case:
    modules: list = field(default_factory=lambda: [Pooling(WIDTH)])  # none for a cross-encoder
    edits: dict = field(default_factory=dict)  # by the name of a JSON file; None deletes it
    tokenizer: str = CASED
    decoder: bool = False
    own_vector: bool = False  # the model that Triton runs has all the modules


def pooled(mode, *layers, **more):
    return Case([Pooling(WIDTH, mode), *layers], **more)


def edited(file, tokenizer=CASED, **values):
    return Case(edits={file: values}, tokenizer=tokenizer)


def dense(takes, gives, activation, **more):
    return Dense(takes, gives, activation_function=activation, **more)


torch.manual_seed(0)
SCALED = LayerNorm(WIDTH)
nn.init.normal_(SCALED.norm.weight), nn.init.normal_(SCALED.norm.bias)
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
OLD_FLAGS = {"pooling_mode": None, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
NEW_TOKEN = {"28996": {"content": "<new>", "special": False, "normalized": False}}
LEFT = {TOKENIZER: {"padding_side": "left"}}
OLD_SCORER = {"modules": None, WHOLE: None, SBERT: None}

CASES = {
    "every_mode": pooled(MODES),
    "old_flags": Case(edits={"1_Pooling/config": OLD_FLAGS}),
    "normalised": pooled("cls", Normalize()),
    "dense": pooled(
        "mean",
        *(dense(WIDTH, 12, nn.Tanh()), Dropout(), dense(12, 12, nn.GELU(), use_residual=True)),
        *(dense(12, 8, nn.SiLU(), use_residual=True, bias=False), Normalize()),
        *(dense(8, 8, nn.ReLU()), dense(8, 6, nn.Sigmoid()), dense(6, 4, nn.Identity())),
    ),
    "layer_norm": pooled("mean", SCALED),
    "shortened": pooled("mean", Normalize(), edits={WHOLE: {"truncate_dim": 5}}),
    "prompt": Case(edits={WHOLE: PROMPTS}),
    "prompt_left_out": Case([Pooling(WIDTH, MODES, include_prompt=False)], {WHOLE: PROMPTS}),
    "last_token": pooled(("lasttoken", "weightedmean"), edits=LEFT, decoder=True),
    "own_vector": pooled(
        "mean", dense(WIDTH, WIDTH, nn.Tanh()), edits={WHOLE: PROMPTS}, own_vector=True
    ),
    "own_last_token": pooled("lasttoken", edits=LEFT, decoder=True, own_vector=True),
    "lower_case": edited(SBERT, BYTE_LEVEL, do_lower_case=True, max_seq_length=24),
    "tokenizer_args": edited(SBERT, tokenizer_args={"do_lower_case": True, "model_max_length": 9}),
    "processing": edited(SBERT, processing_kwargs={"text": {"max_length": 12}}),
    "bert_options": edited(TOKENIZER, strip_accents=True, tokenize_chinese_chars=False),
    "prefix_space": edited(TOKENIZER, BYTE_LEVEL, add_prefix_space=True),
    "cut_left": edited(TOKENIZER, truncation_side="left", split_special_tokens=True),
    "added_token": edited(TOKENIZER, added_tokens_decoder=NEW_TOKEN, model_max_length=10**30),
    "sentencepiece": Case(tokenizer="FacebookAI/xlm-roberta-base"),
    "scorer": Case([]),
    "scorer_prompt": Case([], {WHOLE: PROMPTS | {"activation_fn": "torch.nn.Tanh"}}),
    "scorer_unnamed": Case([], OLD_SCORER),
    "scorer_older": Case(
        [], OLD_SCORER | {"config": {"sbert_ce_default_activation_function": "torch.nn.Identity"}}
    ),
    "scorer_no_types": Case(
        [], {TOKENIZER: {"model_input_names": ["input_ids", "attention_mask"]}}
    ),
    "scorer_generic": Case([], {TOKENIZER: {"tokenizer_class": "PreTrainedTokenizerFast"}}),
}


def build(case, folder):
    """Saves the case as the library does, and loads it again as the reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.tokenizer)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer) + 1, "max_position_embeddings": POSITIONS}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.3, "num_labels": 1}
    config = (transformers.LlamaConfig if case.decoder else transformers.BertConfig)(**sizes)
    kind = (
        transformers.AutoModel if case.modules else transformers.AutoModelForSequenceClassification
    )
    for part in (kind.from_config(config), tokenizer):
        part.save_pretrained(base := str(folder.with_name(f"{folder.name}-base")))
    if case.modules:
        SentenceTransformer(modules=[Transformer(base), *case.modules]).save(str(folder))
    else:
        CrossEncoder(base).save(str(folder))
    for name, values in case.edits.items():
        file = folder / f"{name}.json"
        if values is None:
            file.unlink()
        else:
            found = json.loads(file.read_text()) | values
            file.write_text(json.dumps({k: v for k, v in found.items() if v is not None}))
    return (SentenceTransformer if case.modules else CrossEncoder)(str(folder), device="cpu")


class Exported(nn.Module):
    def __init__(self, reference, case):
        super().__init__()
        self.first, self.later = reference[0].model, nn.Sequential(*list(reference)[1:])
        self.own_vector = case.own_vector

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        found = self.first(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        features = {"token_embeddings": found, "attention_mask": attention_mask}
        return self.later(features)["sentence_embedding"] if self.own_vector else found


def export(reference, case, folder):
    inputs = ["input_ids", "attention_mask", "token_type_ids"][: 3 - case.decoder]
    output, dims = ("last_hidden_state", [-1, WIDTH]) if case.modules else ("logits", [1])
    output, dims = ("sentence_embedding", [WIDTH]) if case.own_vector else (output, dims)
    (folder / "1").mkdir(parents=True)
    reference[0].model.set_attn_implementation("eager")
    torch.onnx.export(
        Exported(reference, case).eval(),
        tuple(torch.tensor([[1, 1, 1], [1, 1, 0]]) for _ in inputs),
        folder / "1/model.onnx",
        input_names=inputs,
        output_names=[output],
        dynamic_axes={name: {0: "rows", 1: "tokens"} for name in inputs},
        dynamo=False,
    )
    shutil.copy(Path(__file__).with_name("onnx_model.py"), folder / "1/model.py")
    lines = [f'input {{ name: "{name}", data_type: TYPE_INT64, dims: -1 }}' for name in inputs]
    lines += [f'output {{ name: "{output}", data_type: TYPE_FP32, dims: {dims} }}']
    lines += ['backend: "python"', "max_batch_size: 4", "instance_group { kind: KIND_CPU }"]
    (folder / "config.pbtxt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def served(serve, tmp_path_factory):
    top, references = tmp_path_factory.mktemp("own_files"), {}
    for name, case in CASES.items():
        references[name] = build(case, top / name)
        export(references[name], case, top / "models" / name)
    models = {name: {"tokenizer": f"./{name}"} for name in CASES}
    (top / "gateway.yaml").write_text(json.dumps({"models": models}))
    with serve(top / "models", top / "gateway.yaml") as url:
        yield url, references


def post(url, **body):
    with urllib.request.urlopen(url, json.dumps(body | {"truncate": True}).encode()) as reply:
        return json.load(reply)


@pytest.mark.parametrize("name", CASES)
def test_results_equal_the_librarys(served, name):
    url, reference = served[0], served[1][name]

    def ours(texts):
        if CASES[name].modules:
            reply = post(f"{url}/v1/embeddings", model=name, input=texts)
            return [item["embedding"] for item in reply["data"]]
        results = post(f"{url}/v1/rerank", model=name, query=TEXTS[3], documents=texts)["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda r: r["index"])]

    def theirs(texts):
        if CASES[name].modules:
            return reference.encode(texts)
        return reference.predict([(TEXTS[3], text) for text in texts])

    texts = [text for text in TEXTS if text or name != "prompt_left_out"]  # it would pool nothing
    for batch in (*([text] for text in texts), texts):
        np.testing.assert_allclose(ours(batch), theirs(batch), atol=2e-4, err_msg=str(batch))
