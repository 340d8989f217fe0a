"""Turns the JSON of benchmark_allocators into Markdown tables and a chart."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

# workload -> contender -> figure -> one value for each repetition
Results = dict[str, dict[str, dict[str, list[float]]]]

MEMORY_FIGURES = ("memory_first", "memory_fifth", "reserved_gib", "peak_mib")
COPY_FIGURES = ("growth_ms", "call_us", "copy_us")
FIGURES = ("real_time", "cold_ns", "tail_ns", "whole_ms", *COPY_FIGURES, *MEMORY_FIGURES)
OWN_COLUMNS = ("cupool", "pages", "floor", "driver")


def load(path: Path) -> tuple[Results, str]:
    document = json.loads(path.read_text())
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in sorted(document["benchmarks"], key=lambda run: run["family_index"]):
        if run["run_type"] != "iteration" or run.get("error_occurred"):
            continue
        workload, contender = run["name"].split("/")[:2]
        for figure in FIGURES:
            if run.get(figure):
                results[workload][contender][figure].append(run[figure])
    return results, document["context"]["gpu"]


def timed_workloads(results: Results) -> list[str]:
    """Those whose time for a pair is the allocator's alone."""
    whole = {"reserved_gib", "peak_mib", "growth_ms"}
    return [name for name, row in results.items() if not whole & set(row["cupool"])]


def with_spread(values: list[float]) -> str:
    """The median, and half the range between the quartiles."""
    median = statistics.median(values)
    if len(values) < 2:
        return f"{median:,.0f}"
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{median:,.0f} ±{(high - low) / 2 / median:.0%}"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def medians(results: Results, workload: str) -> dict[str, float]:
    return {name: statistics.median(figures["real_time"]) for name, figures in results[workload].items()}


def peers_in(results: Results) -> list[str]:
    return sorted({name for row in results.values() for name in row} - set(OWN_COLUMNS))


def times(results: Results, workload: str, contenders: list[str]) -> list[str]:
    row = results[workload]
    return [with_spread(row[name]["real_time"]) if name in row else "" for name in contenders]


def speed_table(results: Results) -> str:
    rows = []
    for workload in timed_workloads(results):
        median = medians(results, workload)
        own = [median.pop(name, None) for name in ("cupool", "pages")]
        floor = median.pop("floor", None)
        fastest = min(median, key=lambda name: median[name])
        ratios = [
            " / ".join(f"{median[other] / time:.1f}" for time in own if time) for other in ("driver", fastest)
        ]
        ratios[-1] += f" ({fastest})"
        rows.append([workload, *times(results, workload, list(OWN_COLUMNS)), *ratios])
        rows[-1].append(f"{medians(results, workload)['cupool'] / floor:.2f}" if floor else "")
    header = [
        "Allocate + free, ns",
        *OWN_COLUMNS,
        "driver ÷ cupool / pages",
        "fastest other ÷ cupool / pages",
        "cupool ÷ floor",
    ]
    return table(header, rows)


def peer_table(results: Results) -> str:
    peers = peers_in(results)
    rows = [[workload, *times(results, workload, peers)] for workload in timed_workloads(results)]
    return table(["Allocate + free, ns", *peers], [row for row in rows if any(row[1:])])


def figure_table(results: Results, title: str, figures: list[str], style: str) -> str:
    contenders = [
        name
        for name in ["cupool", "pages", "driver", *peers_in(results)]
        if any(figures[0] in row.get(name, {}) for row in results.values())
    ]
    rows = []
    for workload, row in results.items():
        cells = [
            " / ".join(
                format(statistics.median(row[name][f]), style) for f in figures if f in row.get(name, {})
            )
            for name in contenders
        ]
        if any(cells):
            rows.append([workload, *cells])
    return table([title, *contenders], rows)


def draw(results: Results, gpu: str, path: Path) -> None:
    from matplotlib import pyplot, ticker

    workloads = timed_workloads(results)[::-1]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cupool", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(9, 1.3 + 0.3 * len(workloads)), layout="constrained")
    styles = {"cupool": ("o", "#1b7837", 60), "driver": ("s", "#222222", 36), "floor": ("|", "#888888", 90)}
    styles["pages"] = ("h", "#7fbf7b", 60)
    styles |= {
        name: (mark, f"C{i}", 24)
        for i, (name, mark) in enumerate(zip(peers_in(results), "^vDxP*<>", strict=False))
    }
    for name, (marker, colour, size) in styles.items():
        points = [(medians(results, w)[name], y) for y, w in enumerate(workloads) if name in results[w]]
        label = {"driver": "the driver's pool", "pages": "cupool on pages"}.get(name, name)
        axes.scatter([x for x, _ in points], [y for _, y in points], size, colour, marker=marker, label=label)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_xlabel(f"nanoseconds for one allocate and free on an {gpu} (median; left is faster)")
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by --benchmark_out")
    parser.add_argument("--chart", type=Path, help="an SVG file to write; needs matplotlib")
    args = parser.parse_args()

    results, gpu = load(args.results)
    tables = [
        speed_table(results),
        peer_table(results),
        figure_table(
            results, "Reserved ÷ live peak, first / fifth pass", ["memory_first", "memory_fifth"], ".3f"
        ),
        figure_table(results, "Peak reserved, MiB / time, ms", ["peak_mib", "whole_ms"], ",.0f"),
        figure_table(results, "Reserved, GiB", ["reserved_gib"], ".2f"),
        figure_table(
            results, "Cold pair / 99.9th percentile of a warm call, ns", ["cold_ns", "tail_ns"], ",.0f"
        ),
        figure_table(
            results, "Growth, ms / a copy's call, µs / the whole copy, µs", list(COPY_FIGURES), ",.0f"
        ),
    ]
    print(f"{gpu}\n", *tables, sep="\n")
    if args.chart:
        draw(results, gpu, args.chart)


if __name__ == "__main__":
    main()
