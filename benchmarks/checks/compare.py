"""Compares cupool's checks with compute-sanitizer, and prints Markdown tables. Needs a GPU.

`bugs` runs each planted bug and its fixed program under each tool. It fails if checks report a fixed one.
`programs` and `training` give each tool's time. `bugs` and `training` need the package, PyTorch,
Transformers and CuPy.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTHON_BENCHMARKS = Path(__file__).resolve().parents[2] / "python" / "benchmarks"
SANITIZER = ["compute-sanitizer"]
# Each kind of bug gets the sanitizer's best options for it.
SANITIZER_OPTIONS = {
    "unwritten": ["--tool", "initcheck"],
    "race": ["--track-stream-ordered-races", "all"],
    "leak": ["--leak-check", "full"],
}
SETTINGS = {"no tool": "0", "checks": "1", "every byte": "all"}


def environment_for(tool):
    return os.environ | {"CUPOOL_CHECKS": SETTINGS.get(tool, "0")}


def prefix_for(tool, kind=None):
    """The sanitizer would go on for long to count a bug's million errors."""
    if tool in SETTINGS:
        return []
    return ["timeout", "55", *SANITIZER, *SANITIZER_OPTIONS.get(kind, [])] if kind else SANITIZER


def output_of(command, tool="no tool", kind=None):
    return subprocess.run(
        prefix_for(tool, kind) + command,
        env=environment_for(tool),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    ).stdout


def print_table(heads, rows):
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")


def signs_in(output):
    """What a run shows, and the sanitizer's number of errors, or of those that it had time for."""
    errors = re.search(r"ERROR SUMMARY: (\d+)", output)
    result = re.search(r"^result: (.*)", output, re.MULTILINE)
    sign = "report" if re.search(r"^cupool: a ", output, re.MULTILINE) else result[1] if result else "crash"
    return sign, int(errors[1]) if errors else output.count("Saved host backtrace")


def verdict(command, kind, tool):
    """The sanitizer also reports a framework's own memory, so only further errors count."""
    with ThreadPoolExecutor() as both:
        planted, fixed = both.map(
            lambda variant: output_of([*command, variant], tool, kind), ("planted", "fixed")
        )
    (sign, errors), (fixed_sign, fixed_errors) = signs_in(planted), signs_in(fixed)
    if fixed_sign != "right":
        sys.exit(f"The fixed program of {command[-1]} is not right under {tool}:\n{fixed}")
    if tool not in SETTINGS:
        return "report" if errors > fixed_errors else ""
    return "" if sign == "right" else sign


def compare_bugs(folder, tools):
    programs = {
        "C++": [str(folder / "planted_bugs")],
        "PyTorch": [sys.executable, str(PYTHON_BENCHMARKS / "bugs.py")],
    }
    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as workers:
        rows = [
            (language, name, [workers.submit(verdict, [*command, name], kind, tool) for tool in tools])
            for language, command in programs.items()
            for name, kind in sorted(map(str.split, output_of(command).splitlines()), key=lambda bug: bug[1])
        ]
    print_table(
        ["Program", "Bug", *tools],
        [
            [language, name.replace("_", " "), *(cell.result() for cell in cells)]
            for language, name, cells in rows
        ],
    )


def time_programs(folder, tool, backing):
    """The median milliseconds of each, and its peak in MiB."""
    repetitions = 5 if tool in SETTINGS else 1
    command = [
        str(folder / "benchmark_programs"),
        f"--benchmark_filter=/{backing}/",
        "--benchmark_format=json",
    ]
    output = output_of([*command, f"--benchmark_repetitions={repetitions}"], tool)
    runs = {}
    for run in json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["benchmarks"]:
        if run.get("error_occurred") or "cupool: a " in output:
            sys.exit(f"A program has failed under {tool}:\n{output}")
        if run["run_type"] == "iteration":
            runs.setdefault(run["name"].partition("/")[0], []).append((run["real_time"], run["peak_mib"]))
    return {name: tuple(map(statistics.median, zip(*figures, strict=True))) for name, figures in runs.items()}


def time_training(tools, count, steps):
    """Each tool has a process, and they take turns on the same inputs, for `count` rounds of `steps`."""
    command = [sys.executable, str(PYTHON_BENCHMARKS / "compare.py"), "train", "--serve", "cupool"]
    command += ["--steps", str(steps)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        tool: subprocess.Popen(prefix_for(tool) + command, env=environment_for(tool), **pipes)
        for tool in tools
    }

    def answer_of(worker):
        return json.loads(next(line for line in worker.stdout if line.startswith("{")))

    def round_of(worker):
        print(file=worker.stdin, flush=True)
        return answer_of(worker)

    with ThreadPoolExecutor() as together:
        list(together.map(lambda worker: (answer_of(worker), round_of(worker)), workers.values()))
    rounds = {tool: [] for tool in tools}
    for _ in range(count):
        for tool, worker in workers.items():
            rounds[tool].append(round_of(worker))
    for worker in workers.values():
        worker.communicate()
    return {
        tool: (1000 * statistics.fmean(one["seconds"] for one in own), own[-1]["reserved"] / 2**20)
        for tool, own in rounds.items()
    }


def compare_training(tools):
    """The sanitizer is too slow for many steps, so its figure is scaled from a comparison of a few."""
    figures = time_training([tool for tool in tools if tool in SETTINGS], count=12, steps=5)
    if tools[-1] in SANITIZER:
        (without, _), (under, peak) = time_training([tools[0], tools[-1]], count=2, steps=1).values()
        figures[tools[-1]] = figures[tools[0]][0] * under / without, peak
    print_times({"GPT-2 training": figures}, tools)


def print_times(figures, tools):
    """`figures` has the time and the peak of each program under each tool."""
    print_table(
        ["Program", "ms", *(f"{tool} ÷ that" for tool in tools[1:]), "Peak MiB", "with checks"],
        [
            [
                name,
                f"{under[tools[0]][0]:.1f}",
                *(f"{under[tool][0] / under[tools[0]][0]:.2f}" for tool in tools[1:]),
                *(f"{under[tool][1]:,.0f}" for tool in tools[:2]),
            ]
            for name, under in figures.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["bugs", "programs", "training"])
    parser.add_argument("--bin", type=Path, default=Path("build/release/bin"), help="default: %(default)s")
    parser.add_argument("--backing", choices=["driver_pool", "pages", "plain"], default="driver_pool")
    parser.add_argument("--without", action="append", default=[], choices=["every byte", *SANITIZER])
    options = parser.parse_args()
    tools = [tool for tool in (*SETTINGS, *SANITIZER) if tool not in options.without]
    if options.what == "bugs":
        compare_bugs(options.bin, tools)
    elif options.what == "training":
        compare_training(tools)
    else:
        times = {tool: time_programs(options.bin, tool, options.backing) for tool in tools}
        print_times({name: {tool: times[tool][name] for tool in tools} for name in times[tools[0]]}, tools)


if __name__ == "__main__":
    main()
