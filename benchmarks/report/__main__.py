"""Prints the benchmarks' results as Markdown tables, and draws their chart."""

import argparse
from pathlib import Path

import calls
import loads
import programs
from results import load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=Path, help="the --benchmark_out of benchmark_programs")
parser.add_argument("--calls", type=Path, help="the --benchmark_out of benchmark_allocators")
parser.add_argument("--loads", type=Path, help="the --benchmark_out of benchmark_loads")
parser.add_argument("--chart", type=Path, help="an SVG file to write, of the programs; needs matplotlib")
args = parser.parse_args()
if not (args.programs or args.calls or args.loads):
    parser.error("give at least one of --programs, --calls and --loads")

whole, programs_gpu = load(args.programs)
single, calls_gpu = load(args.calls)
pressed, loads_gpu = load(args.loads, keep_zeros=True)
tables = [*programs.tables(whole), *calls.tables(single), *loads.tables(pressed)]
print(f"{programs_gpu or calls_gpu or loads_gpu}\n", *filter(None, tables), sep="\n")
if args.chart:
    programs.draw(whole, programs_gpu, args.chart)
