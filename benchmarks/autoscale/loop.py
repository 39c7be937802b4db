"""A controller starts and stops Tritons by what Prometheus says, from none to three and back."""

import asyncio
import contextlib
import itertools
import math
import signal
from time import monotonic

import httpx
import uvloop
import yaml

from benchmarks.autoscale.cases import Case
from benchmarks.servers import program
from gateway.demand.offers import WINDOW
from tests.support.servers import Gateway, Server, Triton, free_port

CASE = Case("model", 0.06, 0.01, batch=8, deadline=15)
# Each has a load in times the rate of one replica, its seconds, and the replicas that it needs.
STAGES = ((0, 10, 0), (0.4, 45, 1), (1.8, 75, 3), (1.0, 50, 2), (0.4, 50, 1), (0, 45, 0))
TARGET, TOLERANCE, MOST = 0.7, 0.1, 4  # one more than is needed, so that an overshoot would show
EVERY = 2  # seconds between scrapes, and between decisions
QUICK = 1.0


class Prometheus(Server):
    def __init__(self, folder, gateways):
        port, config = free_port(), folder / "prometheus.yml"
        flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]
        super().__init__(folder, [program("prometheus"), *flags, f"--storage.tsdb.path={folder}/d"])
        targets = [f"127.0.0.1:{gateway.port}" for gateway in gateways]
        job = {"job_name": "gateway", "static_configs": [{"targets": targets}]}
        config.write_text(
            yaml.safe_dump({"scrape_configs": [job | {"scrape_interval": f"{EVERY}s"}]})
        )
        self._url, self._count = f"http://127.0.0.1:{port}/api/v1/query", len(gateways)
        self._http = httpx.Client()

    def start(self):
        self.launch().wait_until(lambda: self.ask("sum(up)") == self._count)
        return self

    def ask(self, query):
        reply = self._http.get(self._url, params={"query": query})
        found = reply.json()["data"]["result"] if reply.is_success else None
        return float(found[0]["value"][1]) if found else None


class Controller:
    """Kubernetes' formula and tolerance, but no stabilisation window, which would hide a swing."""

    def __init__(self, prometheus, tritons):
        self.running = 0
        self.history = []  # when, the metric, and the replicas that followed from it
        self._prometheus, self._tritons = prometheus, tritons

    def step(self):
        wanted = self._prometheus.ask("sum(gateway_replicas_wanted)")
        if not self.running or abs(wanted / (TARGET * self.running) - 1) > TOLERANCE:
            self._scale_to(min(math.ceil(wanted / TARGET), MOST))
        self.history.append((monotonic(), wanted, self.running))

    def _scale_to(self, count):
        for triton in self._tritons[self.running : count]:
            if triton.process:
                triton.process.wait()
            triton.launch()
        for triton in self._tritons[count : self.running]:
            triton.process.send_signal(signal.SIGTERM)
        self.running = count


def run(folder, seed):
    tritons = [Triton(folder / f"triton{number}", {}) for number in range(MOST)]
    with contextlib.ExitStack() as stack:
        for triton in tritons:
            CASE.add_to(triton)
            stack.callback(lambda each=triton: each.process and each.stop())
        with tritons[0]:
            rate = uvloop.run(CASE.full_rate(tritons[0]))
        gateways = [
            stack.enter_context(Gateway(folder / name, *tritons, scale_to_zero=True))
            for name in ("a", "b")
        ]
        prometheus = stack.enter_context(Prometheus(folder / "prometheus", gateways))
        controller = Controller(prometheus, tritons)
        stages = uvloop.run(_drive(controller, gateways, rate, seed))
        misses = _report(controller.history, stages, rate)
        if prometheus.ask("min(min_over_time(gateway_ready[10m]))") != 1:
            misses.append("a gateway was not ready")
        return misses


async def _drive(controller, gateways, rate, seed):
    """Gives each stage's start and samples. No stage waits for the last one's answers."""
    began, offers, starts = monotonic(), [], []
    for number, (times, seconds, _) in enumerate(STAGES):
        starts.append(monotonic())
        load = CASE.offer(gateways, times * rate, seconds, f"{seed} {number}")
        offers.append(asyncio.create_task(load))
        began += seconds
        while monotonic() < began:
            await asyncio.to_thread(controller.step)
            await asyncio.sleep(min(EVERY, began - monotonic()))
    return list(zip(starts, await asyncio.gather(*offers), strict=True))


def _report(history, stages, rate):
    print(f"\nOne replica serves {rate:.0f} requests a second.\n")
    print("| Load | Reading (real load) | Replicas | Last change after | Goodput | Within 1 s |")
    print("|---|---|---|---|---|---|")
    misses, before = [], 0
    for (times, seconds, expected), (began, samples) in zip(STAGES, stages, strict=True):
        own = [(began, 0, before), *(each for each in history if 0 <= each[0] - began < seconds)]
        runs = [next(same) for _, same in itertools.groupby(own, key=lambda each: each[2])]
        counts = [count for *_, count in runs]
        path, settled = " → ".join(map(str, counts)), f"{runs[-1][0] - began:.0f} s"
        served = [each for each in samples if each.outcome == "ok"]
        quick = [each for each in served if each.latency < QUICK]
        shares = [f"{len(each) / len(samples):.1%}" if samples else "" for each in (served, quick)]
        sent = sum(0 < own[-1][0] - each.due < WINDOW for each in samples) / WINDOW / rate
        print(
            f"| {times} | {own[-1][1]:.2f} ({sent:.2f}) | {path} | {settled} |",
            " | ".join(shares),
            "|",
        )
        if counts != sorted(counts, reverse=expected < before) or counts[-1] != expected:
            misses.append(f"at a load of {times} the replicas went {path}, and not to {expected}")
        before = counts[-1]
    samples = [sample for _, each in stages for sample in each]
    served = [each for each in samples if each.outcome == "ok"]
    first = min(each.ended for each in served) - min(each.due for each in samples)
    print(f"\nServed {len(served)} of {len(samples)}. The first answer came after {first:.1f} s.")
    return misses
