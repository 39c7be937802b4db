"""What the gateway says of the model that the requests go to."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from gateway.batch.client import KEY_VARIABLE, Client, Lost, NotSent, Reply
from gateway.errors import SetupError, quoted
from gateway.tensors.model import TensorSpec

_DEEPEST_ALIAS = 8


@dataclass(frozen=True)
class Target:
    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch: int = 0
    merged: bool = False
    split: bool = False
    retry: bool = True
    runs_in_parts: bool = False  # a part of a request may have run before a 429 or 503
    why_once: str = "the model has retry: false"
    decoupled: bool = False
    stateful: bool = False
    version: str = ""  # that requests name, if any
    newest: str = ""  # empty for an alias, whose routing a named version would override
    versions: tuple[str, ...] = ()  # empty if the name leads to another model

    @property
    def required(self) -> list[TensorSpec]:
        return [spec for spec in self.inputs.values() if not spec.optional]


def escaped(name: str) -> str:
    return quote(name, safe="", errors="replace")


def refusal(reply: Reply) -> SetupError:
    """For a reply that is about the whole run, and not about one request."""
    if not (error := reply.json().get("error")):
        return SetupError(
            f"the server answered with status {reply.status}, and not as a gateway does; "
            "give the gateway's HTTP address as --url"
        )
    return SetupError(f"{error}" + f"; put a valid key in {KEY_VARIABLE}" * (reply.status == 401))


async def find_target(
    client: Client, name: str, on_wait: Callable[[str], None], allow_state: bool = False
) -> Target:
    """Waits for a model that is not ready, but not for a gateway that is not there."""
    try:
        while (reply := await client.get(f"/models/{escaped(name)}")).status in (429, 503):
            on_wait(str(reply.json().get("error", f"status {reply.status}")))
            await asyncio.sleep(1)
        if reply.status != 200 or "max_batch_size" not in (shown := reply.json()):
            raise refusal(reply)
        if shown["inputs"] is None:
            raise SetupError(
                f"this caller may not see the inputs of {quoted(name)}; "
                f"put a key that may in {KEY_VARIABLE}"
            )
        if shown["stateful"] and not (shown["decoupled"] or allow_state):
            raise SetupError(
                f"model {quoted(name)} keeps state between requests, so its rows cannot be scored "
                "apart; send each sequence to /infer"
            )
        behind = await _behind(client, shown, _DEEPEST_ALIAS)
        platform = (await client.get(f"/v2/models/{escaped(name)}")).json().get("platform")
    except (NotSent, Lost) as error:
        raise SetupError(f"{error}; start the gateway, or give its HTTP address as --url") from None
    finally:
        client.close()
    batched = bool(shown["max_batch_size"])
    is_itself = all(each["model"] == name for each in shown.get("targets", ()))
    return Target(
        name,
        {each["name"]: _spec(each, batched) for each in shown["inputs"]},
        {each["name"]: _spec(each, batched) for each in shown["outputs"]},
        max_batch=min(each.get("max_batch_size") or 0 for each in behind),
        merged=all(each.get("merged") or each.get("split") for each in behind),
        split=all(each.get("split") for each in behind),
        retry=bool(shown.get("retry")),
        runs_in_parts=platform in ("ensemble", None)
        or len(behind) > 1
        or bool(shown["split"] or shown["decoupled"] is not False),
        decoupled=bool(shown["decoupled"]),
        stateful=shown["stateful"] is not False,
        newest="" if "targets" in shown else shown["version"],
        versions=tuple(shown["versions"]) if is_itself else (),
    )


async def _behind(client: Client, shown: dict[str, Any], depth: int) -> list[dict[str, Any]]:
    """An alias shows only its heaviest target. Gives each, or {} for one that cannot be seen."""
    names = {each["model"] for each in shown.get("targets", ()) if each["weight"]}
    found = [shown]
    for name in names:
        visible = name != shown["name"] and depth
        other = (await client.get(f"/models/{escaped(name)}")).json() if visible else {}
        if "name" in other:
            found += await _behind(client, other, depth - 1)
        elif len(names) > 1:
            found.append({})
    return found


def _spec(shown: dict[str, Any], batched: bool) -> TensorSpec:
    batched = batched and shown["shape"][:1] == [-1]
    # Where the config is hidden, `optional` is null, and the gateway judges what is missing.
    optional = shown.get("optional") is not False
    dims = tuple(shown["shape"][batched:])
    return TensorSpec(shown["name"], shown["datatype"], dims, batched, optional)
