"""The example models, and the repository that Triton loads them from."""

import contextlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.runtime.scratch import Scratch

_WEIGHTS = "Xenova/all-MiniLM-L6-v2"
_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"

_EMBED_EXAMPLE = {"model": "embed", "inputs": {"TEXT": ["a cat", "a kitten"]}}
_AUDIO_EXAMPLE = {
    "model": "audio_segments",
    "inputs": {"AUDIO": [0, 0, 0.5, -0.4, 0, 0, 0.3, 0], "SAMPLE_RATE": 50},
}


@dataclass(frozen=True)
class Demo:
    repository: str
    example: str  # a request body that works

    def with_defaults(self, settings: Settings) -> Settings:
        """Merges the demo's own `embed`, which treats each text by itself, unless the user objects.

        Triton serves no name that two repositories hold. So that name can lead to a user's model
        only if the demo has started without its own, or through an alias.
        """
        embed = settings.for_model("embed")
        is_ours = Path(self.repository, "embed").is_dir() and "embed" not in settings.aliases
        if not is_ours or "merge" in embed.model_fields_set:
            return settings
        models = {**settings.models, "embed": embed.model_copy(update={"merge": True})}
        return settings.model_copy(update={"models": models})


@contextlib.contextmanager
def demo_repository() -> Iterator[Demo]:
    try:
        weights, example = fetch_weights(), json.dumps(_EMBED_EXAMPLE)
    except ConnectionError as error:
        print(f"Starting without the `embed` model: {error}", file=sys.stderr)
        weights, example = [], json.dumps(_AUDIO_EXAMPLE)

    def fill(scratch: Path) -> None:
        repository = Path(shutil.copytree(Path(__file__).parent / "models", scratch / "models"))
        (repository / "image_summary/1").mkdir()  # Triton requires a version folder, even empty
        for file in weights:
            (repository / "embed/1" / file.name).symlink_to(file)
        if not weights:
            shutil.rmtree(repository / "embed")

    with contextlib.closing(Scratch(fill)) as scratch:
        yield Demo(str(scratch.folder / "models"), example)


def fetch_weights() -> list[Path]:
    """The files of `embed`, from the Hugging Face cache; downloaded the first time."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise SetupError(
            "the example models need the `local` extra: `pip install '.[local]'` in a clone"
        ) from None
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    paths = []
    for name in ("tokenizer.json", "onnx/model.onnx"):
        path = hub.try_to_load_from_cache(_WEIGHTS, name, revision=_REVISION)
        if not isinstance(path, str):
            print(f"Fetching {name} of {_WEIGHTS}, once.", file=sys.stderr)
            try:
                # Without a network this call fails at once. A download would retry for 30 s.
                hub.get_hf_file_metadata(
                    hub.hf_hub_url(_WEIGHTS, name, revision=_REVISION), timeout=15
                )
                path = hub.hf_hub_download(_WEIGHTS, name, revision=_REVISION)
            except Exception as error:  # the hub client's errors share no base class
                reason = f"its weights could not be fetched ({type(error).__name__})"
                raise ConnectionError(f"{reason}. Start again with a network to get it.") from None
        paths.append(Path(os.path.abspath(path)))
    return paths
