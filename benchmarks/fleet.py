"""What a gateway costs in front of many replicas and models, and as replicas come and go.

One Triton stands behind many loopback addresses, so it listens on every address of the machine.
"""

import argparse
import contextlib
import http.client
import json
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import yaml

from benchmarks.measure import MIB, print_machine, print_table, run_seconds
from benchmarks.servers import other_release, program, scratch
from tests.support.repository import tensor
from tests.support.servers import Gateway, Triton, wait_for

RATE, SETTLE_SECONDS = 40, 10
_CONFIG = 'backend: "joining" instance_group { kind: KIND_CPU }\nmax_batch_size: 4\n'
_CONFIG += tensor("input", "X", "FP32", [1]) + tensor("output", "Y", "FP32", [1])


def triton_with(folder, count):
    """The models share a backend in C, so they need no process each."""
    triton = Triton(folder, {}, "--disable-auto-complete-config", host="0.0.0.0")
    source, library = Path(__file__).parents[1] / "tests/support/models/joining.c", folder / "so"
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
    for number in range(count):
        (version := triton.repository / f"m{number}/1").mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(_CONFIG)
        (version / "libtriton_joining.so").symlink_to(library)
    # Each model has two threads, whose stacks count against the memory cap.
    triton.command = ["prlimit", f"--stack={MIB // 2}", *triton.command]
    return triton


def addresses(triton, numbers):
    return [f"127.0.{1 + n // 250}.{1 + n % 250}:{triton.grpc_port}" for n in numbers]


def timed(gateway, method, path, body=None):
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection:
        connection.request(method, path, body)
        reply = connection.getresponse()
        return reply.status, reply.read(), time.perf_counter() - began


def traffic(gateway, models, seconds):
    """Requests at random times, each on a new connection. Returns their times and failures."""
    rng, began, due, sent = random.Random(1), time.monotonic(), 0.0, []
    with ThreadPoolExecutor(64) as pool:
        while (due := due + rng.expovariate(RATE)) < seconds:
            time.sleep(max(began + due - time.monotonic(), 0))
            body = json.dumps({"model": f"m{rng.randrange(models)}", "inputs": {"X": [[1]]}})
            sent.append(pool.submit(timed, gateway, "POST", "/infer", body))
    results = [each.result() for each in sent]
    return [1000 * took for *_, took in results], sum(status != 200 for status, *_ in results)


def inferences(triton):
    found = triton.request("GET", "/v2/models/stats").json()["model_stats"]
    return sum(each["execution_count"] for each in found)


def private_mib(processes):
    return sum((found := each.memory_info()).rss - found.shared for each in processes) / MIB


def measure(gateway, triton, replicas, models, seconds):
    def all_healthy():
        healthy = gateway.scrape().count('state="healthy"} 1.0')
        return healthy == replicas * models and gateway.metric("workers") == 4

    began = time.monotonic()
    gateway.launch()
    wait_for(lambda: gateway.status("ready") == 200, 600)
    ready = time.monotonic() - began
    wait_for(all_healthy, 600, every=3)
    time.sleep(SETTLE_SECONDS)
    family, server = gateway.family(), triton.server()
    probes, before = inferences(triton), {each: run_seconds(each) for each in (*family, server)}
    time.sleep(seconds)
    used = {each: (run_seconds(each) - start) / seconds for each, start in before.items()}
    probes = (inferences(triton) - probes) / seconds

    with ThreadPoolExecutor(1) as pool:
        calling, scrapes = pool.submit(traffic, gateway, models, seconds), []
        for _ in range(3):
            time.sleep(seconds / 4)
            scrapes.append(timed(gateway, "GET", "/metrics"))
        ms, failed = calling.result()
    return [
        f"{ready:.1f} s",
        f"{sum(map(used.get, family)):.1%} ({max(map(used.get, family)):.1%})",
        f"{probes:.0f}; {used[server]:.0%}",
        "{:.1f}, {:.0f}".format(*np.percentile(ms, [50, 99])),
        f"{failed} of {len(ms)}",
        f"{len(scrapes[-1][1]) / 1e6:.1f} MB in {max(took for *_, took in scrapes):.2f} s",
        f"{private_mib(family):.0f}",
    ]


def scale(options, folder):
    rows, sides = [], {"": {}}
    if options.beside:
        sides[", the other gateway"] = other_release(options.beside)
    for number, (replicas, models) in enumerate(map(int, s.split("x")) for s in options.sizes):
        with triton_with(folder / f"triton{number}", models) as triton:
            for side, env in sides.items():
                found = addresses(triton, range(replicas))
                gateway = Gateway(folder / f"{number}{len(side)}", *found, workers=4, env=env)
                with contextlib.ExitStack() as stack:
                    stack.push(gateway)
                    figures = measure(gateway, triton, replicas, models, options.seconds)
                rows.append([f"{replicas} x {models}{side}", *figures])
    head = ["Replicas x models", "Ready after", "Idle CPU (busiest process)"]
    head += ["Idle probes a second; Triton's CPU", f"p50, p99 at {RATE} a second (ms)", "Failed"]
    print_table([*head, "Slowest scrape", "Private MiB"], rows, "Four workers")


def churn(folder, total=400, at_once=20, models=20):
    """Each step replaces every replica, under traffic."""
    rows, failures = [], Counter()
    with triton_with(folder / "triton", models) as triton:
        capped = {"m0": {"max_inflight": 8}}
        first = addresses(triton, range(at_once))
        with Gateway(folder / "churn", *first, workers=4, models=capped) as gateway:
            gateway.wait_until(lambda: gateway.metric("workers") == 4)
            settings = yaml.safe_load((config := gateway.folder / "gateway.yaml").read_text())
            for gone in range(at_once, total + 1, at_once):
                settings["triton"] = addresses(triton, range(gone, gone + at_once))
                config.write_text(yaml.safe_dump(settings))
                ms, failed = traffic(gateway, models, 4)
                failures.update(sent=len(ms), failed=failed)
                if gone % (total // 4) == 0:
                    rows.append([gone, *held_by(gateway), "{failed} of {sent}".format(**failures)])
    head = ["Replicas that have left", "Private MiB", "Shared counters, MiB", "Open files"]
    print_table([*head, "Scrape, kB", "Failed"], rows, f"Replicas come and go, {at_once} at a time")


def held_by(gateway):
    family, files = gateway.family(), Path(f"/proc/{gateway.process.pid}/fd").iterdir()
    table = next(each for each in files if "memfd:triton-gateway" in str(each.readlink()))
    return [
        f"{private_mib(family):.0f}",
        f"{table.stat().st_blocks * 512 / MIB:.1f}",
        sum(each.num_fds() for each in family),
        len(gateway.scrape()) // 1000,
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--sizes", nargs="*", default=["1x100", "20x100", "20x1000"])
    parser.add_argument("--seconds", type=float, default=20, help="idle, and with traffic (20)")
    parser.add_argument("--beside", type=Path, help="another release's checkout")
    parser.add_argument("--no-churn", action="store_true")
    options = parser.parse_args()
    print_machine()
    with scratch() as folder:
        if options.sizes:
            scale(options, folder)
        if not options.no_churn:
            churn(folder)


if __name__ == "__main__":
    main()
