"""Prints the benchmarks' results as Markdown tables, and draws their chart."""

import argparse
from pathlib import Path

import calls
import programs
from results import load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("programs", type=Path, help="the --benchmark_out of benchmark_programs")
parser.add_argument("calls", type=Path, help="the --benchmark_out of benchmark_allocators")
parser.add_argument("--chart", type=Path, help="an SVG file to write; needs matplotlib")
args = parser.parse_args()

whole, gpu = load(args.programs)
single, same_gpu = load(args.calls)
print(f"{gpu or same_gpu}\n", *filter(None, [*programs.tables(whole), *calls.tables(single)]), sep="\n")
if args.chart:
    programs.draw(whole, gpu, args.chart)
