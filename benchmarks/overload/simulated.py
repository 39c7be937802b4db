"""The queues on a simulated clock, beside a scheduler that knows every cost in advance."""

import statistics

from benchmarks.measure import print_table
from tests.admission.mixes import ratios

MIXES = 100


def mixes(testbed, title):
    """Simulated mixes, as a ratio to a scheduler that knows every cost"""
    found = ratios(range(MIXES * (testbed.seed - 1), MIXES * testbed.seed))
    kinds = {
        "all": lambda mix: True,
        "equal costs": lambda mix: mix.costs == "even",
        "unequal costs, no batches": lambda mix: mix.costs != "even" and mix.batch == 1,
        "unequal costs, batches": lambda mix: mix.costs != "even" and mix.batch > 1,
    }
    rows = []
    for kind, belongs in kinds.items():
        values, members = zip(*(each for each in found if belongs(each[1])), strict=True)
        median, worst = f"{statistics.median(values):.2f}", f"{values[0]:.2f}"
        rows.append([kind, len(values), median, worst, members[0]])
        yield f"median and worst, {kind}", f"{median}, {worst}", "", None
    print_table(["Mixes", "Count", "Median", "Worst", "The worst mix"], rows, title)


ROWS = [mixes]
