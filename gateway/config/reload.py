"""The rules of a reload: what it may change. No I/O."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from gateway.config.settings import NO_SETTING, Settings
from gateway.errors import SetupError

# Sockets, processes and log handlers are made from these, once.
NEED_A_RESTART = (
    "host",
    "port",
    "grpc_port",
    "workers",
    "channels",
    "store",
    "tls",
    "triton_tls",
    "metrics.port",
    "log.format",
)


def refuse_if_keys_go_off(in_use: Settings, new: Settings) -> None:
    if in_use.needs_keys and not new.needs_keys:
        raise SetupError(
            "it names no keys file and no auth.oidc, so it would let everyone in; "
            "to switch the keys off, restart"
        )
    if in_use.auth.oidc and in_use.tenants and new.auth.oidc and not new.tenants:
        raise SetupError(
            "it has no tenants left, so it would let every token of the provider in; to let none "
            "in, keep a tenant such as `default: {}`, and to let all in, restart"
        )


def without_restart(in_use: Settings, new: Settings) -> tuple[Settings, list[str]]:
    """`new` with the old values of the settings that need a restart, and those that differed."""
    merged = new
    for name in NEED_A_RESTART:
        merged = _with_old_value(merged, in_use, name)
    if merged.rollouts and not merged.store:
        raise SetupError("its rollouts need the store, and to set store needs a restart")
    return merged, [name for name in NEED_A_RESTART if _get(new, name) != _get(in_use, name)]


def differences(old: Settings, new: Settings) -> list[str]:
    names = [name for name in Settings.model_fields if name != NO_SETTING]
    return [name for name in names if getattr(old, name) != getattr(new, name)]


def changes(old: Settings, new: Settings) -> list[str]:
    """Such as "adds aliases.shop". No values, since one may be a secret."""
    return [
        change
        for name in differences(old, new)
        for change in _changes(name, getattr(old, name), getattr(new, name))
    ]


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, BaseModel | dict) and type(old) is type(new):
        old, new = dict(old), dict(new)
        for key in old | new:
            if key in old and key in new:
                yield from _changes(f"{path}.{key}", old[key], new[key])
            else:
                yield f"{'adds' if key in new else 'removes'} {path}.{key}"
    elif old != new:
        yield f"changes {path}"


def _get(section: Any, name: str) -> object:
    for key in name.split("."):
        section = getattr(section, key)
    return section


def _with_old_value(new: BaseModel, old: BaseModel, name: str) -> Any:
    key, _, rest = name.partition(".")
    value = getattr(old, key)
    if rest:
        value = _with_old_value(getattr(new, key), value, rest)
    return new.model_copy(update={key: value})
