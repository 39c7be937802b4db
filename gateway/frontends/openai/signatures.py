"""Decides from a model's tensors and settings which routes it serves, and how. No I/O."""

import contextlib
import math
from dataclasses import dataclass

from gateway.config.text import TextOfModel
from gateway.frontends.openai.errors import BadParameter
from gateway.tensors.model import Model, TensorSpec
from gateway.tensors.tensor import BYTES, FLOATS, Shape
from gateway.text.engines import engine_of
from gateway.text.vectors import Pooling

EMBEDDINGS, RERANK, CHAT = "embeddings", "rerank", "chat"
IDS, MASK, TYPE_IDS = "input_ids", "attention_mask", "token_type_ids"

_ROLES = {IDS: IDS, MASK: MASK, TYPE_IDS: TYPE_IDS, "input_mask": MASK, "segment_ids": TYPE_IDS}
_USUAL_OUTPUTS = {
    EMBEDDINGS: ("sentence_embedding", "embedding", "embeddings"),
    RERANK: ("logits", "score", "scores"),
}
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_ROWS_WITHOUT_BATCHING = 32  # for a model that takes a list, and does not say how long


@dataclass(frozen=True, slots=True)
class Encoder:
    """A model that gives one vector for each text, or one score for each pair of texts."""

    model: Model
    texts: tuple[TensorSpec, ...]  # empty if it takes ids
    ids: tuple[tuple[str, TensorSpec], ...]  # each with its role; input_ids is the first
    output: TensorSpec
    max_rows: int  # in one call
    pooling: Pooling | None = None  # if the gateway pools

    @property
    def width(self) -> int | None:
        """Of one vector, if the config tells."""
        dims = self.output.dims
        if self.pooling:
            return self.pooling.width(dims[-1]) if dims[-1] > 0 else None
        return max(dims, default=1) if -1 not in dims[-1:] else None


def shape_for(spec: TensorSpec, rows: int) -> Shape:
    """Of a tensor with one value for each item. The items lie along its first variable axis."""
    shape = [abs(length) for length in spec.shape]
    if -1 in spec.shape:
        shape[spec.shape.index(-1)] = rows
    return tuple(shape)


def serves_any(model: Model, text: TextOfModel, pooling: Pooling | None) -> bool:
    for task in (EMBEDDINGS, RERANK):
        with contextlib.suppress(BadParameter):
            return bool(find_encoder(model, text, task, pooling))
    with contextlib.suppress(BadParameter):
        check_generator(model, text, "completions")
        return True
    return False


def check_generator(model: Model, text: TextOfModel, route: str) -> None:
    _check_task(model, text, CHAT, route)
    for name, specs in (("text_input", model.inputs), ("text_output", model.outputs)):
        if name not in specs or specs[name].datatype != BYTES:
            why = f'it has no BYTES tensor "{name}", as the vLLM and TensorRT-LLM backends have'
            raise misfit(model, route, why)
    always_sent = engine_of(model).always_sent
    for spec in model.inputs.values():
        if not (spec.optional or spec.name in always_sent):
            raise misfit(model, route, f"it requires {spec.label}, which this route does not have")


def find_encoder(model: Model, text: TextOfModel, task: str, pooling: Pooling | None) -> Encoder:
    """`pooling` is what the settings or the model's files name."""
    _check_task(model, text, task, task)
    if "text_output" in model.outputs and not text.task:  # vLLM has a float output too
        raise misfit(model, task, "it writes text; use /v1/completions")
    if any(spec.name.lower() == IDS for spec in model.usual_inputs):
        return _ids_encoder(model, text, task, pooling)
    texts, wanted = tuple(model.usual_inputs), 1 if task == EMBEDDINGS else 2
    if len(texts) != wanted or any(spec.datatype != BYTES for spec in texts):
        takes = "one required BYTES input" if wanted == 1 else "two required BYTES inputs"
        raise misfit(model, task, f"that needs a model with {takes}, or with {IDS}")
    for spec in texts:
        if abs(math.prod(spec.dims)) != 1:
            raise misfit(model, task, f"{spec.label} takes several texts for each item")
    output = _own_output(model, text, task, _floats(model))
    # Without a batch axis, it takes a list only if its output has an axis for one.
    is_list = -1 in texts[-1].shape and output.shape[:1] == (-1,)
    is_list &= task == RERANK or len(output.shape) > 1
    rows = model.max_batch or (_ROWS_WITHOUT_BATCHING if is_list else 1)
    return Encoder(model, texts, (), output, rows)


