"""The two metrics of models' health, as text.

They have ten lines for each model on each replica, and so are most of a fleet's scrape.
prometheus-client takes thirty times as long to write them.
"""

from collections.abc import Mapping

from gateway.health.state import ModelHealth, State
from gateway.triton.published import Place

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def health_lines(found: Mapping[Place, ModelHealth]) -> bytes:
    oldest_first = sorted(found.items(), key=lambda item: int(item[1].version))
    newest, versions = {}, {}
    for (address, _), health in oldest_first:
        labels = (
            f'model="{health.name.translate(_ESCAPES)}",replica="{address.translate(_ESCAPES)}"'
        )
        newest[labels, ""] = versions[labels, f',version="{health.version}"'] = health.state
    text = "1 for the state that a model's newest version is in on a replica."
    by_model = _family("gateway_model_health", text, newest)
    text = "The same for each version that is loaded."
    return (by_model + _family("gateway_version_health", text, versions)).encode()


def _family(name: str, text: str, states: Mapping[tuple[str, str], State]) -> str:
    """Each key has the labels before the state's, and those after it."""
    middles = {now: [(each.value, f"{each is now:.1f}") for each in State] for now in State}
    lines = [
        f'{name}{{{before},state="{state}"{after}}} {value}\n'
        for (before, after), now in states.items()
        for state, value in middles[now]
    ]
    return f"# HELP {name} {text}\n# TYPE {name} gauge\n{''.join(lines)}"
