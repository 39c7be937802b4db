"""What an encoder's own files say of the way to its vectors or scores.

They are read as sentence-transformers reads them. What would change a result, and is not done
here, stops the start.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.text import TextOfModel
from gateway.errors import SetupError, quoted
from gateway.text import modules, tokenizer_config
from gateway.text.files import cannot_honour, read_object, token_count
from gateway.text.vectors import ACTIVATIONS, Layer, Pooling

_TOKENIZER_OPTIONS = ("tokenizer_args", "processor_kwargs")
_KNOWN = {"max_seq_length", "do_lower_case", "processing_kwargs", *_TOKENIZER_OPTIONS}
# These concern the weights, which Triton has, or only `encode_query` and `encode_document`.
_KNOWN |= {"model_args", "model_kwargs", "config_args", "config_kwargs", "unpad_inputs", "backend"}
_KNOWN |= {"module_output_name", "query_length", "document_length", "query_expansion"}
_USUAL_PROCESSING = [("padding", True), ("padding", "longest")]
_USUAL_PROCESSING += [("truncation", True), ("truncation", "longest_first")]
_POSITIONS_FROM_TWO = ("roberta", "camembert", "mpnet")


@dataclass(frozen=True, slots=True)
class Recipe:
    folder: Path = Path()  # of the tokenizer
    tokenizer_options: dict[str, Any] = field(default_factory=dict)  # over tokenizer_config.json
    lower_case: bool = False
    limit: int | None = None  # that sentence-transformers has set
    positions: int | None = None  # that the model has
    prompt: str = ""
    pooling: Pooling | None = None
    token_width: int = 0
    activation: Layer | None = None  # for a cross-encoder's logits

    def with_settings(self, text: TextOfModel) -> "Recipe":
        pooling = self.pooling
        if text.pooling:
            pooling = dataclasses.replace(pooling or Pooling(()), modes=(text.pooling,))
            if self.token_width and pooling.takes not in (None, self.token_width):
                raise SetupError(
                    f"its layers take vectors of {pooling.takes} values, and pooling: "
                    f"{text.pooling} gives {self.token_width}; unset pooling"
                )
        prompt = self.prompt if text.prompt is None else text.prompt
        return dataclasses.replace(self, pooling=pooling, prompt=prompt)


def read_recipe(folder: Path) -> Recipe:
    (_, transformer), *later = modules.listed_modules(folder)
    pooling, width = modules.read_pooling(folder, later) if later else (None, 0)
    whole_file = folder / "config_sentence_transformers.json"
    whole, model = read_object(whole_file), read_object(transformer / "config.json")
    if pooling:
        pooling = dataclasses.replace(pooling, keep=token_count(whole.get("truncate_dim")))
    if pooling and "AutoTokenizer" in str(
        read_object(own := transformer / "tokenizer_config.json").get("auto_map")
    ):
        raise cannot_honour(own, 'a tokenizer with its own code in "auto_map"')
    # Old releases named this file after the architecture.
    file = min(transformer.glob("sentence_*_config.json"), default=None)
    config = _transformer_config(file)
    options = {key: value for name in _TOKENIZER_OPTIONS for key, value in config[name].items()}
    limits = config["max_length"], options.get("model_max_length"), config.get("max_seq_length")
    return Recipe(
        transformer,
        options,
        bool(config.get("do_lower_case")),
        next(filter(None, map(token_count, limits)), None),
        _positions(model),
        _default_prompt(whole_file, whole),
        pooling,
        width,
        None if pooling else _activation(whole_file, whole, transformer / "config.json", model),
    )


def _transformer_config(file: Path | None) -> dict[str, Any]:
    config = read_object(file) if file else {}
    for key in (*_TOKENIZER_OPTIONS, "processing_kwargs", "modality_config"):
        config[key] = config.get(key) or {}
    for key, value in config.items():
        if file and not _is_known(key, value):
            raise cannot_honour(file, f"{quoted(key)} = {quoted(str(value))}")
    return config | {"max_length": dict(_processing(config["processing_kwargs"])).get("max_length")}


def _is_known(key: str, value: Any) -> bool:
    if key == "transformer_task":
        return value in ("feature-extraction", "sequence-classification")
    if key == "modality_config":  # with "message", texts go through a chat template
        return isinstance(value, dict) and "message" not in value
    if key == "processing_kwargs":
        parts = value.values() if isinstance(value, dict) else [None]
        return all(isinstance(part, dict) for part in parts) and all(
            item in _USUAL_PROCESSING or item[0] == "max_length" for item in _processing(value)
        )
    if key in _TOKENIZER_OPTIONS:
        return isinstance(value, dict) and value.keys() <= tokenizer_config.OPTIONS
    return key in _KNOWN or value is None


def _processing(given: dict[str, Any]) -> list[tuple[str, Any]]:
    return [item for part in ("common", "text") for item in given.get(part, {}).items()]


def _positions(model: dict[str, Any]) -> int | None:
    positions = token_count(model.get("max_position_embeddings"))
    offset = any(name in str(model.get("model_type")) for name in _POSITIONS_FROM_TWO)
    return positions and token_count(positions - 2 * offset)


def _default_prompt(file: Path, whole: dict[str, Any]) -> str:
    name, prompts = whole.get("default_prompt_name"), whole.get("prompts")
    if name is None:
        return ""
    if not (isinstance(prompts, dict) and isinstance(prompts.get(str(name), 0), str | None)):
        raise SetupError(f"default_prompt_name in {file} is not one of its prompts; correct it")
    return prompts[str(name)] or ""


def _activation(
    whole_file: Path, whole: dict[str, Any], model_file: Path, model: dict[str, Any]
) -> Layer | None:
    if whole.get("activation_fn"):
        return modules.activation(whole_file, whole["activation_fn"])
    newer = model.get("sentence_transformers")
    name = newer.get("activation_fn") if isinstance(newer, dict) else None
    if name := name or model.get("sbert_ce_default_activation_function"):
        return modules.activation(model_file, name)
    labels = model.get("id2label")
    gives_one_score = (len(labels) if isinstance(labels, dict) else model.get("num_labels")) == 1
    return ACTIVATIONS["Sigmoid"] if gives_one_score else None
