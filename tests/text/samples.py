"""A small tokenizer, in which each word is a token."""

import json

from safetensors.numpy import save_file

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def ids_of(text):
    return [WORDS.index(word) if word in WORDS else 1 for word in text.split()]


def write_tokenizer(folder, **config):
    """As in many real ones, tokenizer.json asks for padding and truncation that must not apply."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 6, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 6},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [
            {"id": index, "content": word, "special": True, **flags}
            for index, word in enumerate(WORDS[:4])
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"model_max_length": 20, "eos_token": {"content": "</s>"}, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def write_modules(folder, *modules, **files):
    """Makes it a sentence-transformers folder. A module is its class, config and weights."""
    write_tokenizer(folder)
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *weights) in enumerate(modules, 1):
        (path := folder / f"{index}_{kind}").mkdir()
        listed.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
        (path / "config.json").write_text(json.dumps(config))
        if weights:
            save_file(weights[0], path / "model.safetensors")
    for name, content in {"modules": listed, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)
