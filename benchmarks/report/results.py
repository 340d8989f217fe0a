"""Google Benchmark's JSON, and Markdown tables of it."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

# One value for each repetition, by the name of the figure.
Figures = dict[str, list[float]]
# By workload, and then by contender.
Results = dict[str, dict[str, Figures]]

BACKINGS = ("driver_pool", "pages", "plain")


def load(path: Path | None, *, keep_zeros: bool = False) -> tuple[Results, str]:
    """The results, and the GPU's name. Without `keep_zeros`, a figure of zero counts as not measured."""
    text = path.read_text() if path else ""
    if not text:  # The benchmark was not run, or a filter matched nothing.
        return {}, ""
    document = json.loads(text)
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in sorted(document["benchmarks"], key=lambda run: run["family_index"]):
        if run["run_type"] != "iteration" or run.get("error_occurred"):
            continue
        workload, contender = run["name"].split("/")[:2]
        for figure, value in run.items():
            if isinstance(value, float) and (value or keep_zeros):
                results[workload][contender][figure].append(value)
    return results, document["context"]["gpu"]


def medians(figures: Figures, style: str, *names: str) -> str:
    return " / ".join(format(statistics.median(figures[name]), style) for name in names if name in figures)


def with_spread(values: list[float], style: str) -> str:
    """The median, and half the range between the quartiles."""
    median = statistics.median(values)
    if len(values) < 2:
        return format(median, style)
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{median:{style}} ±{(high - low) / 2 / median:.0%}"


def table(title: str, results: Results, cell: Callable[[Figures], str], last: Iterable[str] = ()) -> str:
    """A row for each workload and a column for each contender, but for those that would be empty."""
    cells = {
        workload: {name: text for name, figures in row.items() if (text := cell(figures))}
        for workload, row in results.items()
    }
    order = dict.fromkeys(name for row in cells.values() for name in row)
    names = sorted(order, key=lambda name: (name not in BACKINGS, name in last))
    lines = [[title, *names], ["---"] + ["--:"] * len(names)]
    lines += [[workload, *(row.get(name, "") for name in names)] for workload, row in cells.items() if row]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if names else ""
