"""The metrics that exist. A scrape cannot tell, as a labelled one is absent until its first event.

They are read from the table in the docs, which a test holds equal to what a gateway exports.
"""

import functools
import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/operations.md"
_ROW = re.compile(r"^\| `(gateway_\w+)` \| (\w+) \|([^|]*)\|", re.MULTILINE)


@functools.cache
def documented_metrics():
    """{name: (type, labels)}"""
    rows = _ROW.findall(_PAGE.read_text())
    return {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}


def require_known(sample, labels):
    """Raises unless a gateway can export a sample of this name with these labels."""
    known = {}
    for name, (kind, own) in documented_metrics().items():
        if kind == "histogram":
            known |= {f"{name}_count": own, f"{name}_sum": own, f"{name}_bucket": own | {"le"}}
        else:
            known[name] = own
    if sample not in known:
        raise LookupError(f"no metric in {_PAGE.name} has a sample named {sample}")
    if unknown := set(labels) - known[sample]:
        raise LookupError(f"{sample} has the labels {sorted(known[sample])}, not {sorted(unknown)}")
