"""A run as pictures. Internal; needs matplotlib."""

from __future__ import annotations

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from flash_attn.bench.cell import SCORE_GROUPS
from flash_attn.bench.results import OURS, Run

COLOURS = {
    OURS: "#d55e00",
    "cudnn": "#009e73",
    "fa2": "#999999",
    "fa3": "#0072b2",
    "fa4": "#56b4e9",
    "efficient": "#f0e442",
    "flex": "#882255",
    "flexfa4": "#cc79a7",
    "ck": "#cc79a7",
    "aiter": "#0072b2",
    "aiter-triton": "#56b4e9",
    "sdpa": "#009e73",
    "xla": "#009e73",
    "torch": "#e69f00",
}


def write_plot(run: Run, path: Path) -> None:
    """A bar chart for each group. Peers that did not run are drawn from the records, hatched."""
    groups = [group for group in SCORE_GROUPS if run.of("rested", group)]
    most_cells = max(len(run.of("rested", group)) for group in groups)
    size = (max(7.0, 0.55 * most_cells + 2), 3.8 * len(groups))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(run.machine.name)
    for axes, group in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        results = run.of("rested", group)
        times = [run.recorded_us(result) | result.times_us for result in results]
        names = [name for name in COLOURS if any(name in cell_times for cell_times in times)]
        width = 0.8 / max(len(names), 1)
        for slot, name in enumerate(names):
            shift = (slot - (len(names) - 1) / 2) * width
            for live in (True, False):
                bars = {
                    index + shift: result.cell.rate(times[index][name])
                    for index, result in enumerate(results)
                    if name in times[index] and (name in result.times_us) == live
                }
                if bars:
                    axes.bar(
                        list(bars),
                        list(bars.values()),
                        width,
                        color=COLOURS[name],
                        edgecolor="white",
                        linewidth=0,
                        hatch=None if live else "////",
                        label=name if live else f"{name} (recorded)",
                    )
        labels = [result.cell.name for result in results]
        axes.set_xticks(range(len(results)), labels, rotation=40, ha="right")
        axes.set_ylabel(f"{group}, {results[0].cell.unit}")
        axes.set_axisbelow(True)
        axes.grid(axis="y", alpha=0.3)
        if names:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)


def write_scores(run: Run, path: Path) -> None:
    """A line for each group, with a dot for each cell's score and a bar at their mean."""
    found = {group: [*filter(None, map(run.score, run.scored(group)))] for group in SCORE_GROUPS}
    groups = {group: scores for group, scores in found.items() if scores}
    figure = Figure(figsize=(8, 0.32 * len(groups) + 1.1), layout="constrained")
    axes = figure.subplots()
    labels = []
    for line, (group, scores) in enumerate(groups.items()):
        colours = [COLOURS[OURS] if score >= 1 else "#555555" for score in scores]
        axes.scatter(scores, [line] * len(scores), 18, colours, alpha=0.6, linewidths=0)
        axes.scatter(geometric_mean(scores), line, 200, "black", marker="|")
        labels.append(f"{group}  {geometric_mean(scores):.2f}")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xscale("log")
    limits, ticks = axes.get_xlim(), (0.1, 0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 4, 10)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=limits, title=run.machine.name, xlabel="the best peer's time over ours")
    axes.invert_yaxis()
    axes.grid(alpha=0.2)
    figure.savefig(path, dpi=110)
