"""Captures through all of the soak's faults, and then checks the records that are left."""

import os
import subprocess
from collections import Counter

from gateway.capture.folder import list_files
from gateway.capture.reader import Filter, Reader
from tests.support.servers import COMMAND

MAX_BYTES = 64 * 2**20  # which the traffic fills several times a minute
SHARES = {"batched": 0.2, "merged": 1, "text": 1, "green": 1, "counter": 1, "embed": 1}
# The input that each of these returns, and the output that it does so in.
ECHOES = {"batched": ("X", "Y"), "merged": ("ID", "ID"), "text": ("TEXT", "TEXT")}


def switch_on(settings):
    settings["capture"] = {"dir": "capture", "max_bytes": MAX_BYTES}
    for name, share in SHARES.items():
        settings["models"][name]["capture"] = share


def check(gateway, results):
    folder, checked = gateway.folder / "capture", Counter()
    if (size := sum(file.size for file in list_files(folder))) > MAX_BYTES:
        results.violate("capture", f"its folder has {size} bytes")
    if any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]):
        results.violate("capture", "others can read its files")
    with Reader(folder, lambda warning: results.violate("capture", warning)) as reader:
        reader.select(Filter())
        for record in filter(None, map(reader.read, reader.places())):
            row = record.row
            if row.model not in SHARES or row.tenant not in ("search", "batch", "guest", "ops"):
                results.violate("capture", f"{row.id} of {row.tenant} to {row.model} was kept")
            elif row.code == "ok" and (right := _is_right(record)) is not None:
                checked[row.model] += 1
                if not right:
                    results.violate("capture", f"{row.id} does not hold its own answer")
    if missing := {*ECHOES, "counter"} - checked.keys():
        results.violate("capture", f"no record of {sorted(missing)} is left to check")
    words = "replay", "--dir", folder, "--url", gateway.url, "--model", "text", "--to", "green"
    env = os.environ | {"TRITON_GATEWAY_KEY": "batch-key"}
    done = subprocess.run([*COMMAND, *words], env=env, capture_output=True, text=True, timeout=120)
    if done.returncode:
        results.violate("replay", done.stdout + done.stderr)
    kept, sampled = (gateway.metric("captured_total", **by) for by in ({"result": "kept"}, {}))
    print(f"Captured {kept:.0f} of a sample of {sampled:.0f}. Checked: {dict(checked)}.")
    print("Replay:", done.stdout.partition("\n")[0])


def _is_right(record):
    """None if there is no telling."""
    request, model = record.requests[0], record.row.model
    outputs = [{tensor.name: tensor for tensor in reply.outputs} for reply in record.replies]
    if model == "counter":
        tag, count = request.parameters["tag"].encode(), request.parameters["count"]
        found = [(each["N"].array()[0], each["TAG"].elements()) for each in outputs]
        return found == [(number, [tag]) for number in range(count)]
    if model not in ECHOES:
        return None
    given = next(tensor for tensor in request.inputs if tensor.name == ECHOES[model][0])
    found = outputs[0][ECHOES[model][1]]
    return (found.shape, found.data()) == (given.shape, given.data())
