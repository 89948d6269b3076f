"""The picture of a benchmark run."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.compare import Result


def plot_ratios(results: Sequence[Result], title: str) -> Figure:
    """Speed relative to the best peer against d, a line for each case and back end."""
    lines = defaultdict(list)
    for result in results:
        label = result.case if result.backend == "default" else f"{result.case} ({result.backend})"
        lines[label].append((result.d, result.ratio))
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.loglog(*zip(*points, strict=True), "o-", label=label)
    axes.axhline(1, color="grey", linewidth=1)
    sizes, ratios = sorted({result.d for result in results}), [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_yticks(ratios, [f"{ratio}×" for ratio in ratios])
    axes.minorticks_off()
    axes.set(xlabel="dimension d", ylabel="speed relative to the best peer", title=title)
    axes.legend(frameon=False)
    return figure
