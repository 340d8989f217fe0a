"""The tables and the chart of benchmark_programs."""

import statistics
from pathlib import Path

from results import BACKINGS, Results, medians, table, with_spread

CHARTED_PROGRAMS = [
    "small join, 8 threads",
    "small solver, 8 threads",
    "medium join, 8 threads",
    "large join, 8 threads",
    "graph search",
    "small uploads",
]
COLOURS = {
    "driver_pool": "#1b7837",
    "pages": "#5aae61",
    "plain": "#a6dba0",
    "cudaMallocAsync": "#444444",
    "RMM pool": "#762a83",
    "RMM arena": "#c2a5cf",
}
# Its memory is set in advance, and would dwarf the other bars.
FIXED_SIZE = "RMM arena"


def tables(results: Results) -> list[str]:
    last = ["cudaMalloc", "floor"]
    return [
        table("Time, ms", results, lambda figures: with_spread(figures["real_time"], ",.1f"), last),
        table("Peak device memory, MiB", results, lambda figures: medians(figures, ",.0f", "peak_mib"), last),
        table("First run, ms", results, lambda figures: medians(figures, ",.0f", "first_ms"), last),
        table("Driver calls", results, lambda figures: medians(figures, ",.0f", "driver_calls")),
    ]


def draw(results: Results, gpu: str, path: Path) -> None:
    from matplotlib import pyplot

    programs = [name for name in CHARTED_PROGRAMS if name in results]
    if not programs:
        return
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cupool", "font.size": 9})
    figure, panels = pyplot.subplots(
        2, len(programs), figsize=(10, 3.9), layout="constrained", sharey=True, squeeze=False
    )
    for column, program in enumerate(programs):
        row = {name: results[program][name] for name in COLOURS if name in results[program]}
        labels = [f"cupool, {name}" if name in BACKINGS else name for name in row]
        for panel, key in zip(panels[:, column], ("real_time", "peak_mib"), strict=True):
            values = {name: statistics.median(figures[key]) for name, figures in row.items()}
            lengths = [0 if (name, key) == (FIXED_SIZE, "peak_mib") else v for name, v in values.items()]
            texts = [
                f"{value:,.0f}" + ("" if length else ", fixed")
                for value, length in zip(values.values(), lengths, strict=True)
            ]
            panel.bar_label(
                panel.barh(labels, lengths, color=[COLOURS[name] for name in row]), texts, padding=2
            )
            panel.set_xlim(0, 1.45 * max(*lengths, 1))
            panel.set_xticks([])
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0, column].set_title(program.replace(", ", ",\n"), loc="left", fontsize=9, fontweight="bold")
    panels[0, 0].invert_yaxis()
    panels[0, 0].set_ylabel("Time, ms", fontweight="bold")
    panels[1, 0].set_ylabel("Peak memory, MiB", fontweight="bold")
    figure.supxlabel(f"Running programs on an {gpu}. Shorter is better.", fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
