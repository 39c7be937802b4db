"""What the metric reads 30 s after each change of load, over two gateways and two replicas."""

import asyncio
from time import monotonic

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.autoscale.cases import Case
from gateway.demand.offers import WINDOW
from tests.support.servers import FEW_THREADS, Gateway, Triton

CASES = (
    Case("plain", 0.05),
    Case("two_instances", 0.1, instances=2),
    Case("batching", 0.4, batch=16),
    Case("costly_rows", 0.05, 0.02, batch=16),
    Case("preferred_size", 0.2, batch=16, batcher="preferred_batch_size: 4"),
    Case("merged", 0.1, 0.02, batch=16, merge=True),
    Case("three_rows", 0.1, 0.01, batch=16, merge=True, rows=3),
    Case("short_deadline", 0.05, 0.02, batch=16, deadline=0.1),
    Case("hang_ups", 0.05, deadline=0.3, stated=False),
)
LOADS, SECONDS, TOLERANCE = (0.5, 4, 0.5, 0), 30, 0.2


def run(folder, seed):
    tritons = [Triton(folder / name, {}, FEW_THREADS) for name in ("t1", "t2")]
    for case in CASES:
        for triton in tritons:
            case.add_to(triton)
    models = {case.name: {"merge": case.merge} for case in CASES}
    with (
        tritons[0],
        tritons[1],
        Gateway(folder / "a", *tritons, workers=2, models=models) as one,
        Gateway(folder / "b", *tritons, models=models) as other,
    ):
        return uvloop.run(_measure(tritons[0], [one, other], seed))


async def _measure(triton, gateways, seed):
    rates = await asyncio.gather(*(case.full_rate(triton) for case in CASES))
    cells, misses, late = {case: [] for case in CASES}, [], 0.0
    for step, times in enumerate(LOADS):
        offers = asyncio.gather(
            *(
                case.offer(gateways, times * rate, SECONDS, f"{seed} {step} {case.name}")
                for case, rate in zip(CASES, rates, strict=True)
            )
        )
        await asyncio.sleep(SECONDS)
        since, wanted = monotonic() - WINDOW, await asyncio.to_thread(_wanted, gateways)
        for case, rate, samples in zip(CASES, rates, await offers, strict=True):
            sent = sum(each.due > since for each in samples) / WINDOW / rate
            late = max([late, *(each.late for each in samples)])
            cells[case].append(f"{wanted[case.name]:.2f} ({sent:.2f})")
            if abs(wanted[case.name] - times) > TOLERANCE * times:
                misses.append(f"{case.name} read {wanted[case.name]:.2f} at {times}")
    print("\nThe reading, and in brackets the load that random arrivals really made:\n")
    print("| Case | Full rate |", " | ".join(f"At {times}" for times in LOADS), "|")
    print("|---" * (2 + len(LOADS)) + "|")
    for case, rate in zip(CASES, rates, strict=True):
        print(f"| {case.name} | {rate:.1f}/s |", " | ".join(cells[case]), "|")
    # On a machine that is short of CPU, callers give up before they have sent their requests.
    print(f"\nThe load generator was at most {late * 1000:.0f} ms late.")
    return misses


def _wanted(gateways):
    found = dict.fromkeys((case.name for case in CASES), 0.0)
    for gateway in gateways:
        for family in text_string_to_metric_families(gateway.scrape()):
            for sample in family.samples if family.name == "gateway_replicas_wanted" else ():
                found[sample.labels["model"]] += sample.value
    return found
