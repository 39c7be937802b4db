"""Where a text model's settings contradict its own files."""

from collections.abc import Iterator

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.doctor.report import Finding, Result
from gateway.errors import quoted
from gateway.text.assets import load


def examine_text(settings: Settings) -> Iterator[Finding]:
    for name, text in settings.models.items():
        for key, own in _stated_in_files(name, text).items():
            given = getattr(text, key)
            if own is not None and given is not None and given != own:
                yield Finding(
                    f"model {name}",
                    Result.NOTE,
                    f"{key} is {quoted(str(given))}, which overrides {quoted(str(own))} in the "
                    "model's own files",
                    f"unset models.{name}.{key} to get the results that its makers intend",
                )


def _stated_in_files(name: str, text: TextOfModel) -> dict[str, object]:
    assets = load(name, TextOfModel(task=text.task, tokenizer=text.tokenizer))
    if not (tokenizer := assets.tokenizer):
        return {}
    pooling = assets.recipe.pooling
    return {
        "pooling": pooling and " and ".join(pooling.modes),
        "prompt": assets.recipe.prompt or None,
        "truncate": "start" if tokenizer.truncation_side == "left" else None,
        "max_input_tokens": assets.limit if text.task == "chat" else assets.encoder_limit,
    }
