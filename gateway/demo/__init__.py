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
from typing import Any

from gateway.config.settings import Probe, Settings
from gateway.errors import SetupError
from gateway.runtime.scratch import Scratch

_WEIGHTS = "Xenova/all-MiniLM-L6-v2"
_REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"

# Sky, sand and grass: a PNG file of 48 by 32, and its thumbnail.
_PICTURE = (
    "iVBORw0KGgoAAAANSUhEUgAAADAAAAAgAgMAAAApuhOPAAAACVBMVEVaoOb6yDwojEZHZKxPAAAAFklEQVR42mNg"
    "GGYgFAkQy1mFBAYZBwB7WG+RDM24fAAAAABJRU5ErkJggg=="
)
_BANDS = [[90, 160, 230]] * 32 + [[250, 200, 60]] * 8 + [[40, 140, 70]] * 24

# The models' probes. The status page offers them as requests, so each should show something.
_INPUTS: dict[str, dict[str, Any]] = {
    "audio_segments": {"AUDIO": [0, 0, 0.5, -0.4, 0, 0, 0.3, 0], "SAMPLE_RATE": 50},
    "embed": {"TEXT": ["a cat", "a kitten"]},
    "image_colours": {"PIXELS": [[colour] * 64 for colour in _BANDS]},
    "image_decode": {"IMAGE": {"b64": _PICTURE}},
    "image_summary": {"IMAGE": {"b64": _PICTURE}},
    "shout": {"text_input": "hello there"},
    "spell": {"TEXT": "cat"},
    "word_overlap": {"QUERY": "black cat", "DOCUMENT": "a cat sleeps"},
}
_EMBED_EXAMPLE = {"model": "embed", "inputs": _INPUTS["embed"]}
_AUDIO_EXAMPLE = {"model": "audio_segments", "inputs": _INPUTS["audio_segments"]}


@dataclass(frozen=True)
class Demo:
    repository: str
    example: str  # a request body that works

    def with_defaults(self, settings: Settings) -> Settings:
        """Gives the demo's own models the settings that the user has not set for them.

        Triton serves no name that two repositories hold. So such a name can lead to a user's model
        only if the demo has started without its own, or through an alias.
        """
        defaults: dict[str, dict[str, object]] = {
            name: {"probe": Probe(inputs=inputs)} for name, inputs in _INPUTS.items()
        }
        defaults["embed"]["merge"] = True  # it treats each text by itself
        defaults["shout"]["chat_template"] = Path(self.repository, "shout/chat.jinja")
        models = dict(settings.models)
        for name, ours in defaults.items():
            if Path(self.repository, name).is_dir() and name not in settings.aliases:
                given = settings.for_model(name)
                unset = {key: ours[key] for key in ours.keys() - given.model_fields_set}
                models[name] = given.model_copy(update=unset)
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
