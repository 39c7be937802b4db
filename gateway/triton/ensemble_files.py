"""Reads an ensemble's steps from its files, as Triton tells them only once it is loaded."""

from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig


def read_steps(repository: str, name: str) -> set[str]:
    """Those of its steps too. Empty if it is no ensemble, or its config cannot be read."""
    found, unread = {name}, [name]
    while unread:
        new = _own_steps(Path(repository, unread.pop(), "config.pbtxt")) - found
        found |= new
        unread += new
    return found - {name}


def _own_steps(path: Path) -> set[str]:
    try:
        config = text_format.Parse(path.read_text(), ModelConfig(), allow_unknown_field=True)
    except (OSError, ValueError, RecursionError, text_format.ParseError):
        return set()  # if Triton cannot read it either, the load says so
    return {step.model_name for step in config.ensemble_scheduling.step}
