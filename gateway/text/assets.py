"""Loads the tokenizer and the chat template that a model's settings name."""

import asyncio
import functools
import importlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import SetupError, Unavailable
from gateway.text import files

if TYPE_CHECKING:
    from gateway.text.template import ChatTemplate
    from gateway.text.tokenizer import Tokenizer

_EXTRA = ("gateway.text.tokenizer", "gateway.text.template", "huggingface_hub")


@dataclass(frozen=True, slots=True)
class Assets:
    tokenizer: "Tokenizer | None" = None
    template: "ChatTemplate | None" = None
    limit: int | None = None  # the most tokens that the model reads


NO_ASSETS = Assets()


def check_text_settings(settings: Settings, in_use: Settings | None = None) -> list[str]:
    """Loads every file, and fetches what the hub has. Returns warnings."""
    fetched = {each.tokenizer for each in in_use.models.values()} if in_use else set()
    warnings = []
    for name, text in settings.models.items():
        for needs_it in ("pooling", "max_input_tokens"):
            if getattr(text, needs_it) and not text.tokenizer:
                raise SetupError(f"models.{name}.{needs_it} needs models.{name}.tokenizer; set it")
        assets = load(name, text, refresh=text.tokenizer not in fetched)
        fetched.add(text.tokenizer)
        if text.task == "chat" and not assets.template:
            warnings.append(
                f'model "{name}" has no chat template, so it serves only /v1/completions; '
                f"set models.{name}.chat_template, or a tokenizer that has one"
            )
    return warnings


def load(model: str, text: TextOfModel, refresh: bool = False) -> Assets:
    if not (text.tokenizer or text.chat_template):
        return NO_ASSETS
    setting = "tokenizer" if text.tokenizer else "chat_template"
    _require_extra(model, text)
    from gateway.text.template import ChatTemplate

    try:
        tokenizer = source = None
        if text.tokenizer:
            folder = files.find_folder(text.tokenizer, refresh)
            tokenizer = _tokenizer(folder, _change_times(folder.glob("*.json")))
            source = files.template_in_folder(folder)
        if text.chat_template:
            setting, source = "chat_template", files.template_in_file(text.chat_template)
        tokens = tokenizer.special_tokens if tokenizer else {}
        template = ChatTemplate(source, tokens) if source else None
    except SetupError as error:
        raise SetupError(f"models.{model}.{setting}: {error}") from None
    limit = text.max_input_tokens or (tokenizer.limit if tokenizer else None)
    return Assets(tokenizer, template, limit)


def check_text_extra(settings: Settings) -> None:
    for name, text in settings.models.items():
        if text.tokenizer or text.chat_template:
            _require_extra(name, text)


def _require_extra(model: str, text: TextOfModel) -> None:
    try:
        for module in _EXTRA:
            importlib.import_module(module)
    except ImportError:
        setting = f"models.{model}.{'tokenizer' if text.tokenizer else 'chat_template'}"
        raise SetupError(
            f"{setting} needs the `text` extra: `pip install '.[text]'` in a clone"
        ) from None


def _change_times(paths: Iterable[Path]) -> frozenset[int]:
    return frozenset(path.stat().st_ctime_ns for path in paths if path.exists())


@functools.lru_cache(maxsize=32)
def _tokenizer(folder: Path, change_times: frozenset[int]) -> "Tokenizer":
    """Models that name one tokenizer share it, and so do settings that were reloaded."""
    from gateway.text.tokenizer import Tokenizer

    return Tokenizer(folder)


class AssetCache:
    """Loads a model's assets in a thread, once for each version of its settings."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(4)
        self._by_model: dict[str, tuple[TextOfModel, Future[Assets]]] = {}

    async def get(self, model: str, text: TextOfModel) -> Assets:
        """`model` is a name that Triton has, so no caller can make the cache grow."""
        entry = self._by_model.get(model)
        if not entry or entry[0] is not text or (entry[1].done() and entry[1].exception()):
            entry = self._by_model[model] = text, self._threads.submit(load, model, text)
        loading = entry[1]
        if not loading.done():
            # Unlike a plain await, this does not cancel the load when one caller leaves.
            waiting = asyncio.wrap_future(loading)
            waiting.add_done_callback(asyncio.Future.exception)
            await asyncio.wait([waiting])
        try:
            return loading.result()
        except SetupError as error:
            raise Unavailable(
                f'the tokenizer or chat template of model "{model}" cannot be loaded; '
                "the gateway's log says why",
                detail=str(error),
            ) from None
