"""The tables of benchmark_loads."""

import statistics

from results import Figures, Results, medians, table, with_spread

# A load is in a table if it has all of the table's figures, which are given with their formats.
FIGURE_TABLES = {
    "Slowest allocation or free, ms": {"slowest_call_ms": ",.1f"},
    "Peak reserved / peak live, MiB": {"peak_mib": ",.0f", "peak_live_mib": ",.0f"},
    "Refusals / queries given up": {"refusals": ",.0f", "given_up": ",.0f"},
    "Steps a second, in the last third": {"steps_a_second": ",.0f"},
    "Peak reserved at the middle / at the end, MiB": {"middle_peak_mib": ",.0f", "peak_mib": ",.0f"},
    "Median step, ms / slowest step, ms / peak reserved, MiB": {
        "step_ms": ",.2f",
        "slowest_step_ms": ",.1f",
        "peak_mib": ",.0f",
    },
}


def server_time(figures: Figures) -> str:
    if "wall_ms" not in figures:
        return ""
    time = with_spread(figures["wall_ms"], ",.0f")
    cut_off = [count for count in figures["cut_off"] if count]
    if not cut_off:
        return time
    queries, runs = figures["queries"][0], len(figures["cut_off"])
    how_often = f" in {len(cut_off)} of {runs} runs" if runs > 1 else ""
    return f"{time} (capped{how_often}, {statistics.median(cut_off):,.0f} of {queries:,.0f} queries left)"


def tables(results: Results) -> list[str]:
    def figure_table(title: str, styles: dict[str, str]) -> str:
        def cell(figures: Figures) -> str:
            if not styles.keys() <= figures.keys():
                return ""
            return " / ".join(medians(figures, style, name) for name, style in styles.items())

        return table(title, results, cell)

    times = table("Time to serve the queries, ms", results, server_time)
    return [times, *(figure_table(title, styles) for title, styles in FIGURE_TABLES.items())]
