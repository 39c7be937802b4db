"""Measures `triton-gateway batch`: its rate, a live caller beside it, and its memory.

The model's own rate is the best that Triton's gRPC port gives for requests of the same kind: single
rows, or full batches. The command's rate is the one in its summary, which leaves out its start.
"""

import argparse
import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import tritonclient.grpc as grpc

from benchmarks.measure import MIB, met, peak_bytes, print_machine, print_table
from benchmarks.servers import add_model, scratch
from tests.batch.rig import Run
from tests.support.servers import Gateway, Triton

GOAL, DEADLINE_MS = 0.9, 250
BATCHING = "max_batch_size: 32 dynamic_batching {}"
# For each model: its config, its settings, and the rows in each of the baseline's requests.
MODELS = {
    "single": ("max_batch_size: 1", {}, 1),
    "once": ("max_batch_size: 1", {"retry": False}, 1),
    "dynamic": (BATCHING, {}, 1),
    "merged": (BATCHING, {"merge": True}, 32),
}
TITLES = {
    "single": "Alone, on a model that takes one at a time",
    "once": "The same, with `retry: false`",
    "dynamic": "Alone, and Triton batches them",
    "merged": "Shared, with `merge: true`",
}


def own_rate(triton, model, rows, callers, seconds):
    x = grpc.InferInput("X", [rows, 4], "FP32").set_data_from_numpy(np.ones((rows, 4), np.float32))
    began = time.monotonic()

    def call(_):
        count = 0
        while time.monotonic() < began + seconds:
            client.infer(model, [x])
            count += rows
        return count

    with grpc.InferenceServerClient(triton.address) as client, ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers))) / (time.monotonic() - began)


def start(folder, gateway, model, rows):
    (folder / "out.jsonl").unlink(missing_ok=True)
    with open(folder / "in.csv", "w") as file:
        file.write("id,a,b,c,d\n")
        file.writelines(f"{row:07},{row}.5,0.25,-3,0\n" for row in range(rows))
    return Run(folder, gateway.url, model, "--keep", "id")


def rate_of(run):
    return float(re.search(r"([\d,.]+) a second", run.ended(0).log())[1].replace(",", ""))


def beside(run, gateway, model):
    """Whether each request of a live caller was answered in time, while the command ran."""
    run.wait_for_rows(1)
    in_time = []
    while run.process.poll() is None:
        began = time.monotonic()
        reply = gateway.infer(model, {"X": [1, 2, 3, 0]}, timeout_ms=DEADLINE_MS)
        in_time.append(reply.is_success and time.monotonic() - began < DEADLINE_MS / 1000)
        time.sleep(0.05)
    run.ended(0)
    return f"{sum(in_time)} of {len(in_time)}"


def peak_of(run):
    peak = 0
    while run.process.poll() is None:
        with contextlib.suppress(OSError, TypeError, psutil.Error):  # it has just ended
            peak = peak_bytes([psutil.Process(run.process.pid)])
        time.sleep(0.05)
    return f"{peak / MIB:.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of each run of the command")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the largest file")
    options = parser.parse_args()
    print_machine()
    with scratch() as folder:
        triton = Triton(folder / "triton", {})
        for name, (config, _, _) in MODELS.items():
            add_model(triton, name, "by_rows", [4], [1], config)
        add_model(triton, "instant", "costly", [4], [1], "max_batch_size: 1024")
        settings = {name: each[1] for name, each in MODELS.items()} | {"instant": {"merge": True}}
        with triton, Gateway(folder / "gateway", triton, models=settings) as gateway:
            table = []
            for name, (config, _, rows) in MODELS.items():
                callers = (64, 96) if config == BATCHING and rows == 1 else (2, 4)
                own = max(own_rate(triton, name, rows, n, options.seconds / 4) for n in callers)
                count = round(own * options.seconds)
                rate = rate_of(start(folder, gateway, name, count))
                live = beside(start(folder, gateway, name, count // 2), gateway, name)
                share = f"{rate / own:.0%}", met(rate >= GOAL * own)
                table.append([TITLES[name], f"{own:,.0f}", f"{rate:,.0f}", *share, live])
            head = ["Rows go", "The model's rows/s", "`batch`'s", "Share", f"At least {GOAL:.0%}"]
            print_table([*head, f"Live requests within {DEADLINE_MS} ms"], table, "Rate")
            table = []
            for count in options.rows // 10, options.rows:
                peak = peak_of(run := start(folder, gateway, "instant", count))
                table.append([f"{count:,}", peak, f"{rate_of(run):,.0f}"])
            print_table(["Rows", "Peak memory", "Rows/s"], table, "On a model that takes no time")


if __name__ == "__main__":
    main()
