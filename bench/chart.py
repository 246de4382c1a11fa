"""The manual's chart: every case's speed-up over its fastest peer."""

import pathlib
import statistics

import matplotlib
from matplotlib.figure import Figure

from bench import report


def draw(results: report.Results, path: pathlib.Path) -> None:
    """Draws nothing if no case had a peer."""
    gains: dict[str, list[float]] = {}
    for record in results["records"]:
        if gain := report.speedup(record):
            gains.setdefault(record["task"], []).append(gain)
    if not gains:
        return
    figure = Figure(figsize=(8, 1.3 + 0.42 * len(gains)), layout="constrained")
    axes = figure.subplots()
    for row, values in enumerate(gains.values()):
        mean = statistics.geometric_mean(values)
        axes.scatter(
            values, [row] * len(values), s=36, c=["#2a78d6" if x >= 1 else "#d64a2a" for x in values], alpha=0.5
        )
        axes.plot([mean, mean], [row - 0.25, row + 0.25], color="black")
        axes.annotate(f"{mean:.1f}x", (mean, row - 0.27), ha="center", va="bottom", size=8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(gains)), list(gains))
    axes.set_ylim(len(gains) - 0.5, -0.8)
    axes.set_xlabel("Speed-up over the fastest peer. A dot is a case; the bar is the geometric mean.")
    axes.set_title(f"pallas-kernels on {results['machine']['gpu']}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pallas-kernels"}):
        figure.savefig(path, metadata={"Date": None})
