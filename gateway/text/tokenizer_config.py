"""Applies tokenizer_config.json to tokenizer.json, as transformers does when it loads them."""

from typing import Any

# These take tokenizer.json as it is. The other classes build their parts from the config.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Those that count the same when sentence-transformers passes them to the tokenizer.
OPTIONS = {*_BERT_OPTIONS, "add_prefix_space", "split_special_tokens", "model_input_names"}
OPTIONS |= {"model_max_length", "padding_side", "truncation_side", "use_fast", "trust_remote_code"}


def apply(described: dict[str, Any], config: dict[str, Any], lower_case: bool) -> None:
    """`lower_case` is sentence-transformers' own option."""
    normalizer = described.get("normalizer") or {}
    if config.get("tokenizer_class") not in _GENERIC_CLASSES:
        if normalizer.get("type") == "BertNormalizer":
            normalizer |= {own: config[key] for key, own in _BERT_OPTIONS.items() if key in config}
        if isinstance(prefix := config.get("add_prefix_space"), bool):
            _set_prefix_space(described.get("pre_tokenizer") or {}, prefix)
    flags = {token["content"]: token for token in added_tokens(config)}
    for token in described.get("added_tokens", ()):
        token |= {
            key: value for key, value in flags.get(token["content"], {}).items() if key in token
        }
    if lower_case:
        steps = [{"type": "Lowercase"}, *([normalizer] if normalizer else [])]
        described["normalizer"] = {"type": "Sequence", "normalizers": steps}


def _set_prefix_space(step: dict[str, Any], prefix: bool) -> None:
    if step.get("type") == "ByteLevel":
        step["add_prefix_space"] = prefix
    for each in (step, *step.get("pretokenizers", ())):
        if each.get("type") == "Metaspace" and not prefix:
            each.pop("add_prefix_space", None)
            each["prepend_scheme"] = "never"


def gives_type_ids(config: dict[str, Any]) -> bool:
    """If not, the model takes every token as being of type 0."""
    if isinstance(names := config.get("model_input_names"), list):
        return "token_type_ids" in names
    return config.get("tokenizer_class") not in _GENERIC_CLASSES


def special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Such as `bos_token`, by the names under which a chat template uses them."""
    extra = config.get("extra_special_tokens")
    named = (extra if isinstance(extra, dict) else {}) | config
    tokens = {name: _content(token) for name, token in named.items() if name.endswith("_token")}
    return {name: token for name, token in tokens.items() if token}


def added_tokens(config: dict[str, Any]) -> list[dict[str, Any]]:
    """In the order of their ids, each with its `content` and its flags."""
    given = config.get("added_tokens_decoder")
    found = given.items() if isinstance(given, dict) else ()
    ordered = sorted(found, key=lambda item: (len(item[0]), item[0]))
    return [token for _, token in ordered if isinstance(token, dict) and _content(token)]


def reserved_tokens(config: dict[str, Any]) -> set[str]:
    """All that the config calls special."""
    flagged = [token["content"] for token in added_tokens(config) if token.get("special")]
    return {*special_tokens(config).values(), *flagged, *further_special_tokens(config)}


def further_special_tokens(config: dict[str, Any]) -> list[str]:
    lists = [config.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    tokens = [_content(token) for each in lists if isinstance(each, list) for token in each]
    return [token for token in tokens if token]


def _content(token: object) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""
