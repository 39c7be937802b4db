"""The schedulers on a simulated clock, beside a scheduler that knows every cost in advance."""

import statistics

from benchmarks.measure import print_table
from tests.admission.mixes import ratios

MIXES = 100


def hidden(mix):
    return mix.costs != "even" and not mix.sized


def mixes(testbed, title):
    """Simulated mixes, as a ratio to a scheduler that knows every cost"""
    seeds = range(MIXES * (testbed.seed - 1), MIXES * testbed.seed)
    found = sorted([*ratios(seeds), *ratios(seeds, sized=True)], key=lambda each: each[0])
    kinds = {
        "all": lambda mix: not mix.sized,
        "equal costs": lambda mix: mix.costs == "even",
        "unequal costs, no batches": lambda mix: hidden(mix) and mix.batch == 1,
        "unequal costs, batches": lambda mix: hidden(mix) and mix.batch > 1,
        "size shows the cost, no batches": lambda mix: mix.sized and mix.batch == 1,
        "size shows the cost, batches": lambda mix: mix.sized and mix.batch > 1,
    }
    rows = []
    for kind, belongs in kinds.items():
        values, members = zip(*(each for each in found if belongs(each[1])), strict=True)
        median, worst = f"{statistics.median(values):.2f}", f"{values[0]:.2f}"
        rows.append([kind, len(values), median, worst, members[0]])
        yield f"median and worst, {kind}", f"{median}, {worst}", "", None
    print_table(["Mixes", "Count", "Median", "Worst", "The worst mix"], rows, title)


ROWS = [mixes]
