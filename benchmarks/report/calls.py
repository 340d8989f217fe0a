"""The tables of benchmark_allocators."""

from results import Results, medians, table, with_spread

# A workload with one of these figures has more in its time than allocating and freeing.
WHOLE_RUNS = {"reserved_gib", "peak_mib", "growth_ms"}

FIGURE_TABLES = [
    ("First pass / 99.9th percentile of a warm call, ns", ",.0f", "cold_ns", "tail_ns"),
    ("Peak reserved, MiB / time, ms", ",.0f", "peak_mib", "whole_ms"),
    ("Reserved ÷ live peak, first / fifth pass", ".2f", "memory_first", "memory_fifth"),
    ("Reserved, GiB", ".2f", "reserved_gib"),
    ("Growth, ms / a copy's call, µs / the whole copy, µs", ",.0f", "growth_ms", "call_us", "copy_us"),
]


def tables(results: Results) -> list[str]:
    def figure_table(title: str, style: str, *names: str) -> str:
        return table(title, results, lambda figures: medians(figures, style, *names), last=["floor"])

    pairs = {name: row for name, row in results.items() if not WHOLE_RUNS & set().union(*row.values())}
    speed = table("Allocate + free, ns", pairs, lambda f: with_spread(f["real_time"], ",.0f"), last=["floor"])
    return [speed, *(figure_table(*spec) for spec in FIGURE_TABLES)]
