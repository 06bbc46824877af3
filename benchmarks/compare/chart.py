"""Draws the medians as bars, with a line from the worst round to the best."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare.measured import rounded
from benchmarks.compare.results import Results

_PANELS = {
    "pipeline": "Timelines, pushes and analytics: posts a second",
    "end_to_end": "From commit to an exactly-once effect: events a second",
    "latency_p50": "From commit to timeline row: median ms, less is better",
    "latency_p99": "The same: 99th percentile",
}
_COLOURS = {"fanline": "#1f6feb", "ceiling": "#d8dee4"}
_RIVAL = "#8c959f"
# Text stays text, and the same figures give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fanline", "font.size": 9}


def draw(results: Results, file: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9.6, 4.8), layout="constrained")
        for axes, (workload, title) in zip(
            figure.subplots(2, 2).flat, _PANELS.items(), strict=True
        ):
            _draw_panel(axes, title, results.rounds[workload])
        file.parent.mkdir(exist_ok=True)
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, title: str, rounds: dict[str, list[float]]) -> None:
    for name, figures in rounds.items():
        axes.barh(name, median(figures), color=_COLOURS.get(name, _RIVAL), height=0.7)
        axes.hlines(name, min(figures), max(figures), color="#24292f", linewidth=0.8)
        label, beside = rounded(median(figures)), (max(figures), name)
        axes.annotate(label, beside, xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.16)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
