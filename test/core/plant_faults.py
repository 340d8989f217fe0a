"""Breaks the headers in one way at a time, and shows which simulated tests notice."""

import argparse
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
HEADERS = HERE.parent.parent / "include" / "cupool"
SCENARIOS = [
    "globals",
    "fork",
    "fork-from-worker",
    "reset",
    "sticky-error",
    "first-call-in-capture",
    "thread-exit",
]
PROPERTY_TEST = "random programs"


def plant(fault: dict[str, str], build: Path) -> None:
    copy = build / "faulty" / "cupool"
    shutil.copytree(HEADERS, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    header = copy / fault["file"]
    text = header.read_text()
    if text.count(fault["old"]) != 1:
        sys.exit(f"{fault['file']} does not contain this exactly once: {fault['old']}")
    header.write_text(text.replace(fault["old"], fault["new"]))
    command = ["cmake", "--build", str(build), "--target", "core_faulty", "scenario_faulty"]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if built.returncode != 0:
        sys.exit(built.stdout + built.stderr)


def fails(command: list[str]) -> bool:
    try:
        return subprocess.run(command, capture_output=True, timeout=30, check=False).returncode not in (0, 4)
    except subprocess.TimeoutExpired:
        return True


def test_commands(build: Path, slow: bool) -> dict[str, list[str]]:
    suite = str(build / "bin" / "core_faulty")
    listing = [suite, "--list-tests", "--verbosity", "quiet", *([] if slow else ["~[slow]"])]
    names = subprocess.check_output(listing, text=True).splitlines()
    commands = {name: [suite, "--abort", name.replace(",", r"\,")] for name in names}
    return commands | {f"scenario {s}": [str(build / "bin" / "scenario_faulty"), s] for s in SCENARIOS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("only", nargs="*", help="parts of the names of the faults to plant")
    args = parser.parse_args()

    missed = 0
    tests: set[str] = set()
    seen_failing: set[str] = set()
    for fault in tomllib.loads((HERE / "faults.toml").read_text())["fault"]:
        if args.only and not any(part in fault["name"] for part in args.only):
            continue
        plant(fault, args.build)
        commands = test_commands(args.build, fault.get("slow", False))
        failing = {name for name, command in commands.items() if fails(command)}
        by_property = any(name.startswith(PROPERTY_TEST) for name in failing)
        caught = by_property if fault.get("property") else bool(failing)
        note = ", the property test among them" if by_property else ""
        print(f"{'caught' if caught else 'MISSED'}: {fault['name']}: {len(failing)} failed{note}", flush=True)
        missed += not caught
        tests |= commands.keys()
        seen_failing |= failing
    for name in sorted(tests - seen_failing):
        print(f"never failed: {name}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
