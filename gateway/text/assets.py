"""Loads the files that a model's settings name: its tokenizer, its recipe and its templates."""

import asyncio
import dataclasses
import functools
import importlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.errors import SetupError, Unavailable
from gateway.text import files, template_files, tokenizer_config
from gateway.text.recipe import Recipe, read_recipe
from gateway.text.template_files import DEFAULT, FOR_TOOLS

if TYPE_CHECKING:
    from gateway.text.template import ChatTemplate
    from gateway.text.tokenizer import Tokenizer

_EXTRA = ("gateway.text.tokenizer", "gateway.text.template", "huggingface_hub", "safetensors")


@dataclass(frozen=True, slots=True)
class Assets:
    tokenizer: "Tokenizer | None" = None
    recipe: Recipe = field(default_factory=Recipe)
    template: "ChatTemplate | None" = None
    tools_template: "ChatTemplate | None" = None
    # The model tokenizes a prompt, and adds this token to its start. None if that is not known.
    added_bos: str | None = ""
    # The most tokens that it reads. An engine may stretch the positions, so only an encoder is
    # held to those.
    limit: int | None = None
    encoder_limit: int | None = None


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
        if warning := _warning(name, text, assets):
            warnings.append(warning)
    return warnings


def _warning(name: str, text: TextOfModel, assets: Assets) -> str | None:
    if not (template := assets.tools_template):
        if text.task != "chat" and not text.tools:
            return None
        return (
            f'model "{name}" has no chat template, so it serves only /v1/completions; '
            f"set models.{name}.chat_template, or a tokenizer that has one"
        )
    if text.tools not in (None, "ignore") and "tools" not in template.program.variables:
        return (
            f'the chat template of model "{name}" does not read `tools`, so requests with tools '
            f"are refused; name one that does in models.{name}.chat_template"
        )
    if assets.added_bos is None and "bos_token" in template.program.variables:
        return (
            f'the chat template of model "{name}" writes bos_token, which the engine may add '
            f"again; set models.{name}.tokenizer, which tells"
        )
    return None


def load(model: str, text: TextOfModel, refresh: bool = False) -> Assets:
    if not (text.tokenizer or text.chat_template):
        return NO_ASSETS
    _require_extra(model, text)
    setting = "tokenizer"
    try:
        assets, sources = NO_ASSETS, {}
        if text.tokenizer:
            assets = _with_tokenizer(files.find_folder(text.tokenizer, refresh), text)
            sources = template_files.templates_in_folder(assets.recipe.folder)
        if text.chat_template:
            setting = "chat_template"
            sources = template_files.templates_in_file(text.chat_template)
        return _with_templates(assets, sources, text) if DEFAULT in sources else assets
    except SetupError as error:
        raise SetupError(f"models.{model}.{setting}: {error}") from None


def _with_tokenizer(folder: Path, text: TextOfModel) -> Assets:
    tokenizer, own = _read_folder(folder, text.task == "chat", files.change_times(folder))
    stated = text.max_input_tokens or own.limit
    limit = stated or tokenizer.limit or tokenizer.usual_cut
    lowest = min(filter(None, (tokenizer.limit, own.positions)), default=limit)
    return Assets(
        tokenizer,
        own.with_settings(text),
        added_bos=tokenizer.added_bos,
        limit=limit,
        encoder_limit=stated or lowest,
    )


@functools.lru_cache(maxsize=32)
def _read_folder(
    folder: Path, for_chat: bool, change_times: frozenset[int]
) -> tuple["Tokenizer", Recipe]:
    """Models that name one folder share this, and so do settings that were reloaded."""
    from gateway.text.tokenizer import Tokenizer

    recipe = Recipe(folder) if for_chat else read_recipe(folder)
    return Tokenizer(recipe.folder, recipe.tokenizer_options, recipe.lower_case), recipe


def _with_templates(assets: Assets, sources: dict[str, str], text: TextOfModel) -> Assets:
    from gateway.text.template import SPECIAL_TOKENS, ChatTemplate

    config = template_files.config_of_file(text.chat_template) if text.chat_template else {}
    tokens, reserved = (
        tokenizer_config.special_tokens(config),
        tokenizer_config.reserved_tokens(config),
    )
    added, bos = None, assets.added_bos
    if tokenizer := assets.tokenizer:
        tokens, added = tokens | tokenizer.special_tokens, tokenizer.added_tokens
        reserved |= tokenizer.reserved_tokens
    elif text.chat_template and "bos_token" in tokens:
        bos = _added_bos(text.chat_template, config, tokens["bos_token"])
    made = {name: ChatTemplate(source, tokens, reserved, added) for name, source in sources.items()}
    for program in () if tokenizer else [each.program for each in made.values()]:
        # A config with `"bos_token": null` says that there is none.
        wanted = (program.variables & SPECIAL_TOKENS) - program.optional_variables
        if missing := sorted(wanted - config.keys() - tokens.keys()):
            raise SetupError(
                f"the template uses {' and '.join(missing)}, which no file gives; set the "
                "model's tokenizer too, or name its tokenizer_config.json here"
            )
    usual = made[DEFAULT]
    return dataclasses.replace(
        assets, template=usual, tools_template=made.get(FOR_TOOLS, usual), added_bos=bos
    )


def _added_bos(template: Path, config: dict[str, Any], token: str) -> str | None:
    """For a model whose settings name no tokenizer."""
    if (template.parent / "tokenizer.json").exists():
        tokenizer, _ = _read_folder(template.parent, True, files.change_times(template.parent))
        if tokenizer.special_tokens.get("bos_token") == token:
            return tokenizer.added_bos
    adds_it = config.get("add_bos_token")
    return None if adds_it is None else token * bool(adds_it)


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
