"""Reads the modules that follow the transformer in a sentence-transformers folder."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gateway.errors import SetupError, quoted
from gateway.tensors.tensor import DTYPES, Array
from gateway.text.files import cannot_honour, read_json, read_object
from gateway.text.vectors import ACTIVATIONS, Dense, Layer, LayerNorm, Pooling, unit_length

# The older flag for each mode, in the order in which their results are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WIDTHS = ("embedding_dimension", "word_embedding_dimension")
_ENDS = ("module_input_name", "module_output_name")
_FLOATS = {"F16": "FP16", "BF16": "BF16", "F32": "FP32", "F64": "FP64"}


def listed_modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each. The first is the transformer."""
    file = folder / "modules.json"
    if not file.exists():
        return [("Transformer", folder)]
    try:
        listed = [(str(each["type"]), folder / each["path"]) for each in read_json(file)]
    except (TypeError, KeyError):
        raise SetupError(f'{file} must list objects with a "type" and a "path"') from None
    modules = [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
        for kind, path in listed
    ]
    if not modules or modules[0][0] != "Transformer":
        raise cannot_honour(file, f"the first module, {quoted(modules[0][0] if modules else '')}")
    return [module for module in modules if module[0] != "Dropout"]  # which only training uses


def read_pooling(folder: Path, modules: list[tuple[str, Path]]) -> tuple[Pooling, int]:
    """`modules` follow the transformer. Also returns the width of a token's vector, or 0."""
    (first, path), *rest = modules
    if first != "Pooling":
        raise cannot_honour(folder / "modules.json", f"the module {quoted(first)} before Pooling")
    file = path / "config.json"
    config = _config(file, (*_FLAGS, *_WIDTHS, "pooling_mode", "include_prompt"))
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    for mode in modes:
        if mode not in _FLAGS.values():
            raise cannot_honour(file, f"pooling_mode {quoted(str(mode))}")
    layers = []
    for kind, path in rest:
        if kind not in _READERS:
            raise cannot_honour(folder / "modules.json", f"the module {quoted(kind)}")
        layers.append(_READERS[kind](path))
    _check_widths(folder, layers)
    modes = [mode.replace("lasttoken", "last") for mode in modes]
    width = next((config[key] for key in _WIDTHS if type(config.get(key)) is int), 0)
    return Pooling(tuple(modes), bool(config.get("include_prompt", True)), tuple(layers)), width


def activation(file: Path, name: object) -> Layer:
    *package, kind = str(name).split(".")
    if package[:1] != ["torch"] or kind not in ACTIVATIONS:
        raise cannot_honour(file, f"the activation {quoted(str(name))}")
    return ACTIVATIONS[kind]


def _config(file: Path, known: Collection[str], required: bool = True) -> dict[str, Any]:
    config = read_object(file, required)
    for key, value in config.items():
        if key not in known or (key in _ENDS and value not in (None, "sentence_embedding")):
            raise cannot_honour(file, f"{quoted(key)} = {quoted(str(value))}")
    return config


def _dense(folder: Path) -> Layer:
    file = folder / "config.json"
    sizes = "in_features", "out_features"
    config = _config(file, (*sizes, *_ENDS, "bias", "activation_function", "use_residual"))
    takes, gives = map(config.get, sizes)
    shapes: dict[str, tuple[Any, ...]] = {"linear.weight": (gives, takes)}
    if config.get("bias", True):
        shapes["linear.bias"] = (gives,)
    if config.get("use_residual") and takes != gives:
        shapes["residual.weight"] = (gives, takes)
    weights, unchanged = _weights(folder, shapes), ACTIVATIONS["Identity"]
    residual = unchanged if config.get("use_residual") else None
    if "residual.weight" in shapes:
        residual = Dense(weights["residual.weight"], 0.0, unchanged, None)
    function = activation(file, config.get("activation_function", "torch.nn.Tanh"))
    return Dense(weights["linear.weight"], weights.get("linear.bias", 0.0), function, residual)


def _layer_norm(folder: Path) -> Layer:
    width = _config(folder / "config.json", ("dimension",)).get("dimension")
    weights = _weights(folder, {"norm.weight": (width,), "norm.bias": (width,)})
    return LayerNorm(weights["norm.weight"], weights["norm.bias"])


def _normalize(folder: Path) -> Layer:
    _config(folder / "config.json", _ENDS, required=False)
    return unit_length


_READERS = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": _normalize}


def _weights(folder: Path, shapes: dict[str, tuple[Any, ...]]) -> dict[str, Array]:
    import safetensors

    file = folder / "model.safetensors"
    try:
        # Its loader for numpy lacks BF16.
        tensors = dict(safetensors.deserialize(file.read_bytes()))  # type: ignore[no-untyped-call]
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(
            f"cannot read {file} ({getattr(error, 'strerror', error)}); a pytorch_model.bin is not "
            "read, as it can run code, so save the model again with sentence-transformers"
        ) from None
    weights = {}
    for name, shape in shapes.items():
        found = tensors.get(name, {})
        if tuple(found.get("shape", ())) != shape or found["dtype"] not in _FLOATS:
            raise SetupError(f"{file} has no floats {name} of the shape in its config.json")
        values = np.frombuffer(found["data"], DTYPES[_FLOATS[found["dtype"]]])
        weights[name] = values.reshape(shape).astype(np.float32)
    return weights


def _check_widths(folder: Path, layers: list[Layer]) -> None:
    shapes = [each.weight.shape for each in layers if isinstance(each, Dense | LayerNorm)]
    if any(one[0] != following[-1] for one, following in pairwise(shapes)):
        raise SetupError(f"the widths of the layers in {folder / 'modules.json'} do not fit")