def _ids_encoder(model: Model, text: TextOfModel, task: str, pooling: Pooling | None) -> Encoder:
    setting, roles = f"models.{model.name}", {}
    for spec in model.inputs.values():
        role = _ROLES.get(spec.name.lower())
        if role and spec.datatype != BYTES:
            roles[role] = spec
        elif not spec.optional:
            raise misfit(model, task, f"it requires {spec.label}, which no tokenizer gives")
    ids = roles.get(IDS)
    if not ids or ids.datatype not in ("INT32", "INT64", "UINT32", "UINT64"):
        raise misfit(model, task, f'input "{IDS}" is not of 32-bit or 64-bit integers')
    if ids.shape[:-1] not in ((), (1,), (-1,)) or not ids.dims:
        raise misfit(model, task, f"{ids.label} is {list(ids.shape)}, and not [batch, tokens]")
    if not text.tokenizer:
        raise misfit(model, task, f"it takes token ids; set {setting}.tokenizer")
    floats = _floats(model)
    by_token = [spec for spec in floats if len(spec.shape) == len(ids.shape) + 1]
    by_text = [spec for spec in floats if spec not in by_token]
    has_own = not text.pooling and _named(by_text, _USUAL_OUTPUTS[EMBEDDINGS])
    if task == EMBEDDINGS and by_token and not has_own:
        if not pooling:
            why = f"it gives a vector for each token; set {setting}.pooling to mean, cls or last"
            raise misfit(model, task, why)
        output = _choose(model, task, by_token, _TOKEN_OUTPUTS)
    else:
        output, pooling = _own_output(model, text, task, by_text), None
        if task == EMBEDDINGS and output.dims[-1:] in ((), (1,)) and not text.task:
            raise misfit(model, task, "it gives one score; use /v1/rerank")
    is_list = ids.shape[:-1] == (-1,)
    rows = model.max_batch or (_ROWS_WITHOUT_BATCHING if is_list else 1)
    inputs = ((IDS, roles.pop(IDS)), *roles.items())
    return Encoder(model, (), inputs, output, rows, pooling)


def _own_output(model: Model, text: TextOfModel, task: str, floats: list[TensorSpec]) -> TensorSpec:
    if len(floats) > 1 and not (text.task or text.tokenizer):
        why = f"it has {len(floats)} float outputs; set models.{model.name}.task"
        raise misfit(model, task, why)
    output = _choose(model, task, floats, _USUAL_OUTPUTS[task])
    fixed = [length for length in output.dims if length > 1]
    if len(fixed) > (task == EMBEDDINGS):
        one = "vector" if task == EMBEDDINGS else "score"
        raise misfit(model, task, f'output "{output.name}" is {list(output.dims)}, not one {one}')
    return output


def _choose(model: Model, task: str, specs: list[TensorSpec], usual: tuple[str, ...]) -> TensorSpec:
    if found := specs[0] if len(specs) == 1 else _named(specs, usual):
        return found
    if not specs:
        raise misfit(model, task, "it has no float output with one result for each text")
    raise misfit(model, task, f'it has several float outputs; name the right one "{usual[0]}"')


def _named(specs: list[TensorSpec], names: tuple[str, ...]) -> TensorSpec | None:
    return next((spec for name in names for spec in specs if spec.name.lower() == name), None)


def _floats(model: Model) -> list[TensorSpec]:
    return [spec for spec in model.outputs.values() if spec.datatype in FLOATS]


def _check_task(model: Model, text: TextOfModel, task: str, route: str) -> None:
    if text.task not in (None, task):
        raise misfit(model, route, f"its task is {text.task} (models.{model.name}.task)")
    if model.sequence_slots and not model.iterative:
        raise misfit(model, route, "it keeps state between requests; use POST /infer")


def misfit(model: Model, route: str, why: str) -> BadParameter:
    return BadParameter("model", f'model "{model.name}" cannot serve {route}: {why}')
