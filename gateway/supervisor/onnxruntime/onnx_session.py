"""Opens a model's ONNX file, with the options in its config."""

import os
import re
from pathlib import Path
from typing import Any

import onnxruntime
from onnx_config import CannotLoad, Config, not_honoured
from onnx_signature import Signature

_LEVELS = onnxruntime.GraphOptimizationLevel
_BY_LEVEL = {
    -1: _LEVELS.ORT_ENABLE_BASIC,
    1: _LEVELS.ORT_ENABLE_EXTENDED,
    2: _LEVELS.ORT_DISABLE_ALL,
}
_MODES = onnxruntime.ExecutionMode.ORT_SEQUENTIAL, onnxruntime.ExecutionMode.ORT_PARALLEL
_FLAGS = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
# NVIDIA's parameters, each with the option that it sets, and how its value is read.
_PARAMETERS: dict[str, tuple[str, Any]] = {
    "intra_op_thread_count": ("intra_op_num_threads", int),
    "inter_op_thread_count": ("inter_op_num_threads", int),
    "execution_mode": ("execution_mode", lambda text: _MODES[int(text)]),
    "enable_mem_arena": ("enable_cpu_mem_arena", lambda text: _FLAGS[text.lower()]),
    "enable_mem_pattern": ("enable_mem_pattern", lambda text: _FLAGS[text.lower()]),
}
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ONLY_FATAL = 4  # its log would repeat each caller's error


def read_signature(folder: Path, config: Config) -> Signature:
    options = _options(config)
    options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
    return _open(folder, config, options, [_CPU])[1]


def for_running(folder: Path, config: Config, gpu: int | None) -> tuple[Any, Signature]:
    providers: list[Any] = [_CPU]
    if gpu is not None and _CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": gpu}))
    elif gpu is not None and _asks_for_a_gpu(folder.parent / "config.pbtxt"):
        raise not_honoured("instance_group's KIND_GPU")
    return _open(folder, config, _options(config), providers)


def _asks_for_a_gpu(file: Path) -> bool:
    """Where there is a GPU, Triton also chooses it for a config that names no kind."""
    return file.exists() and bool(re.search(rb"^[^#\n]*KIND_GPU", file.read_bytes(), re.M))


def _options(config: Config) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    level = ((config.get("optimization") or {}).get("graph") or {}).get("level", 0)
    options.graph_optimization_level = _BY_LEVEL.get(level, _LEVELS.ORT_ENABLE_ALL)
    given = {name: value["string_value"] for name, value in config.get("parameters", {}).items()}
    # Spinning threads would take the CPU that other instances and the gateway need.
    for name, value in {"session.intra_op.allow_spinning": "0", **given}.items():
        if name.startswith("session."):
            options.add_session_config_entry(name, value)
        elif name in _PARAMETERS:
            option, read = _PARAMETERS[name]
            try:
                setattr(options, option, read(value))
            except (ValueError, LookupError, TypeError):
                raise CannotLoad(f'parameter {name} cannot be "{value}"; correct it') from None
    for library in (config.get("model_operations") or {}).get("op_library_filename", ()):
        try:
            options.register_custom_ops_library(library)
        except Exception as error:  # onnxruntime's errors share no base class
            raise CannotLoad(f"model_operations.op_library_filename: {error}") from None
    return options


def _open(
    folder: Path, config: Config, options: Any, providers: list[Any]
) -> tuple[Any, Signature]:
    file = folder / (config.get("default_model_filename") or "model.onnx")
    if os.path.isdir(file):  # for a model whose weights are in further files
        file /= "model.onnx"
    if not os.path.exists(file):  # Path's own raises for a name that is too long
        raise CannotLoad(f"there is no {file}; rename your file, or set default_model_filename")
    try:
        session = onnxruntime.InferenceSession(file, options, providers)
    except Exception as error:
        why = " ".join(str(error).split())[-600:]
        problem = f"onnxruntime {onnxruntime.__version__} cannot load {file.name} ({why})"
        raise CannotLoad(f"{problem}; {_fix(file, why)}") from None
    return session, Signature(session, file)


def _fix(file: Path, why: str) -> str:
    with file.open("rb") as opened:
        if opened.read(24) == b"version https://git-lfs.":
            return "it is only a pointer, so run `git lfs pull`"
    if re.search("IR version|[Oo]pset", why):
        return "export it again with a lower opset and IR version, or upgrade onnxruntime"
    if re.search("[Ee]xternal|file_size|No such file", why):
        return "put the files of its weights beside it, under the names that they were saved with"
    return "check that the file is whole, and export it again with only standard operators"
