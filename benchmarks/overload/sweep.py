"""Goodput against offered load, as a table and a plot."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measure import print_table
from benchmarks.overload.testbed import DEADLINE, GATEWAY, SERIAL, TRITON

LOADS = (0.5, 0.9, 1.2, 2, 4, 10)
# Mid-tones on a transparent background are legible on both light and dark pages.
_INK = "#7a828c"
_LINES = {GATEWAY: ("#2f81f7", "o-"), TRITON: ("#d9660b", "s--")}
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color", "grid.color"], _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "svg.hashsalt": "goodput",  # the same figures then give the same file
}


def sweep(testbed, path):
    capacity = testbed.capacity(SERIAL)
    goodput = {
        side: [100 * testbed.offer(side, SERIAL, times).rate / capacity for times in LOADS]
        for side in _LINES
    }
    rows = [[side, *(f"{share:.0f}%" for share in goodput[side])] for side in goodput]
    print_table(["Side", *(f"{times}x" for times in LOADS)], rows, "Goodput by offered load")
    with matplotlib.rc_context(_STYLE):
        path.parent.mkdir(parents=True, exist_ok=True)
        _draw(goodput).savefig(path, transparent=True, metadata={"Date": None})
    print(f"Plotted in {path}.")


def _draw(goodput):
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for side, (colour, style) in _LINES.items():
        axes.plot(LOADS, goodput[side], style, color=colour, linewidth=2, clip_on=False)
        end = LOADS[-1], goodput[side][-1]
        place = {"xytext": (0, 8), "textcoords": "offset points", "ha": "right"}
        axes.annotate(side, end, color=colour, weight="bold", **place)
    axes.set(xscale="log", ylim=(0, 115), xlabel="Offered load, in times the model's capacity")
    axes.set_ylabel(f"Answered within {DEADLINE * 1000:.0f} ms,\nas a share of capacity")
    axes.set_xticks([0.5, 1, 2, 4, 10], ["0.5", "1", "2", "4", "10"])
    axes.set_yticks(range(0, 101, 25), [f"{share}%" for share in range(0, 101, 25)])
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.25)
    return figure
