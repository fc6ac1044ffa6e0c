"""A run as a bar chart, one panel a group. Internal; needs matplotlib."""

from __future__ import annotations

from pathlib import Path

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
    """Peers that did not run are drawn from the records, hatched."""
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
